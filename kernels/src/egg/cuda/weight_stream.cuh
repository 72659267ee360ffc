// Feeds a kernel's weights to the tensor cores.
//
// A kernel uses its matrices in the same order for every token, and the host packs their K steps in that order: the
// weight stream. A stream that fits is resident in shared memory. A longer one cycles through a pipeline of STAGES
// stages, which are prefetched from L2.
#pragma once
#include "batch.cuh"
#include "tensor_core.cuh"

constexpr int STAGE_BYTES = STAGE_K_STEPS * K_STEP_BYTES;

// All the block's threads start this copy together, as one `cp.async` group.
DEVICE void copy_to_shared(u32 shared, const i8* global, int bytes) {
#pragma unroll 8
    for (int first = 0; first < bytes; first += 16 * THREADS) {
        const int at = first + 16 * threadIdx.x;
        if (first + 16 * THREADS <= bytes || at < bytes) cp_async(shared + at, global + at);
    }
    cp_async_commit();
}

// acquire(offset) waits for the K steps at that offset in the stream, and gives their address in shared memory. A
// pipeline ignores the offset: its stages must be acquired in order.
template <int BYTES, bool FITS>
class WeightStream;

template <int BYTES>
class WeightStream<BYTES, true> {
public:
    DEVICE explicit WeightStream(const i8* global) {
        copy_to_shared(shared_base(), global, BYTES);
        cp_async_wait_fenced<0>();
        __syncthreads();
    }

    DEVICE u32 acquire(int offset) { return shared_base() + offset; }
};

#if HAS_WGMMA

// TMA fills the pipeline. Each stage has a "full" and an "empty" mbarrier, so the two warpgroups can drift apart, and
// one multiplies while the other is in its epilogue. A load's number, counted from the kernel's start, gives its stage
// and the phase of that stage's barriers.
template <int BYTES>
class WeightStream<BYTES, false> {
    // This leaves a stage for each of the two warpgroups to be reading.
    static constexpr int LOADS_AHEAD = STAGES - 2;

    const i8* global;
    u32 fetch_offset = 0;  // Where in the stream the next load starts.
    u32 next = 0;          // The number of the load that is acquired next.

    // The shuffle tells the compiler that the whole warp agrees.
    const bool is_producer = __shfl_sync(ALL_LANES, warp(), 0) == 0;

    static DEVICE u32 stage(u32 load) { return shared_base() + load % STAGES * STAGE_BYTES; }

    static DEVICE u32 full(u32 load) { return shared_base() + STAGES * STAGE_BYTES + load % STAGES * 16; }

    static DEVICE u32 empty(u32 load) { return full(load) + 8; }

    static DEVICE u32 phase(u32 load) { return load / STAGES % 2; }

    // Warp 0 refills a stage once every warp has released it. A new barrier's previous phase counts as complete.
    DEVICE void fetch(u32 load) {
        if (is_producer) {
            mbarrier_wait(empty(load), phase(load) ^ 1);
            tma_load(stage(load), global + fetch_offset, STAGE_BYTES, full(load), lane() == 0);
        }
        fetch_offset = fetch_offset + STAGE_BYTES == BYTES ? 0 : fetch_offset + STAGE_BYTES;
    }

public:
    DEVICE explicit WeightStream(const i8* global) : global(global) {
        if (threadIdx.x < STAGES) {
            mbarrier_init(full(threadIdx.x), 1);
            mbarrier_init(empty(threadIdx.x), THREADS / 32);
        }
        __syncthreads();
        for (int load = 0; load < LOADS_AHEAD; ++load) fetch(load);
    }

    // The block must not exit while a load into its shared memory is in flight.
    DEVICE ~WeightStream() {
        for (int ahead = 0; ahead < LOADS_AHEAD; ++ahead) mbarrier_wait(full(next + ahead), phase(next + ahead));
    }

    // This also releases the stage before, so the `wgmma`s that read that one must have finished.
    DEVICE u32 acquire(int) {
        mbarrier_arrive(empty(next - 1), lane() == 0 && next > 0);
        fetch(next + LOADS_AHEAD);
        mbarrier_wait(full(next), phase(next));
        __syncwarp();
        return stage(next++);
    }
};

#else

// All threads fill the pipeline with `cp.async`, and step through it together.
template <int BYTES>
class WeightStream<BYTES, false> {
    static constexpr int LOADS_AHEAD = STAGES - 1;

    const i8* global;
    u32 fetch_offset = 0;  // Where in the stream the next load starts.
    u32 next = 0;          // The number of the load that is acquired next.

    DEVICE void fetch(u32 load) {
        copy_to_shared(shared_base() + load % STAGES * STAGE_BYTES, global + fetch_offset, STAGE_BYTES);
        fetch_offset = fetch_offset + STAGE_BYTES == BYTES ? 0 : fetch_offset + STAGE_BYTES;
    }

public:
    DEVICE explicit WeightStream(const i8* global) : global(global) {
        for (int load = 0; load < LOADS_AHEAD; ++load) fetch(load);
    }

    DEVICE ~WeightStream() { cp_async_wait_fenced<0>(); }

    // The whole block must call this together.
    DEVICE u32 acquire(int) {
        cp_async_wait_fenced<LOADS_AHEAD - 1>();
        // After this, every thread's part of the stage has landed, and every warp is done with the stage before.
        __syncthreads();
        fetch(next + LOADS_AHEAD);
        return shared_base() + next++ % STAGES * STAGE_BYTES;
    }
};

#endif
