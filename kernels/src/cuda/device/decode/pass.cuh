// All that differs from one pass to the next, as in `decode/pass.rs`. It lies at fixed addresses in device memory.
#pragma once
#include "types.cuh"

struct Row {
    u64 position;
    u32 id, slot;
};

struct Run {
    u32 first, len, slot;
};

struct Draw {
    float temperature;
    u32 top_k;
    float top_p;
    u64 random;
};

constexpr u32 DRAWN = 0xffffffff;

struct Pick {
    Draw draw;
    u32 row, target;
};

struct Pass {
    const Row* rows;
    const Run* runs;
    const Pick* picks;
    void* const* memories;  // [slots][memories_per_slot]
    u64 memories_per_slot;
};

DEVICE void* memory_of(const Pass& pass, u32 slot, u32 memory) {
    return pass.memories[slot * pass.memories_per_slot + memory];
}

static_assert(sizeof(Row) == 16 && sizeof(Run) == 12 && sizeof(Pick) == 32 && sizeof(Pass) == 40);
