// A warp's share of some neighbouring tiles, on its way through a pipeline of stages in shared memory.
//
// The block's warps take the bytes in turn, a *unit* at a time. Each warp fetches just what it will multiply, so none
// waits for another. On Hopper TMA does it.
#pragma once
#include "packing.cuh"

constexpr u32 WARPS = THREADS / 32;
constexpr u32 UNIT_BYTES = UNIT_FRAGMENTS * FRAGMENT_BYTES, STAGE_BYTES = WARPS * UNIT_BYTES;

// A lane's part of a unit.
using Unit = uint4[UNIT_FRAGMENTS];

class WeightStream {
    // A stage, and the phase in which its barrier tells of that unit.
    struct Cursor {
        u32 stage = 0, phase = 0;

        DEVICE void advance(u32 stages) {
            if (++stage == stages) stage = 0, phase ^= 1;
        }
    };

    const u8* next;
    u32 barriers, ring, stages, unfetched;
    Cursor oldest, newest;

    DEVICE void await(Cursor cursor) const {
#if HAS_WGMMA
        mbarrier_wait(barriers + 8 * cursor.stage, cursor.phase);
#else
        cp_async_wait<EARLY_STAGES - 1>();
#endif
    }

    DEVICE void fetch() {
        if (unfetched > 0) {
            const u32 to = shared_base() + ring + newest.stage * STAGE_BYTES;
#if HAS_WGMMA
            __syncwarp();
            tma_load_evict_first(to, next, UNIT_BYTES, barriers + 8 * newest.stage, lane() == 0);
#else
#pragma unroll
            for (u32 at = 0; at < UNIT_BYTES; at += FRAGMENT_BYTES)
                cp_async(to + at + lane() * 16, next + at + lane() * 16);
#endif
            next += STAGE_BYTES, --unfetched, newest.advance(stages);
        }
        if (!HAS_WGMMA) cp_async_commit();
    }

public:
    const u32 units;

    // From byte `at`, shared memory has BARRIER_BYTES and then the stages. Those that no unit needs are not touched.
    // It asks for EARLY_STAGES units, which is all the stages where there is no TMA.
    DEVICE WeightStream(const u8* weights, u32 block_units, u32 at, u32 stages)
        : next(weights + warp() * UNIT_BYTES),
          barriers(shared_base() + at + warp() * stages * 8),
          ring(at + BARRIER_BYTES + warp() * UNIT_BYTES),
          stages(stages),
          unfetched((block_units + WARPS - 1 - warp()) / WARPS),
          units(unfetched) {
#if HAS_WGMMA
        if (u32(lane()) < stages) mbarrier_init(barriers + 8 * lane(), 1);
#endif
#pragma unroll 1
        for (u32 i = 0; i < EARLY_STAGES; ++i) fetch();
    }

    // Fills the other stages, a unit for each that lands. Asking for all at once would be no faster, and the
    // loads of the kernel that is running would queue behind it for microseconds.
    DEVICE void fill() {
        Cursor cursor = oldest;
#pragma unroll 1
        for (u32 i = EARLY_STAGES; i < stages && unfetched > 0; ++i) await(cursor), cursor.advance(stages), fetch();
    }

    // Reads the oldest unit, and asks for another.
    DEVICE void take(Unit& unit) {
        await(oldest);
#pragma unroll
        for (u32 i = 0; i < UNIT_FRAGMENTS; ++i)
            unit[i] = *shared_pointer<uint4>(ring + oldest.stage * STAGE_BYTES + i * FRAGMENT_BYTES + lane() * 16);
        oldest.advance(stages), fetch();
    }
};
