// The product of a long prompt with a matrix, on Hopper's wgmma. Each warp has one tile, which goes through its
// registers, and all the block's rows, which the tensor cores read from shared memory.
#include "tiles.cuh"

static_assert(OPERAND != F32 && WHOLE_STAGES && ACROSS % 4 == 0 && DOWN * ALONG * WARP_TILES == 1 && EIGHTS % 16 == 0);

// A step's products still run during the next step's barrier, so a stage is free only two steps on.
using Ring = Feed<STAGES - 2>;
using Weights = u32[STAGE_SLABS][4];

// As describe_slab, for eights that lie a stage's bytes apart.
DEVICE u64 describe_rows(u32 shared) { return u32(describe_slab(shared)) | u64(EIGHT_BYTES / 16) << 32; }

// Starts a step's products, and waits for those of the step before. So `weights` must not be that step's.
DEVICE void start_step(Sums& sums, Weights& weights, const Ring& feed, u32 step) {
    feed.await(step);
    const u32 tile_at = feed.stage_at(step) + warp() * TILE_BYTES + lane() * 16;
#pragma unroll
    for (u32 slab = 0; slab < STAGE_SLABS; ++slab) {
        const uint4 fragment = *shared_pointer<uint4>(tile_at + slab / FRAGMENT_SLABS * FRAGMENT_BYTES);
        unpack<STORED>(weights[slab], fragment, slab % FRAGMENT_SLABS);
#pragma unroll
        for (u32& word : weights[slab]) pin(word);
    }
    warpgroup_begin();
#pragma unroll
    for (u32 slab = 0; slab < STAGE_SLABS; ++slab) {
#pragma unroll
        for (u32 eight = 0; eight < EIGHTS; eight += 16) {
            const u32 rows =
                shared_base() + feed.stage_at(step) + EIGHTS_AT + eight * EIGHT_BYTES + slab * 8 * SLAB_BYTES;
            float_warpgroup_mma<OPERAND>(sums[0] + eight, weights[slab], describe_rows(rows));
        }
    }
    warpgroup_commit();
    feed.refill(step);
    warpgroup_wait<1>();
}

DEVICE void pin_all(Sums& sums) {
#pragma unroll
    for (u32 i = 0; i < 4 * EIGHTS; ++i) pin_sum(sums[0][i / 4][i % 4]);
}

KERNEL(THREADS) multiply_tiles(Product product) {
    let_next_start();
    const Share share(product);
    const Ring feed(product, share);
    Sums sums = {};
    Weights even, odd;
    pin_all(sums);
    for (u32 step = 0;;) {
        start_step(sums, even, feed, step);
        if (++step == feed.steps) break;
        start_step(sums, odd, feed, step);
        if (++step == feed.steps) break;
    }
    warpgroup_wait<0>();
    pin_all(sums);
    __syncthreads();
    write_out(product, sums, share);
}
