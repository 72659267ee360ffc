// The product of one row with a matrix, which is all but a plain read of the weights.
//
// A block has some neighbouring tiles, whose bytes its warps take in turn, a *unit* at a time. Each lane copies just
// the bytes that it will multiply, into its own ring in shared memory, so the stream needs no barrier. The ring is
// filled while the earlier kernels still run. Every block makes the row for itself.
#include "blend.cuh"
#include "product_ends.cuh"

constexpr u32 WARPS = THREADS / 32;
constexpr u32 UNIT_BYTES = UNIT_FRAGMENTS * FRAGMENT_BYTES, UNIT_SLABS = UNIT_FRAGMENTS * FRAGMENT_SLABS;
constexpr u32 TURN_BYTES = WARPS * UNIT_BYTES;

// A warp's share of the block's weights.
class Stream {
    const u8* next;
    u32 ring, unfetched;

public:
    // The ring's turns lie from byte `ring_at` of shared memory on. Only those that the block needs are touched.
    DEVICE Stream(const u8* weights, u32 units, u32 ring_at)
        : next(weights + warp() * UNIT_BYTES + lane() * 16),
          ring(ring_at + warp() * UNIT_BYTES + lane() * 16),
          unfetched((units + WARPS - 1 - warp()) / WARPS) {
#pragma unroll
        for (u32 turn = 0; turn < RING_TURNS; ++turn) refill(turn);
    }

    DEVICE void refill(u32 turn) {
        if (unfetched > 0) {
#pragma unroll
            for (u32 i = 0; i < UNIT_FRAGMENTS; ++i)
                copy_async(shared_base() + ring + turn * TURN_BYTES + i * FRAGMENT_BYTES, next + i * FRAGMENT_BYTES);
            next += TURN_BYTES, --unfetched;
        }
        commit_copies();
    }

    DEVICE uint4 fragment(u32 turn, u32 index) const {
        return *shared_pointer<uint4>(ring + turn * TURN_BYTES + index * FRAGMENT_BYTES);
    }
};

// Adds the product of the oldest unit with the row's slabs from shared address `row` on. All 8 columns get the row.
DEVICE void multiply_unit(float (&sums)[2][4], const Stream& stream, u32 turn, u32 row) {
    await_copies<RING_TURNS - 1>();
#pragma unroll
    for (u32 slab = 0; slab < UNIT_SLABS; slab += 2) {
        u32 a[4], b[4];
        load_matrices(b, row + slab * SLAB_BYTES + lane() / 8 * 16);
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            unpack<STORED>(a, stream.fragment(turn, (slab + i) / FRAGMENT_SLABS), i);
            multiply_slab<OPERAND>(sums[i], a, b[2 * i], b[2 * i + 1]);
        }
    }
}

// Takes the first of some tiled rows, eight loads at a time.
DEVICE void copy_row(const Product& product) {
    const u32 pieces = product.row_bytes() / 16;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < pieces; first += 8 * THREADS) {
        float4 held[8];
#pragma unroll
        for (u32 i = 0; i < 8; ++i) held[i] = fresh4(product.operand + min(first + i * THREADS, pieces - 1) * 128);
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            if (first + i * THREADS < pieces) shared_pointer<float4>(0)[first + i * THREADS] = held[i];
        }
    }
}

// Shared memory holds the row, then each warp's sums as [most_tiles][WARPS][TILE_OUTPUTS], then the ring. Unless
// `blend` has rows, the row is the product's operand.
SHARING_KERNEL(THREADS, BLOCKS) multiply_row(Product product, Blend blend, u32 most_tiles) {
    let_next_start();
    const u32 first = product.pack.tiles * blockIdx.x / gridDim.x;
    const u32 tiles = product.pack.tiles * (blockIdx.x + 1) / gridDim.x - first;
    const u32 tile_units = product.pack.fragments / UNIT_FRAGMENTS, tile_bytes = tile_units * UNIT_BYTES;
    const u32 ring_at = product.row_bytes() + most_tiles * WARPS * TILE_OUTPUTS * sizeof(float);
    const Blender blender(blend);
    Stream stream(product.pack.tile(first), tiles * tile_units, ring_at);
    if (threadIdx.x < tiles) {
        const auto in_tile = [&](u32 byte) { return byte - min(byte, threadIdx.x * tile_bytes); };
        constexpr u32 RING_BYTES = RING_TURNS * TURN_BYTES;
        product.prefetch_tile(first + threadIdx.x, in_tile(RING_BYTES), in_tile(RING_BYTES + AHEAD_BYTES));
    }
    // Zeros stand past the row's end, and for a warp that has no unit of a tile.
#pragma unroll 1
    for (u32 at = threadIdx.x; at < ring_at / 16; at += THREADS) shared_pointer<float4>(0)[at] = {};
    __syncthreads();

    await_earlier();
    const u32 fours = tiles << product.log_fours();
    const Ending ending(product, 0, first, min(threadIdx.x, fours - 1));
    if (blend.x.start)
        blender.run(0, {shared_pointer<u8>(0), product.row_bytes(), blend.x.width, OPERAND, false}, blockIdx.x == 0);
    else copy_row(product);
    __syncthreads();

    float* all_sums = shared_pointer<float>(product.row_bytes());
    for (u32 tile = 0, unit = warp(), turn = 0; tile < tiles; ++tile, unit -= tile_units) {
        if (unit >= tile_units) continue;
        float sums[2][4] = {};  // two chains, to halve their latency
#pragma unroll 1
        for (; unit < tile_units; unit += WARPS, turn = turn + 1 == RING_TURNS ? 0 : turn + 1) {
            multiply_unit(sums, stream, turn, shared_base() + unit * UNIT_SLABS * SLAB_BYTES);
            stream.refill(turn);
        }
        float* own = all_sums + (tile * WARPS + warp()) * TILE_OUTPUTS + lane_row();
        if (lane_word() == 0) own[0] = sums[0][0] + sums[1][0], own[8] = sums[0][2] + sums[1][2];
    }
    __syncthreads();

    if (threadIdx.x >= fours) return;
    ending.write([&](u32 output) {
        const float* part = all_sums + output / TILE_OUTPUTS * WARPS * TILE_OUTPUTS + output % TILE_OUTPUTS;
        float4 total = load4(part);
#pragma unroll
        for (u32 i = 1; i < WARPS; ++i) total = total + load4(part + i * TILE_OUTPUTS);
        return total;
    });
}
