// What the two product kernels share: their arguments, and what becomes of the sums. The weights are in DTYPE.
#pragma once
#include "activation.cuh"
#include "packs.cuh"

constexpr Dtype STORED = Dtype(DTYPE);
// The format of the rows that they multiply.
constexpr Dtype OPERAND = STORED == INT8 ? BF16 : STORED;
constexpr int FRAGMENT_SLABS = STORED == INT8 ? 2 : 1;

// out = activation(weights · row + bias) · factor. If `is_gated`, the factors are each tile's last 8 outputs.
struct Product {
    Pack pack;
    const float* bias;  // [outputs], or null
    const u8* operand;  // the rows, tiled for `multiply_tiles`
    Source factors;
    Sink out;
    Activation activation;
    u32 is_gated, rows;
    u32 parts;  // of the inputs. Each part's sums go to `rows` rows of their own, which a blend adds up

    DEVICE u32 row_bytes() const { return pack.fragments * FRAGMENT_SLABS * SLAB_BYTES; }

    // A tile writes 2 or 4 fours of numbers to a row.
    DEVICE u32 log_fours() const { return is_gated ? 1 : 2; }
};

// The `index`th four of the outputs from `first_tile` on, in COUNT rows at a time. Each stage reads what it needs at
// once, which may be long before the sums are ready.
template <u32 COUNT>
class Ending {
    const Product& product;
    u32 column, own, step, count;
    u8* place;
    float4 scales[2], biases[2], factors[COUNT];

public:
    // Reads only constants.
    DEVICE Ending(const Product& product, u32 first_tile, u32 index, bool has_bias) : product(product) {
        const u32 tile = index >> product.log_fours();
        column = 4 * ((first_tile << product.log_fours()) + index);
        own = tile * TILE_OUTPUTS + 4 * (index - (tile << product.log_fours()));
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const u32 output = first_tile * TILE_OUTPUTS + own + 8 * half;
            const bool is_there = column < product.out.width && half <= product.is_gated;
            if (STORED == INT8) scales[half] = is_there ? load4(product.pack.scales + output) : float4{};
            biases[half] = is_there && has_bias && product.bias ? load4(product.bias + output) : float4{};
        }
    }

    // Turns to up to `rows` rows from `row` on, which lie a multiple of 8 apart.
    DEVICE void aim(u32 row, u32 apart, u32 rows) {
        place = product.out.place(row, column), step = apart * product.out.row_bytes;
        count = column < product.out.width ? rows : 0;
        if (!product.factors.start) return;
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) factors[i] = product.factors.four(row + (i < rows ? i * apart : 0), column);
    }

    // `sums(i, output)` gives four sums of the ith row, counted from the first tile.
    template <class Sums>
    DEVICE void write(Sums sums) {
        const auto linear = [&](float4(&fours)[COUNT], u32 half) {
#pragma unroll
            for (u32 i = 0; i < COUNT; ++i) {
                const float4 four = sums(i, own + 8 * half);
                fours[i] = (STORED == INT8 ? four * scales[half] : four) + biases[half];
            }
        };
        float4 fours[COUNT];
        linear(fours, 0);
        if (product.is_gated) linear(factors, 1);
        product.activation(fours);
        const bool has_factors = product.is_gated || product.factors.start;
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) {
            if (i < count)
                product.out.put(place + i * step, product.out.width - column,
                                has_factors ? fours[i] * factors[i] : fours[i]);
        }
    }
};
