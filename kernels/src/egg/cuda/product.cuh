// A matrix product of a warp's rows, a chunk of outputs at a time.
#pragma once
#include "tape.cuh"

// Whether the tensor cores start on the next chunk while the last is finished, which takes a second set of sums.
constexpr bool OVERLAPS = HAS_WGMMA && RESIDENT && NARROW;

// Multiplies IN groups of inputs by the matrix at `offset` in the tape, for OUT groups of outputs. Sums are passed as
// functions from a word to a Four.
//   input(group) gives a Fragment.
//   start(group) gives the sums that a group of outputs starts from.
//   finish(group, sums) takes them with the product added.
template <int OUT, int IN, class Weights, class Input, class Start, class Finish>
DEVICE void product(Weights& tape, int offset, Input input, Start start, Finish finish) {
    constexpr int CHUNKS = OUT / CHUNK, DEPTH = OVERLAPS ? IN : TILE_SLABS;
    constexpr int UNROLL_INPUTS = UNROLL == GROUPS && IN <= 32 ? IN : 1;  // 32 groups are half of the registers
    constexpr int UNROLL_CHUNKS = NARROW ? CHUNKS : 1;

    const auto start_chunk = [&](Sums& sums, int chunk) {
#pragma unroll
        for (int group = 0; group < CHUNK; ++group) sums.set(group, start(CHUNK * chunk + group));
#pragma unroll UNROLL_INPUTS
        for (int first = 0; first < IN; first += DEPTH) {
            Fragment x[DEPTH];
#pragma unroll
            for (int slab = 0; slab < DEPTH; ++slab) x[slab] = input(first + slab);
            start_multiply(sums, x, tape.slabs(offset + (chunk * IN + first) * SLAB_BYTES));
            if constexpr (!OVERLAPS) finish_multiply<0>(sums);
        }
    };
    const auto finish_chunk = [&](Sums& sums, int chunk) {
#pragma unroll
        for (int group = 0; group < CHUNK; ++group) {
            finish(CHUNK * chunk + group, [&](int word) { return sums.get(group, word); });
        }
    };

    if constexpr (OVERLAPS) {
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
#pragma unroll UNROLL_CHUNKS
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            Sums sums;
            start_chunk(sums, chunk);
            finish_chunk(sums, chunk);
        }
    }
}
