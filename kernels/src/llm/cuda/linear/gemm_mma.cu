// GEMM on `mma.sync`.
#include "gemm_tile.cuh"

DEVICE void multiply_fragment(Accumulators& sums, u32 stage_at, u32 fragment) {
    const u32 tiles_at = stage_at + warp_n() * WARP_TILES * TILE_BYTES + fragment * FRAGMENT_BYTES + lane() * 16;
    const u32 eights_at =
        shared_base() + stage_at + EIGHTS_AT + (warp_m() * WARP_EIGHTS + lane() / 16) * EIGHT_BYTES + lane() % 16 * 16;
#pragma unroll
    for (int k_step = 0; k_step < FRAGMENT_K_STEPS; ++k_step) {
        u32 a[WARP_TILES][4], b[4];
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; ++tile)
            unpack<STORED>(a[tile], *shared_pointer<uint4>(tiles_at + tile * TILE_BYTES), k_step);
#pragma unroll
        for (int eight = 0; eight < WARP_EIGHTS; eight += 2) {
            ldmatrix(b, eights_at + eight * EIGHT_BYTES + (fragment * FRAGMENT_K_STEPS + k_step) * 8 * K_STEP_BYTES);
#pragma unroll
            for (int tile = 0; tile < WARP_TILES; ++tile) {
                mma_k_step<OPERAND>(sums[tile][eight], a[tile], b[0], b[1]);
                mma_k_step<OPERAND>(sums[tile][eight + 1], a[tile], b[2], b[3]);
            }
        }
    }
}

SHARING_KERNEL(THREADS, 2) gemm_kernel(Gemm gemm) {
    pdl_launch_dependents();
    const BlockTile block(gemm);
    const Pipeline<STAGES - 1> pipeline(gemm, block);
    Accumulators sums = {};
    for (u32 step = 0; step < pipeline.steps; ++step) {
        pipeline.await(step);
        pipeline.refill(step);
#pragma unroll
        for (u32 i = 0; i < FRAGMENTS; i += WARPS_K) {
            if (WHOLE_STAGES || step * FRAGMENTS + i + warp_k() < block.fragments)
                multiply_fragment(sums, pipeline.stage_at(step), i + warp_k());
        }
    }
    __syncthreads();
    run_epilogue(gemm, sums, block);
}
