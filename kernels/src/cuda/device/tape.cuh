// Feeds a kernel's weights to the tensor cores.
//
// A kernel uses its matrices in the same order for every token, and the host stores their slabs in that order: a tape.
// A tape that fits stays in shared memory. A longer one loops through a ring of tiles, fetched ahead from L2.
#pragma once
#include "batch.cuh"
#include "tensor_core.cuh"

DEVICE void copy_to_shared(u32 shared, const i8* global, int bytes) {
#pragma unroll 8
    for (int first = 0; first < bytes; first += 16 * THREADS) {
        const int at = first + 16 * threadIdx.x;
        if (first + 16 * THREADS <= bytes || at < bytes) copy_async(shared + at, global + at);
    }
    commit_copies();
}

template <int BYTES, bool FITS>
class Tape;

template <int BYTES>
class Tape<BYTES, true> {
public:
    // Slabs to multiply at once, of a product over `inputs` groups.
    static DEVICE constexpr int depth(int inputs) { return IN_REGISTERS ? inputs : TILE_SLABS; }

    // Whether one multiply may still run when the next slabs are asked for.
    static constexpr bool OVERLAPS = IN_REGISTERS && OVERLAP;

    DEVICE explicit Tape(const i8* global) {
        copy_to_shared(shared_base(), global, BYTES);
        wait_for_copies<0>();
        __syncthreads();
    }

    // The shared address of the slabs at `offset` in the tape.
    DEVICE u32 slabs(int offset) { return shared_base() + offset; }
};

template <int BYTES>
class Tape<BYTES, false> {
    static constexpr int TILE_BYTES = TILE_SLABS * SLAB_BYTES;

    const i8* global;
    u32 fetched = 0;  // the offset in the tape of the next tile to fetch
    u32 slot = 0;     // the ring's slot that is used next

    DEVICE void fetch(u32 into) {
        copy_to_shared(shared_base() + into % RING_TILES * TILE_BYTES, global + fetched, TILE_BYTES);
        fetched = fetched + TILE_BYTES == BYTES ? 0 : fetched + TILE_BYTES;
    }

public:
    static DEVICE constexpr int depth(int) { return TILE_SLABS; }

    static constexpr bool OVERLAPS = false;

    DEVICE explicit Tape(const i8* global) : global(global) {
        for (int ahead = 0; ahead < RING_TILES - 1; ++ahead) fetch(ahead);
    }

    DEVICE ~Tape() { wait_for_copies<0>(); }

    // Tiles are asked for in order, by the whole block.
    DEVICE u32 slabs(int) {
        wait_for_copies<RING_TILES - 2>();
        __syncthreads();  // every thread's part of this tile has landed, and every warp is done with the last one
        fetch(slot + RING_TILES - 1);
        return shared_base() + slot++ % RING_TILES * TILE_BYTES;
    }
};

// Multiplies IN groups of inputs by the matrix at `offset` in the tape, for OUT groups of outputs.
//   input(group) gives a Fragment.
//   start(group, word, byte) gives what an output's sum starts from.
//   finish(group, sums) takes a group's outputs, where sums(word) gives a Four.
template <int OUT, int IN, class Weights, class Input, class Start, class Finish>
DEVICE void product(Weights& tape, int offset, Input input, Start start, Finish finish) {
    constexpr int DEPTH = Weights::depth(IN), CHUNKS = OUT / CHUNK;
    const auto start_chunk = [&](Sums& sums, int chunk) {
#pragma unroll
        for (int i = 0; i < 16 * CHUNK; ++i) {
            sums.at(i / 16, i / 4 % 4, i % 4) = start(CHUNK * chunk + i / 16, i / 4 % 4, i % 4);
        }
#pragma unroll UNROLL
        for (int first = 0; first < IN; first += DEPTH) {
            Fragment x[DEPTH];
#pragma unroll
            for (int slab = 0; slab < DEPTH; ++slab) x[slab] = input(first + slab);
            start_multiply(sums, x, tape.slabs(offset + (chunk * IN + first) * SLAB_BYTES));
            if constexpr (!Weights::OVERLAPS) finish_multiply<0>(sums);
        }
    };
    const auto finish_chunk = [&](Sums& sums, int chunk) {
#pragma unroll
        for (int group = 0; group < CHUNK; ++group) {
            finish(CHUNK * chunk + group, [&](int word) {
                return each_byte([&](int byte) { return sums.at(group, word, byte); });
            });
        }
    };
    if constexpr (Weights::OVERLAPS) {
        Sums sums[2];
        start_chunk(sums[0], 0);
#pragma unroll
        for (int chunk = 1; chunk < CHUNKS; ++chunk) {
            start_chunk(sums[chunk % 2], chunk);
            finish_multiply<1>(sums[1 - chunk % 2]);
            finish_chunk(sums[1 - chunk % 2], chunk - 1);
        }
        finish_multiply<0>(sums[1 - CHUNKS % 2]);
        finish_chunk(sums[1 - CHUNKS % 2], CHUNKS - 1);
    } else {
#pragma unroll UNROLL
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            Sums sums;
            start_chunk(sums, chunk);
            finish_chunk(sums, chunk);
        }
    }
}
