// The arguments of the GEMM and GEMV kernels, and their epilogue: scale, bias, activation and gate.
// The weights are in DTYPE.
#pragma once
#include "activation.cuh"
#include "perturbation.cuh"

constexpr Dtype STORED = Dtype(DTYPE);
// The format of the rows that they multiply.
constexpr Dtype OPERAND = STORED == INT8 ? BF16 : STORED;
constexpr int FRAGMENT_K_STEPS = STORED == INT8 ? 2 : 1;

// out = activation(weights · row + perturbation + bias) · factor. If `is_gated`, the factors are each tile's last 8
// outputs.
struct Gemm {
    PackedWeights weights;
    const float* bias;  // [outputs], or null
    const u8* operand;  // the rows, tiled unless this is a GEMV
    Perturbation perturbation;
    InputRows factors;
    OutputRows out;
    Activation activation;
    u32 is_gated, rows;
    u32 k_splits;  // split-K: each split's sums go to `rows` rows of their own, which an add-and-norm adds up

    DEVICE u32 row_bytes() const { return weights.fragments * FRAGMENT_K_STEPS * K_STEP_BYTES; }

    // A tile writes 2 or 4 vectors of numbers to a row.
    DEVICE u32 log_vectors() const { return is_gated ? 1 : 2; }
};

// The `index`th vector of the outputs from `first_tile` on, in COUNT rows at a time. Each stage reads what it needs at
// once, which may be long before the sums are ready.
template <u32 COUNT>
class Epilogue {
    const Gemm& gemm;
    u32 column, own, step, count;
    u8* place;
    float4 scales[2], biases[2], factors[COUNT];

public:
    // Reads only constants.
    DEVICE Epilogue(const Gemm& gemm, u32 first_tile, u32 index, bool has_bias) : gemm(gemm) {
        const u32 tile = index >> gemm.log_vectors();
        column = 4 * ((first_tile << gemm.log_vectors()) + index);
        own = tile * TILE_OUTPUTS + 4 * (index - (tile << gemm.log_vectors()));
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const u32 output = first_tile * TILE_OUTPUTS + own + 8 * half;
            const bool is_there = column < gemm.out.width && half <= gemm.is_gated;
            if (STORED == INT8) scales[half] = is_there ? load4(gemm.weights.scales + output) : float4{};
            biases[half] = is_there && has_bias && gemm.bias ? load4(gemm.bias + output) : float4{};
        }
    }

    // Selects up to `rows` rows from `row` on, which lie a multiple of 8 apart.
    DEVICE void select_rows(u32 row, u32 apart, u32 rows) {
        place = gemm.out.place(row, column), step = apart * gemm.out.row_bytes;
        count = column < gemm.out.width ? rows : 0;
        if (!gemm.factors.start) return;
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) factors[i] = gemm.factors.vector(row + (i < rows ? i * apart : 0), column);
    }

    // `sums(i, output)` gives a vector of sums of the ith row, counted from the first tile.
    template <class Accumulators>
    DEVICE void write(Accumulators sums) {
        const auto linear = [&](float4(&vectors)[COUNT], u32 half) {
#pragma unroll
            for (u32 i = 0; i < COUNT; ++i) {
                const float4 vector = sums(i, own + 8 * half);
                vectors[i] = (STORED == INT8 ? vector * scales[half] : vector) + biases[half];
            }
        };
        float4 vectors[COUNT];
        linear(vectors, 0);
        if (gemm.is_gated) linear(factors, 1);
        gemm.activation(vectors);
        const bool has_factors = gemm.is_gated || gemm.factors.start;
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) {
            if (i < count)
                gemm.out.put(place + i * step, gemm.out.width - column,
                             has_factors ? vectors[i] * factors[i] : vectors[i]);
        }
    }
};
