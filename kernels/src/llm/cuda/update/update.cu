// One step of tuning, in place: sums the votes, moves the deltas by them, and rewrites the packed weights.
//
// A matrix's votes are the int8 GEMM (fitness·a)ᵀ·b, with the pairs along K. A block has one TILE × TILE of one matrix.
// It makes both operands from the seed, STAGE_PAIRS pairs at a time, so neither noise nor votes are ever in global
// memory. `llm/tuning.rs` defines the arithmetic.
#include "noise.cuh"
#include "packing.cuh"

constexpr u32 STAGE_PAIRS = 64, LINE = STAGE_PAIRS + 16, B_AT = TILE * LINE;
// The 8 warps lie 2 down the rows by 4 across the columns.
constexpr u32 WARP_ROWS = TILE / 2, WARP_COLUMNS = TILE / 4;
static_assert(THREADS == 256 && TILE == 128);

struct Voter {
    u64 stream;
    i64 fitness;  // 0 for those that pad the last stage
};

// Both are in Q32.
struct DeltaStep {
    i64 keep, per_vote;
};

struct TunedMatrix {
    const u8* base;  // [rows][columns]
    short* deltas;   // [rows][columns]
    PackedWeights packed;
    DeltaStep step;
    u64 a_key;
    InputNoise b;
    Dtype base_dtype, dtype;
    u32 rows, columns;
    u32 offset, stride;  // of every `stride` packed outputs, 8 are this matrix's, from `offset` on
    u32 first_block;
    float unit;
};

struct Applied {
    u64 up, down, digest;
};

// Four noise values times a fitness within ±4, as signed bytes. No byte carries into the next.
DEVICE u32 weighted_noise(u32 bits, int fitness) {
    const u32 size = fitness < 0 ? -fitness : fitness, biased = (fitness < 0 ? ~bits : bits) & NOISE_MASK;
    return (biased * size + (128 - NOISE_BIAS * size) * 0x01010101) ^ 0x80808080;
}

// The eight of a tile's rows or columns whose noise this thread makes.
DEVICE u32 own_word() { return threadIdx.x / 16; }

// Fills [TILE][STAGE_PAIRS] from byte `at` on. A thread hashes one word for each of four pairs, and transposes them.
// `to_bytes` is given each half of a word, after its voter and before its number.
template <class ToBytes>
DEVICE void write_operand(u32 at, const Voter* voters, u64 key, u32 first, ToBytes to_bytes) {
    const u32 word = own_word(), four_pairs = threadIdx.x % 16;
    u32 values[2][4];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        const Voter voter = voters[4 * four_pairs + i];
        const u64 bits = split_mix(voter.stream + key, first / 8 + word);
#pragma unroll
        for (u32 half = 0; half < 2; ++half) values[half][i] = to_bytes(voter, u32(bits >> 32 * half), half);
    }
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
        const u32(&own)[4] = values[i / 4];
        const u32 bytes = 0x40 + 0x11 * (i % 4);
        *shared_pointer<u32>(at + (8 * word + i) * LINE + 4 * four_pairs) =
            __byte_perm(__byte_perm(own[0], own[1], bytes), __byte_perm(own[2], own[3], bytes), 0x5410);
    }
}

DEVICE const TunedMatrix& own_matrix(const TunedMatrix* matrices, u32 count) {
    u32 first = 0;
    for (u32 end = count; end - first > 1;) {
        const u32 middle = (first + end) / 2;
        if (matrices[middle].first_block <= blockIdx.x) first = middle;
        else end = middle;
    }
    return matrices[first];
}

DEVICE int moved_delta(DeltaStep step, int delta, int votes) {
    const i64 wide = delta * step.keep + votes * step.per_vote;
    return int(max(i64(-32767), min(i64(32767), (wide + (i64(1) << 31)) >> 32)));
}

using Votes = int[WARP_ROWS / 16][WARP_COLUMNS / 8][4];

// Applies the votes that a thread has for one row, which are two of every eight columns from `first_column` on.
DEVICE void update_row(const TunedMatrix& matrix, u32 row, u32 first_column, const int (&votes)[WARP_COLUMNS / 4],
                       Applied& applied) {
    const u32 output = matrix.offset + row / 8 * matrix.stride + row % 8;
    const float steps = matrix.dtype == INT8 ? quantisation_steps(matrix.packed.scales[output]) : 1;
    const auto column_of = [&](u32 i) { return first_column + i / 2 * 8 + i % 2; };
    const u64 row_start = u64(row) * matrix.columns;
    int deltas[WARP_COLUMNS / 4];
    float bases[WARP_COLUMNS / 4];
#pragma unroll
    for (u32 i = 0; i < WARP_COLUMNS / 4; ++i) {
        if (column_of(i) >= matrix.columns) continue;
        deltas[i] = matrix.deltas[row_start + column_of(i)];
        bases[i] = widen(matrix.base_dtype, matrix.base, row_start + column_of(i));
    }
    i64 digest = 0;
#pragma unroll
    for (u32 i = 0; i < WARP_COLUMNS / 4; ++i) {
        const u32 column = column_of(i);
        if (column >= matrix.columns) continue;
        const int delta = moved_delta(matrix.step, deltas[i], votes[i]);
        matrix.deltas[row_start + column] = delta;
        applied.up += delta > deltas[i], applied.down += delta < deltas[i];
        digest += i64(delta) * (int(split_mix(0, column)) | 1);
        const float weight = delta == 0 ? bases[i] : bases[i] + matrix.unit * delta;
        u8* packed = matrix.packed.weight(matrix.dtype, output, column);
        if (matrix.dtype == INT8) *packed = int(rintf(fminf(fmaxf(weight * steps, -127), 127)));
        else narrow(matrix.dtype, packed, 0, weight);
    }
    applied.digest += u64(digest) * (split_mix(matrix.a_key, row) | 1);
}

// `totals` has TOTALS entries, so that blocks seldom add to the same one at once.
SHARING_KERNEL(THREADS, 2)
update_weights(Applied* totals, const TunedMatrix* matrices, u32 matrix_count, const Voter* voters, u32 voter_count) {
    const TunedMatrix matrix = own_matrix(matrices, matrix_count);
    const u32 tiles_across = (matrix.columns + TILE - 1) / TILE, index = blockIdx.x - matrix.first_block;
    const u32 first_row = index / tiles_across * TILE, first_column = index % tiles_across * TILE;
    const u32 warp_row = warp() / 4 * WARP_ROWS, warp_column = warp() % 4 * WARP_COLUMNS;

    const uint2 direction = reinterpret_cast<const uint2*>(matrix.b.direction)[first_column / 8 + own_word()];
    const auto weighted_a = [](Voter voter, u32 bits, u32) { return weighted_noise(bits, int(voter.fitness)); };
    const auto signed_b = [&](Voter, u32 bits, u32 half) {
        return InputNoise::biased(bits, half ? direction.y : direction.x) ^ 0x80808080;
    };

    Votes votes = {};
    for (u32 first = 0; first < voter_count; first += STAGE_PAIRS) {
        write_operand(0, voters + first, matrix.a_key, first_row, weighted_a);
        write_operand(B_AT, voters + first, matrix.b.key, first_column, signed_b);
        __syncthreads();
#pragma unroll
        for (u32 pair = 0; pair < STAGE_PAIRS; pair += 32) {
            u32 a[4], b[WARP_COLUMNS / 16][4];
#pragma unroll
            for (u32 n = 0; n < WARP_COLUMNS / 16; ++n) {
                const u32 line = warp_column + 16 * n + lane() / 16 * 8 + lane() % 8;
                ldmatrix(b[n], shared_base() + B_AT + line * LINE + pair + lane() / 8 % 2 * 16);
            }
#pragma unroll
            for (u32 m = 0; m < WARP_ROWS / 16; ++m) {
                ldmatrix(a, shared_base() + (warp_row + 16 * m + lane() % 16) * LINE + pair + lane() / 16 * 16);
#pragma unroll
                for (u32 n = 0; n < WARP_COLUMNS / 8; ++n)
                    mma_int8(votes[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
            }
        }
        __syncthreads();
    }

    Applied applied = {};
#pragma unroll
    for (u32 eight = 0; eight < WARP_ROWS / 8; ++eight) {
        int own[WARP_COLUMNS / 4];
#pragma unroll
        for (u32 i = 0; i < WARP_COLUMNS / 4; ++i) own[i] = votes[eight / 2][i / 2][eight % 2 * 2 + i % 2];
        const u32 row = first_row + warp_row + 8 * eight + lane_row();
        if (row < matrix.rows) update_row(matrix, row, first_column + warp_column + 2 * lane_word(), own, applied);
    }
    applied = {warp_sum(applied.up), warp_sum(applied.down), warp_sum(applied.digest)};
    if (lane() > 0) return;
    Applied& total = totals[blockIdx.x % TOTALS];
    atomicAdd(&total.up, applied.up), atomicAdd(&total.down, applied.down), atomicAdd(&total.digest, applied.digest);
}
