// The product of many rows with a matrix, a warp at a time.
#include "tiles.cuh"

DEVICE void multiply_fragment(Sums& sums, u32 stage_at, u32 fragment) {
    const u32 tiles_at = stage_at + across() * WARP_TILES * TILE_BYTES + fragment * FRAGMENT_BYTES + lane() * 16;
    const u32 eights_at =
        shared_base() + stage_at + EIGHTS_AT + (down() * WARP_EIGHTS + lane() / 16) * EIGHT_BYTES + lane() % 16 * 16;
#pragma unroll
    for (int slab = 0; slab < FRAGMENT_SLABS; ++slab) {
        u32 a[WARP_TILES][4], b[4];
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; ++tile)
            unpack<STORED>(a[tile], *shared_pointer<uint4>(tiles_at + tile * TILE_BYTES), slab);
#pragma unroll
        for (int eight = 0; eight < WARP_EIGHTS; eight += 2) {
            load_matrices(b, eights_at + eight * EIGHT_BYTES + (fragment * FRAGMENT_SLABS + slab) * 8 * SLAB_BYTES);
#pragma unroll
            for (int tile = 0; tile < WARP_TILES; ++tile) {
                multiply_slab<OPERAND>(sums[tile][eight], a[tile], b[0], b[1]);
                multiply_slab<OPERAND>(sums[tile][eight + 1], a[tile], b[2], b[3]);
            }
        }
    }
}

SHARING_KERNEL(THREADS, 2) multiply_tiles(Product product) {
    let_next_start();
    const Share share(product);
    const Feed<STAGES - 1> feed(product, share);
    Sums sums = {};
    for (u32 step = 0; step < feed.steps; ++step) {
        feed.await(step);
        feed.refill(step);
#pragma unroll
        for (u32 i = 0; i < FRAGMENTS; i += ALONG) {
            if (WHOLE_STAGES || step * FRAGMENTS + i + along() < share.fragments)
                multiply_fragment(sums, feed.stage_at(step), i + along());
        }
    }
    __syncthreads();
    write_out(product, sums, share);
}
