// A warp's share of some neighbouring tiles, on its way through a ring in shared memory.
//
// The block's warps take the bytes in turn, a *unit* at a time. Each warp fetches just what it will multiply, so none
// waits for another. On Hopper the copy engine does it.
#pragma once
#include "packs.cuh"

constexpr u32 WARPS = THREADS / 32;
constexpr u32 UNIT_BYTES = UNIT_FRAGMENTS * FRAGMENT_BYTES, TURN_BYTES = WARPS * UNIT_BYTES;

// A lane's part of a unit.
using Unit = uint4[UNIT_FRAGMENTS];

class Stream {
    // A place in the ring, and the phase in which its barrier tells of that unit.
    struct Cursor {
        u32 turn = 0, phase = 0;

        DEVICE void advance(u32 turns) {
            if (++turn == turns) turn = 0, phase ^= 1;
        }
    };

    const u8* next;
    u32 barriers, ring, turns, unfetched;
    Cursor oldest, newest;

    DEVICE void await(Cursor cursor) const {
#if WARPGROUPS
        wait_for_phase(barriers + 8 * cursor.turn, cursor.phase);
#else
        await_copies<OPEN_TURNS - 1>();
#endif
    }

    DEVICE void fetch() {
        if (unfetched > 0) {
            const u32 to = shared_base() + ring + newest.turn * TURN_BYTES;
#if WARPGROUPS
            __syncwarp();
            copy_once(to, next, UNIT_BYTES, barriers + 8 * newest.turn, lane() == 0);
#else
#pragma unroll
            for (u32 at = 0; at < UNIT_BYTES; at += FRAGMENT_BYTES)
                copy_async(to + at + lane() * 16, next + at + lane() * 16);
#endif
            next += TURN_BYTES, --unfetched, newest.advance(turns);
        }
        if (!WARPGROUPS) commit_copies();
    }

public:
    const u32 units;

    // From byte `at`, shared memory has BARRIER_BYTES and then the ring. Turns that no unit needs are not touched.
    // It asks for OPEN_TURNS units, which is all of the ring where there is no copy engine.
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
        for (u32 i = 0; i < OPEN_TURNS; ++i) fetch();
    }

    // Fills the rest of the ring, a unit for each that lands. Asking for all at once would be no faster, and the
    // loads of the kernel that is running would queue behind it for microseconds.
    DEVICE void fill() {
        Cursor cursor = oldest;
#pragma unroll 1
        for (u32 i = OPEN_TURNS; i < turns && unfetched > 0; ++i) await(cursor), cursor.advance(turns), fetch();
    }

    // Reads the oldest unit, and asks for another.
    DEVICE void take(Unit& unit) {
        await(oldest);
#pragma unroll
        for (u32 i = 0; i < UNIT_FRAGMENTS; ++i)
            unit[i] = *shared_pointer<uint4>(ring + oldest.turn * TURN_BYTES + i * FRAGMENT_BYTES + lane() * 16);
        oldest.advance(turns), fetch();
    }
};
