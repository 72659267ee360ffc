// The GEMM of a long prompt with a matrix, on Hopper's wgmma. Each warp has one tile, which goes through its
// registers, and all the block's rows, which the tensor cores read from shared memory.
#include "gemm_tile.cuh"

static_assert(OPERAND != F32 && WHOLE_STAGES && WARPS_N % 4 == 0 && WARPS_M * WARPS_K * WARP_TILES == 1 &&
              EIGHTS % 16 == 0);

// A step's GEMMs still run during the next step's barrier, so a stage is free only two steps on.
using Ring = Pipeline<STAGES - 2>;
using Weights = u32[STAGE_K_STEPS][4];

// As wgmma_descriptor, for eights that lie a stage's bytes apart.
DEVICE u64 describe_rows(u32 shared) { return u32(wgmma_descriptor(shared)) | u64(EIGHT_BYTES / 16) << 32; }

// Starts a step's GEMMs, and waits for those of the step before. So `weights` must not be that step's.
DEVICE void start_step(Accumulators& sums, Weights& weights, const Ring& pipeline, u32 step) {
    pipeline.await(step);
    const u32 tile_at = pipeline.stage_at(step) + warp() * TILE_BYTES + lane() * 16;
#pragma unroll
    for (u32 k_step = 0; k_step < STAGE_K_STEPS; ++k_step) {
        const uint4 fragment = *shared_pointer<uint4>(tile_at + k_step / FRAGMENT_K_STEPS * FRAGMENT_BYTES);
        unpack<STORED>(weights[k_step], fragment, k_step % FRAGMENT_K_STEPS);
#pragma unroll
        for (u32& word : weights[k_step]) fence_register(word);
    }
    wgmma_fence();
#pragma unroll
    for (u32 k_step = 0; k_step < STAGE_K_STEPS; ++k_step) {
#pragma unroll
        for (u32 eight = 0; eight < EIGHTS; eight += 16) {
            const u32 rows =
                shared_base() + pipeline.stage_at(step) + EIGHTS_AT + eight * EIGHT_BYTES + k_step * 8 * K_STEP_BYTES;
            wgmma_float<OPERAND>(sums[0] + eight, weights[k_step], describe_rows(rows));
        }
    }
    wgmma_commit();
    pipeline.refill(step);
    wgmma_wait<1>();
}

DEVICE void pin_all(Accumulators& sums) {
#pragma unroll
    for (u32 i = 0; i < 4 * EIGHTS; ++i) fence_accumulator(sums[0][i / 4][i % 4]);
}

KERNEL(THREADS) gemm_kernel(Gemm gemm) {
    pdl_launch_dependents();
    const BlockTile block(gemm);
    const Ring pipeline(gemm, block);
    Accumulators sums = {};
    Weights even, odd;
    pin_all(sums);
    for (u32 step = 0;;) {
        start_step(sums, even, pipeline, step);
        if (++step == pipeline.steps) break;
        start_step(sums, odd, pipeline, step);
        if (++step == pipeline.steps) break;
    }
    wgmma_wait<0>();
    pin_all(sums);
    __syncthreads();
    run_epilogue(gemm, sums, block);
}
