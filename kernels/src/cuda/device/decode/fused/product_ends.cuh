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
    const u8* operand;  // the rows, tiled
    Source factors;
    Sink out;
    Activation activation;
    u32 is_gated, rows;

    DEVICE u32 row_bytes() const { return pack.fragments * FRAGMENT_SLABS * SLAB_BYTES; }

    // A tile writes 2 or 4 fours of numbers to a row.
    DEVICE u32 log_fours() const { return is_gated ? 1 : 2; }

    // Brings to L2 what an `Ending` reads of a tile, and its weights from byte `from` to byte `to`.
    DEVICE void prefetch_tile(u32 tile, u32 from, u32 to) const {
        if (STORED == INT8) prefetch(pack.scales + tile * TILE_OUTPUTS);
        if (bias) prefetch(bias + tile * TILE_OUTPUTS);
        to = min(to, pack.fragments * FRAGMENT_BYTES);
        if (from < to) prefetch_span(pack.tile(tile) + from, to - from);
    }
};

// The `index`th four of a row's outputs, from `first_tile` on. It reads all that it needs when it is made, which may be
// long before the sums are ready.
class Ending {
    const Product& product;
    u32 row, column, own;
    float4 scales[2], biases[2], factors;

public:
    DEVICE Ending(const Product& product, u32 row, u32 first_tile, u32 index) : product(product), row(row) {
        const u32 tile = index >> product.log_fours();
        column = 4 * ((first_tile << product.log_fours()) + index);
        own = tile * TILE_OUTPUTS + 4 * (index - (tile << product.log_fours()));
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const u32 output = first_tile * TILE_OUTPUTS + own + 8 * half;
            const bool is_there = column < product.out.width && half <= product.is_gated;
            if (STORED == INT8) scales[half] = is_there ? load4(product.pack.scales + output) : float4{};
            biases[half] = is_there && product.bias ? load4(product.bias + output) : float4{};
        }
        factors = product.factors.start ? product.factors.four(row, column) : float4{1, 1, 1, 1};
    }

    // `sums(output)` gives four sums, counted from the first tile.
    template <class Sums>
    DEVICE void write(Sums sums) const {
        const auto linear = [&](u32 half) {
            const float4 four = sums(own + 8 * half);
            return (STORED == INT8 ? four * scales[half] : four) + biases[half];
        };
        const float4 four = product.activation(linear(0));
        product.out.put(row, column, four * (product.is_gated ? linear(1) : factors));
    }
};
