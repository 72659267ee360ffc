// The product of one row with a matrix, which is all but a plain read of the weights.
//
// A block has some neighbouring tiles. A warp takes HELD units at a time from its ring into its registers, and fills
// both while the earlier kernels still run. Every block makes the row for itself.
#include "blend.cuh"
#include "product_ends.cuh"
#include "stream.cuh"

constexpr u32 UNIT_SLABS = UNIT_FRAGMENTS * FRAGMENT_SLABS;

// Adds one slab's product. On the tensor cores all 8 columns get the row. An f32 is quicker without them, and then
// each of four lanes has a part of an output.
DEVICE void add_slab(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (OPERAND == F32) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) sums[i % 2 * 2] += __uint_as_float(a[i]) * __uint_as_float(i < 2 ? b0 : b1);
    } else {
        float_mma<OPERAND>(sums, a, b0, b1);
    }
}

// A warp's sums, which go to `all` as each tile ends.
class Sums {
    float chains[2][4] = {};  // two, to halve their latency
    float* all;
    u32 tile_units, unit;

    DEVICE void skip_ended_tiles() {
#pragma unroll 1
        for (; unit >= tile_units; unit -= tile_units) all += WARPS * TILE_OUTPUTS;
    }

public:
    DEVICE Sums(float* of_block, u32 tile_units)
        : all(of_block + warp() * TILE_OUTPUTS + lane_row()), tile_units(tile_units), unit(warp()) {
        skip_ended_tiles();
    }

    // Takes the warp's next unit.
    DEVICE void add(const Unit& weights) {
#pragma unroll
        for (u32 slab = 0; slab < UNIT_SLABS; slab += 2) {
            u32 a[4], b[4];
            load_matrices(b, shared_base() + (unit * UNIT_SLABS + slab) * SLAB_BYTES + lane() / 8 * 16);
#pragma unroll
            for (u32 i = 0; i < 2; ++i) {
                unpack<STORED>(a, weights[(slab + i) / FRAGMENT_SLABS], i);
                add_slab(chains[i], a, b[2 * i], b[2 * i + 1]);
            }
        }
        if ((unit += WARPS) < tile_units) return;
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const float own = sum_over<OPERAND == F32 ? 4 : 1>(chains[0][2 * half] + chains[1][2 * half]);
            if (lane_word() == 0) all[8 * half] = own;
        }
#pragma unroll
        for (u32 i = 0; i < 8; ++i) chains[i / 4][i % 4] = 0;
        skip_ended_tiles();
    }
};

DEVICE void copy_row(const Product& product) {
#pragma unroll 1
    for (u32 at = 16 * threadIdx.x; at < product.row_bytes(); at += 16 * THREADS)
        copy_async(shared_base() + at, product.operand + at);
    commit_copies();
    await_copies<0>();
}

// Shared memory holds the row, then each warp's sums as [most_tiles][WARPS][TILE_OUTPUTS], then the stream. Unless
// `blend` has rows, the row is the product's operand.
SHARING_KERNEL(THREADS, BLOCKS) multiply_row(Product product, Blend blend, u32 most_tiles, u32 turns) {
    let_next_start();
    const u32 first = product.pack.tiles * blockIdx.x / gridDim.x;
    const u32 tiles = product.pack.tiles * (blockIdx.x + 1) / gridDim.x - first;
    if (tiles == 0 && blockIdx.x > 0) return await_earlier();
    const u32 tile_units = product.pack.fragments / UNIT_FRAGMENTS;
    const u32 stream_at = product.row_bytes() + most_tiles * WARPS * TILE_OUTPUTS * sizeof(float);
    const Blender blender(blend);
    Stream stream(product.pack.tile(first), tiles * tile_units, stream_at, turns);
    // Zeros stand past the row's end, and for a warp that has no unit of a tile.
#pragma unroll 1
    for (u32 at = threadIdx.x; at < stream_at / 16; at += THREADS) shared_pointer<float4>(0)[at] = {};
    const u32 fours = tiles << product.log_fours();
    Ending<1> ending(product, first, min(threadIdx.x, fours - 1), true);
    float* all_sums = shared_pointer<float>(product.row_bytes());
    Sums sums(all_sums, tile_units);
    Unit held[HELD];
    const auto take = [&](u32 first) {
#pragma unroll
        for (u32 i = 0; i < HELD; ++i) {
            if (first + i < stream.units) stream.take(held[i]);
        }
    };
    take(0), stream.fill();
    __syncthreads();

    await_earlier();
    ending.aim(0, 0, 1);
    const Sink row = {shared_pointer<u8>(0), product.row_bytes(), blend.x.width, OPERAND, false};
    if (blend.x.start) blender.run<false>(0, row, blockIdx.x == 0);
    else copy_row(product);
    __syncthreads();

#pragma unroll 1
    for (u32 first = 0; first < stream.units; take(first += HELD)) {
#pragma unroll
        for (u32 i = 0; i < HELD; ++i) {
            if (first + i < stream.units) sums.add(held[i]);
        }
    }
    __syncthreads();

    if (threadIdx.x >= fours) return;
    ending.write([&](u32, u32 output) {
        const float* part = all_sums + output / TILE_OUTPUTS * WARPS * TILE_OUTPUTS + output % TILE_OUTPUTS;
        float4 total = load4(part);
#pragma unroll
        for (u32 i = 1; i < WARPS; ++i) total = total + load4(part + i * TILE_OUTPUTS);
        return total;
    });
}
