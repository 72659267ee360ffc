// Feeds a kernel's weights to the tensor cores.
//
// A kernel uses its matrices in the same order for every token, and the host stores their slabs in that order: a tape.
// A tape that fits stays in shared memory. A longer one loops through a ring of tiles, fetched ahead from L2.
#pragma once
#include "batch.cuh"
#include "tensor_core.cuh"

constexpr int TILE_BYTES = TILE_SLABS * SLAB_BYTES;

DEVICE void copy_to_shared(u32 shared, const i8* global, int bytes) {
#pragma unroll 8
    for (int first = 0; first < bytes; first += 16 * THREADS) {
        const int at = first + 16 * threadIdx.x;
        if (first + 16 * THREADS <= bytes || at < bytes) cp_async(shared + at, global + at);
    }
    cp_async_commit();
}

template <int BYTES, bool FITS>
class Tape;

template <int BYTES>
class Tape<BYTES, true> {
public:
    DEVICE explicit Tape(const i8* global) {
        copy_to_shared(shared_base(), global, BYTES);
        cp_async_wait_fenced<0>();
        __syncthreads();
    }

    // The shared address of the slabs at `offset` in the tape.
    DEVICE u32 slabs(int offset) { return shared_base() + offset; }
};

#if HAS_WGMMA

// The copy engine fills the ring. Barriers for each slot let the two warpgroups drift apart, so that one multiplies
// while the other works on its sums.
template <int BYTES>
class Tape<BYTES, false> {
    static constexpr int AHEAD = RING_TILES - 2;  // which leaves a tile for each warpgroup to be on

    const i8* global;
    u32 fetched = 0;  // the offset in the tape of the next tile to fetch
    u32 next = 0;     // counts the tiles used

    // Shuffled, so that the compiler knows that the whole warp agrees.
    const bool fills = __shfl_sync(ALL_LANES, warp(), 0) == 0;

    static DEVICE u32 slot(u32 tile) { return shared_base() + tile % RING_TILES * TILE_BYTES; }

    static DEVICE u32 filled(u32 tile) { return shared_base() + RING_TILES * TILE_BYTES + tile % RING_TILES * 16; }

    static DEVICE u32 freed(u32 tile) { return filled(tile) + 8; }

    static DEVICE u32 parity(u32 tile) { return tile / RING_TILES % 2; }

    // Warp 0 refills a slot once every warp has left it. A new barrier's previous phase counts as ended.
    DEVICE void fetch(u32 tile) {
        if (fills) {
            mbarrier_wait(freed(tile), parity(tile) ^ 1);
            tma_load(slot(tile), global + fetched, TILE_BYTES, filled(tile), lane() == 0);
        }
        fetched = fetched + TILE_BYTES == BYTES ? 0 : fetched + TILE_BYTES;
    }

public:
    DEVICE explicit Tape(const i8* global) : global(global) {
        if (threadIdx.x < RING_TILES) {
            mbarrier_init(filled(threadIdx.x), 1);
            mbarrier_init(freed(threadIdx.x), THREADS / 32);
        }
        __syncthreads();
        for (int tile = 0; tile < AHEAD; ++tile) fetch(tile);
    }

    DEVICE ~Tape() {
        for (int tile = 0; tile < AHEAD; ++tile) mbarrier_wait(filled(next + tile), parity(next + tile));
    }

    // Tiles are asked for in order, each once the multiply by the last has finished.
    DEVICE u32 slabs(int) {
        mbarrier_arrive(freed(next - 1), lane() == 0 && next > 0);
        fetch(next + AHEAD);
        mbarrier_wait(filled(next), parity(next));
        __syncwarp();
        return slot(next++);
    }
};

#else

// All threads fill the ring, and step through it together.
template <int BYTES>
class Tape<BYTES, false> {
    static constexpr int AHEAD = RING_TILES - 1;

    const i8* global;
    u32 fetched = 0;  // the offset in the tape of the next tile to fetch
    u32 slot = 0;     // the ring's slot that is used next

    DEVICE void fetch(u32 into) {
        copy_to_shared(shared_base() + into % RING_TILES * TILE_BYTES, global + fetched, TILE_BYTES);
        fetched = fetched + TILE_BYTES == BYTES ? 0 : fetched + TILE_BYTES;
    }

public:
    DEVICE explicit Tape(const i8* global) : global(global) {
        for (int ahead = 0; ahead < AHEAD; ++ahead) fetch(ahead);
    }

    DEVICE ~Tape() { cp_async_wait_fenced<0>(); }

    // Tiles are asked for in order, by the whole block.
    DEVICE u32 slabs(int) {
        cp_async_wait_fenced<AHEAD - 1>();
        __syncthreads();  // every thread's part of this tile has landed, and every warp is done with the last one
        fetch(slot + AHEAD);
        return shared_base() + slot++ % RING_TILES * TILE_BYTES;
    }
};

#endif
