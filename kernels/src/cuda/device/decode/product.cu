// Products of f32 rows with a matrix of DTYPE, [outputs][inputs].
//
// A warp has WARP_OUTPUTS outputs of one row or of TILE_ROWS, and its lanes split the inputs. Every sum is taken in the
// same order in both cases, so a row's bits do not depend on its batch.
#include "floats.cuh"

struct Product {
    float* out;
    const float* x;
    const void* weights;
    const float* bias;  // may be null
    u32 rows, inputs, outputs;
};

// Adds up each of the first COUNT sums over the warp, and gives lane `l` the total of sum `l / (32 / COUNT)`. At each
// distance a lane gives away half of its sums, so 32 of them take 31 shuffles.
template <int COUNT, int DISTANCE = 16, int ALL>
DEVICE float scatter_sums(float (&sums)[ALL]) {
    if constexpr (DISTANCE == 0) {
        return sums[0];
    } else if constexpr (COUNT == 1) {
        sums[0] += __shfl_xor_sync(ALL_LANES, sums[0], DISTANCE);
        return scatter_sums<1, DISTANCE / 2>(sums);
    } else {
        const bool keeps_upper = lane() & DISTANCE;
#pragma unroll
        for (int i = 0; i < COUNT / 2; ++i) {
            const float lower = sums[i], upper = sums[i + COUNT / 2];
            sums[i] = (keeps_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, keeps_upper ? lower : upper, DISTANCE);
        }
        return scatter_sums<COUNT / 2, DISTANCE / 2>(sums);
    }
}

// A lane reads STEP inputs at a time. A tile that hangs over an edge repeats the last row or output.
template <int ROWS, int STEP>
DEVICE void multiply(const Product& product) {
    constexpr int SUMS = ROWS * WARP_OUTPUTS;
    // Neighbouring blocks share weights, so that they are read from memory once.
    const u32 row_tiles = (product.rows + ROWS - 1) / ROWS, first_row = blockIdx.x % row_tiles * ROWS;
    const u32 first_output = (blockIdx.x / row_tiles * (THREADS / 32) + warp()) * WARP_OUTPUTS;
    if (first_output >= product.outputs) return;
    float sums[SUMS] = {};
    for (u32 input = lane() * STEP; input < product.inputs; input += 32 * STEP) {
        float weights[WARP_OUTPUTS][STEP], x[STEP];
#pragma unroll
        for (int output = 0; output < WARP_OUTPUTS; ++output) {
            const u64 start = u64(min(first_output + output, product.outputs - 1)) * product.inputs;
            widen(Dtype(DTYPE), product.weights, start + input, weights[output]);
        }
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            widen(F32, product.x, min(first_row + row, product.rows - 1) * product.inputs + input, x);
#pragma unroll
            for (int output = 0; output < WARP_OUTPUTS; ++output) {
                float& sum = sums[row * WARP_OUTPUTS + output];
#pragma unroll
                for (int i = 0; i < STEP; ++i) sum = fmaf(x[i], weights[output][i], sum);
            }
        }
    }
    const float total = scatter_sums<SUMS>(sums);
    const u32 own = lane() / (32 / SUMS), row = first_row + own / WARP_OUTPUTS,
              output = first_output + own % WARP_OUTPUTS;
    if (lane() % (32 / SUMS) == 0 && row < product.rows && output < product.outputs) {
        product.out[row * product.outputs + output] = total + (product.bias ? product.bias[output] : 0.0f);
    }
}

// These two need a multiple of 8 inputs.
KERNEL(THREADS) multiply_row(Product product) { multiply<1, 8>(product); }

KERNEL(THREADS) multiply_tile(Product product) { multiply<TILE_ROWS, 8>(product); }

KERNEL(THREADS) multiply_unaligned(Product product) { multiply<TILE_ROWS, 1>(product); }
