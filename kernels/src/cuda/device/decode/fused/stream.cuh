// A warp's share of some neighbouring tiles, on its way through a ring in shared memory.
//
// The block's warps take the bytes in turn, a *unit* at a time. Each warp fetches just what it will multiply, so none
// waits for another. Hopper's copy engine does it, since `cp.async` holds L1 lines: that caps a multiprocessor near
// 39 GB/s, and every other load there queues behind it.
#pragma once
#include "packs.cuh"

constexpr u32 WARPS = THREADS / 32;
constexpr u32 UNIT_BYTES = UNIT_FRAGMENTS * FRAGMENT_BYTES, TURN_BYTES = WARPS * UNIT_BYTES;

// A lane's part of a unit.
using Unit = uint4[UNIT_FRAGMENTS];

class Stream {
    const u8* next;
    u32 barriers, ring, turns, unfetched, turn = 0, phase = 0;

public:
    const u32 units;

    // From byte `at`, shared memory has BARRIER_BYTES and then the ring. Turns that no unit needs are not touched.
    // Without a copy engine the ring has LEAST_TURNS.
    DEVICE Stream(const u8* weights, u32 block_units, u32 at, u32 turns)
        : next(weights + warp() * UNIT_BYTES),
          barriers(shared_base() + at + warp() * turns * 8),
          ring(at + BARRIER_BYTES + warp() * UNIT_BYTES),
          turns(turns),
          unfetched((block_units + WARPS - 1 - warp()) / WARPS),
          units(unfetched) {
#if WARPGROUPS
        if (u32(lane()) < turns) init_barrier(barriers + 8 * lane(), 1);
#endif
#pragma unroll 1
        for (u32 i = 0; i < turns; ++i) refill();
        phase = 0;
    }

    // Reads the oldest unit. `refill` must follow.
    DEVICE void take(Unit& unit) const {
#if WARPGROUPS
        wait_for_phase(barriers + 8 * turn, phase);
#else
        await_copies<LEAST_TURNS - 1>();
#endif
#pragma unroll
        for (u32 i = 0; i < UNIT_FRAGMENTS; ++i)
            unit[i] = *shared_pointer<uint4>(ring + turn * TURN_BYTES + i * FRAGMENT_BYTES + lane() * 16);
    }

    DEVICE void refill() {
        if (unfetched > 0) {
            const u32 to = shared_base() + ring + turn * TURN_BYTES;
#if WARPGROUPS
            __syncwarp();
            copy_once(to, next, UNIT_BYTES, barriers + 8 * turn, lane() == 0);
#else
#pragma unroll
            for (u32 at = 0; at < UNIT_BYTES; at += FRAGMENT_BYTES)
                copy_async(to + at + lane() * 16, next + at + lane() * 16);
#endif
            next += TURN_BYTES, --unfetched;
        }
        if (!WARPGROUPS) commit_copies();
        if (++turn == turns) turn = 0, phase ^= 1;
    }
};
