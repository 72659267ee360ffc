// Adds each row's rank-1 perturbation, `scale · a · (amplitude · b·x)`, to a GEMM's accumulators.
//
// No table of `a` is ever in global memory. A warp makes what a tile of 16 outputs needs in *rounds* of 32 rows: each
// lane hashes one row's 16 values into shared memory, and `ldmatrix` transposes them into the accumulators' layout.
#pragma once
#include "noise.cuh"
#include "packing.cuh"
#include "pass.cuh"

// Eight neighbouring outputs of packed weights, which are one word of their matrix's `a`.
struct NoiseGroup {
    u64 key;      // that word is split_mix(stream + key, 0)
    float scale;  // 0 if the matrix is not tuned
};

struct Perturbation {
    const NoiseGroup* groups;  // [outputs / 8], or null if this GEMM has no noise
    const RowNoise* rows;
    const float* projections;  // [rows]: amplitude · b·x
};

constexpr u32 ROUND_ROWS = 32, ROUND_BYTES = ROUND_ROWS * TILE_OUTPUTS;

// Writes a round at byte `at` of shared memory, from the stream of the lane's row and the keys of the tile's two
// groups. Half h of a row's 16 bytes has the values of outputs h and h + 8, which one thread's accumulators hold.
DEVICE void write_noise_round(u64 stream, u64 low_key, u64 high_key, u32 at) {
    const u64 low = split_mix(stream + low_key, 0), high = split_mix(stream + high_key, 0);
    const auto word = [&](u32 shift, int half) {
        return interleaved(u32(low >> shift), u32(high >> shift), half) & NOISE_MASK;
    };
    *shared_pointer<uint4>(at + 16 * lane()) = {word(0, 0), word(0, 1), word(32, 0), word(32, 1)};
}

// The size of the perturbation of a thread's two outputs in one tile.
class OutputNoise {
    NoiseFactor halves[2];

    // Int8 accumulators are yet to be multiplied by their outputs' scales, so the perturbation is divided by those.
    DEVICE static float scale(const Perturbation& perturbation, const PackedWeights& weights, u32 group) {
        if (!perturbation.groups) return 0;
        const float steps = weights.scales ? quantisation_steps(weights.scales[8 * group + lane_row()]) : 1;
        return perturbation.groups[group].scale * steps;
    }

public:
    DEVICE OutputNoise(const Perturbation& perturbation, const PackedWeights& weights, u32 tile)
        : halves{NoiseFactor(scale(perturbation, weights, 2 * tile)),
                 NoiseFactor(scale(perturbation, weights, 2 * tile + 1))} {}

    // The rounds for these rows lie one after another from byte `rounds_at` on, and their projections from
    // `projections_at` on, both in shared memory.
    template <u32 EIGHTS>
    DEVICE void add_to(float (&sums)[EIGHTS][4], u32 rounds_at, u32 projections_at) const {
        const float2* projections = shared_pointer<float2>(projections_at) + lane_word();
#pragma unroll
        for (u32 first = 0; first < EIGHTS; first += ROUND_ROWS / 8) {
            u32 a[4];
            ldmatrix_trans(a, shared_base() + rounds_at + first * 8 * TILE_OUTPUTS + 16 * lane());
#pragma unroll
            for (u32 eight = 0; eight < 4; ++eight) {
                const float2 two = projections[4 * (first + eight)];
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    const u32 row = i % 2, half = i / 2;
                    float& sum = sums[first + eight][i];
                    sum = fmaf(row ? two.y : two.x, halves[half].times(a[eight], 2 * row + half), sum);
                }
            }
        }
    }
};
