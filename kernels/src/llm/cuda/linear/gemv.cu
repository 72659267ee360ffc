// GEMV: one row times a matrix, which is all but a plain read of the weights.
//
// A block has some neighbouring tiles. A warp takes HELD units at a time from its pipeline into its registers, and
// fills both while the earlier kernels still run. Every block makes the row for itself.
#include "add_norm.cuh"
#include "epilogue.cuh"
#include "weight_stream.cuh"

constexpr u32 UNIT_K_STEPS = UNIT_FRAGMENTS * FRAGMENT_K_STEPS;

// Adds one K step's product. On the tensor cores all 8 columns get the row. An f32 is quicker without them, and then
// each of four lanes has a part of an output.
DEVICE void add_k_step(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (OPERAND == F32) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) sums[i % 2 * 2] += __uint_as_float(a[i]) * __uint_as_float(i < 2 ? b0 : b1);
    } else {
        mma_float<OPERAND>(sums, a, b0, b1);
    }
}

// A warp's sums, which go to `all` as each tile ends.
class Accumulators {
    float chains[2][4] = {};  // two, to halve their latency
    float* all;
    u32 tile_units, unit;

    DEVICE void skip_ended_tiles() {
#pragma unroll 1
        for (; unit >= tile_units; unit -= tile_units) all += WARPS * TILE_OUTPUTS;
    }

public:
    DEVICE Accumulators(float* of_block, u32 tile_units)
        : all(of_block + warp() * TILE_OUTPUTS + lane_row()), tile_units(tile_units), unit(warp()) {
        skip_ended_tiles();
    }

    // Takes the warp's next unit.
    DEVICE void add(const Unit& weights) {
#pragma unroll
        for (u32 k_step = 0; k_step < UNIT_K_STEPS; k_step += 2) {
            u32 a[4], b[4];
            ldmatrix(b, shared_base() + (unit * UNIT_K_STEPS + k_step) * K_STEP_BYTES + lane() / 8 * 16);
#pragma unroll
            for (u32 i = 0; i < 2; ++i) {
                unpack<STORED>(a, weights[(k_step + i) / FRAGMENT_K_STEPS], i);
                add_k_step(chains[i], a, b[2 * i], b[2 * i + 1]);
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

DEVICE void copy_row(const Gemm& gemm) {
#pragma unroll 1
    for (u32 at = 16 * threadIdx.x; at < gemm.row_bytes(); at += 16 * THREADS)
        cp_async(shared_base() + at, gemm.operand + at);
    cp_async_commit();
    cp_async_wait<0>();
}

// Shared memory holds the row, then each warp's sums as [most_tiles][WARPS][TILE_OUTPUTS], then the stream. Unless
// `add_norm` has rows, the row is the operand.
SHARING_KERNEL(THREADS, BLOCKS) gemv(Gemm gemm, AddNorm add_norm, u32 max_tiles, u32 stages) {
    pdl_launch_dependents();
    const u32 first = gemm.weights.tiles * blockIdx.x / gridDim.x;
    const u32 tiles = gemm.weights.tiles * (blockIdx.x + 1) / gridDim.x - first;
    if (tiles == 0 && blockIdx.x > 0) return pdl_wait();
    const u32 tile_units = gemm.weights.fragments / UNIT_FRAGMENTS;
    const u32 stream_at = gemm.row_bytes() + max_tiles * WARPS * TILE_OUTPUTS * sizeof(float);
    const AddNormRow add_norm_row(add_norm);
    WeightStream stream(gemm.weights.tile(first), tiles * tile_units, stream_at, stages);
    // Zeros stand past the row's end, and for a warp that has no unit of a tile.
#pragma unroll 1
    for (u32 at = threadIdx.x; at < stream_at / 16; at += THREADS) shared_pointer<float4>(0)[at] = {};
    const u32 vectors = tiles << gemm.log_vectors();
    Epilogue<1> epilogue(gemm, first, min(threadIdx.x, vectors - 1), true);
    float* all_sums = shared_pointer<float>(gemm.row_bytes());
    Accumulators sums(all_sums, tile_units);
    Unit held[HELD];
    const auto take = [&](u32 first) {
#pragma unroll
        for (u32 i = 0; i < HELD; ++i) {
            if (first + i < stream.units) stream.take(held[i]);
        }
    };
    take(0), stream.fill();
    __syncthreads();

    pdl_wait();
    epilogue.select_rows(0, 0, 1);
    const OutputRows row = {shared_pointer<u8>(0), gemm.row_bytes(), add_norm.x.width, OPERAND, false};
    if (add_norm.x.start) add_norm_row.run<false>(0, row, blockIdx.x == 0);
    else copy_row(gemm);
    __syncthreads();

#pragma unroll 1
    for (u32 first = 0; first < stream.units; take(first += HELD)) {
#pragma unroll
        for (u32 i = 0; i < HELD; ++i) {
            if (first + i < stream.units) sums.add(held[i]);
        }
    }
    __syncthreads();

    if (threadIdx.x >= vectors) return;
    epilogue.write([&](u32, u32 output) {
        const float* k_split = all_sums + output / TILE_OUTPUTS * WARPS * TILE_OUTPUTS + output % TILE_OUTPUTS;
        float4 total = load4(k_split);
#pragma unroll
        for (u32 i = 1; i < WARPS; ++i) total = total + load4(k_split + i * TILE_OUTPUTS);
        return total;
    });
}
