// GEMM on `mma.sync`: for small batches, and for the formats, epilogues and GPUs that `gemm_wgmma.cu` does not take.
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

// The stages are free by now, and each warp takes a part of them for its noise.
DEVICE void perturb(const Gemm& gemm, Accumulators& sums, const BlockTile& block) {
    constexpr u32 ROUNDS = 8 * WARP_EIGHTS / ROUND_ROWS;
    const Perturbation& perturbation = gemm.perturbation;
    const u32 rounds_at = warp() * ROUNDS * (ROUND_BYTES + 4 * ROUND_ROWS);
    const u32 projections_at = rounds_at + ROUNDS * ROUND_BYTES;
    u64 streams[ROUNDS];
#pragma unroll
    for (u32 round = 0; round < ROUNDS; ++round) {
        const u32 own_row = round * ROUND_ROWS + lane();
        const u32 row = min(block.first_row + warp_m() * WARP_EIGHTS * 8 + own_row, gemm.rows - 1);
        streams[round] = perturbation.rows[row].stream;
        shared_pointer<float>(projections_at)[own_row] = load_activation(perturbation.projections + row);
    }
#pragma unroll
    for (u32 own = 0; own < WARP_TILES; ++own) {
        const u32 tile = min(block.first_tile + warp_n() * WARP_TILES + own, gemm.weights.tiles - 1);
        const NoiseGroup* groups = perturbation.groups + 2 * tile;
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round)
            write_noise_round(streams[round], groups[0].key, groups[1].key, rounds_at + round * ROUND_BYTES);
        __syncwarp();
        OutputNoise(perturbation, gemm.weights, tile).add_to(sums[own], rounds_at, projections_at);
        __syncwarp();
    }
    __syncthreads();
}

SHARING_KERNEL(THREADS, 2) gemm_mma(Gemm gemm) {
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
    if (WARPS_K == 1 && gemm.perturbation.groups) perturb(gemm, sums, block);
    run_epilogue(gemm, sums, block);
}
