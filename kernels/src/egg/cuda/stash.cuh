// What a thread works out once and uses at every position: its noise, and its members' gains and biases.
//
// At a width of 128 that is up to 96 words. In registers it would leave a multiprocessor room for only two warpgroups,
// so where the weights leave enough shared memory it is stashed after them, and three or four run.
#pragma once
#include "batch.cuh"

// The shared memory that is still free. `Tilings::stashed` adds up what each kernel takes.
struct Stash {
    u32 next;
};

// LENGTH values for each thread. A block's warpgroups with the same pairs share one stashed copy, which may be read
// after the barrier in `for_each_position`.
template <class Value, int LENGTH>
class Kept {
    static constexpr int PER_VECTOR = sizeof(uint4) / sizeof(Value), VECTORS = (LENGTH + PER_VECTOR - 1) / PER_VECTOR;

    Value in_registers[IS_STASHED ? 1 : LENGTH];
    const u32 start;

    // The layout is [VECTORS][PAIR_THREADS] of 16 bytes, so that reads are wide and meet no bank conflict.
    DEVICE Value& stashed(int index) const {
        uint4* vector = shared_pointer<uint4>(start) + index / PER_VECTOR * PAIR_THREADS + threadIdx.x % PAIR_THREADS;
        return reinterpret_cast<Value*>(vector)[index % PER_VECTOR];
    }

public:
    // Keeps make(index) for each index.
    template <class Make>
    DEVICE Kept(Stash& stash, Make make) : start(stash.next) {
        stash.next += VECTORS * PAIR_THREADS * sizeof(uint4);
#pragma unroll(UNROLL == GROUPS ? LENGTH : 1)
        for (int index = 0; index < LENGTH; ++index) {
            if constexpr (!IS_STASHED) in_registers[index] = make(index);
            else if (threadIdx.x < PAIR_THREADS) stashed(index) = make(index);
        }
    }

    DEVICE Value operator[](int index) const {
        if constexpr (IS_STASHED) return stashed(index);
        else return in_registers[index];
    }
};
