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

    // Writes the `index`th four from `first_tile` on. `sums(output)` gives four sums, also counted from that tile.
    template <class Sums>
    DEVICE void finish(u32 row, u32 first_tile, u32 index, Sums sums) const {
        const u32 tile = index >> log_fours(), own = tile * TILE_OUTPUTS + 4 * (index - (tile << log_fours()));
        if (first_tile + tile >= pack.tiles) return;
        const auto linear = [&](u32 output) {
            float4 four = sums(output);
            if (STORED == INT8) four = four * load4(pack.scales + first_tile * TILE_OUTPUTS + output);
            return bias ? four + load4(bias + first_tile * TILE_OUTPUTS + output) : four;
        };
        const u32 column = 4 * ((first_tile << log_fours()) + index);
        float4 four = activation(linear(own));
        if (is_gated) four = four * linear(own + 8);
        if (factors.start) four = four * factors.four(row, column);
        out.put(row, column, four);
    }

    // Brings to L2 what `finish` reads of some tiles, and their weights from byte `from` to byte `to`.
    DEVICE void prefetch_tile(u32 tile, u32 from, u32 to) const {
        if (STORED == INT8) prefetch(pack.scales + tile * TILE_OUTPUTS);
        if (bias) prefetch(bias + tile * TILE_OUTPUTS);
        to = min(to, pack.fragments * FRAGMENT_BYTES);
        if (from < to) prefetch_span(pack.tile(tile) + from, to - from);
    }
};
