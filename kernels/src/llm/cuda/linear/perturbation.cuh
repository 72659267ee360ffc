// Adds each row's rank-1 perturbation, `rms · a · (amplitude · b·x)`, to a GEMM's accumulators.
//
// No table of `a` is ever in global memory. A warp makes what its tile of 16 outputs needs in *rounds* of 32 rows: each
// lane hashes one row's 16 values into shared memory, and `ldmatrix` transposes them into the accumulators' layout.
#pragma once
#include "noise.cuh"
#include "packing.cuh"
#include "pass.cuh"

// Eight neighbouring outputs of packed weights, which are one word of their matrix's `a`.
struct NoiseGroup {
    u64 key;    // that word is split_mix(stream + key, 0)
    float rms;  // 0 if the matrix is not tuned
};

struct Perturbation {
    const NoiseGroup* groups;  // [outputs / 8], or null if this GEMM has no noise
    const RowNoise* rows;
    const float* projections;  // [rows, to a multiple of 256]: amplitude · b·x
};

constexpr u32 ROUND_ROWS = 32, ROUND_BYTES = ROUND_ROWS * TILE_OUTPUTS;

// Writes a round for the rows from `first_row` on, at byte `at` of shared memory. Half h of a row's 16 bytes has the
// values of outputs h and h + 8, which one thread's accumulators hold.
DEVICE void write_noise_round(const Perturbation& perturbation, u32 tile, u32 first_row, u32 rows, u32 at) {
    const u64 stream = perturbation.rows[min(first_row + lane(), rows - 1)].stream;
    const u64 low = split_mix(stream + perturbation.groups[2 * tile].key, 0);
    const u64 high = split_mix(stream + perturbation.groups[2 * tile + 1].key, 0);
    const auto interleave = [&](u32 shift, u32 bytes) {
        return __byte_perm(u32(low >> shift), u32(high >> shift), bytes) & NOISE_MASK;
    };
    *shared_pointer<uint4>(at + 16 * lane()) = {interleave(0, 0x5140), interleave(0, 0x7362), interleave(32, 0x5140),
                                                interleave(32, 0x7362)};
}

// The warp has written the rounds for these rows, one after another from byte `at` on. Int8 accumulators are yet to be
// multiplied by their outputs' scales, so the perturbation is divided by those.
template <u32 EIGHTS>
DEVICE void add_perturbation(float (&sums)[EIGHTS][4], const Perturbation& perturbation, const PackedWeights& weights,
                             u32 tile, u32 first_row, u32 at) {
    float rms[2];
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
        rms[half] = perturbation.groups[2 * tile + half].rms;
        if (weights.scales)
            rms[half] *= quantisation_steps(weights.scales[tile * TILE_OUTPUTS + 8 * half + lane_row()]);
    }
    const float2* projections = reinterpret_cast<const float2*>(perturbation.projections + first_row) + lane_word();
    __syncwarp();
#pragma unroll
    for (u32 first = 0; first < EIGHTS; first += ROUND_ROWS / 8) {
        u32 a[4];
        ldmatrix_trans(a, shared_base() + at + first * 8 * TILE_OUTPUTS + 16 * lane());
#pragma unroll
        for (u32 eight = 0; eight < 4; ++eight) {
            const float2 two = __ldcg(projections + 4 * (first + eight));
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                const u32 row = i % 2, half = i / 2;
                float& sum = sums[first + eight][i];
                sum = fmaf(__fmul_rn(row ? two.y : two.x, rms[half]), noise_value(a[eight], 2 * row + half), sum);
            }
        }
    }
    __syncwarp();
}
