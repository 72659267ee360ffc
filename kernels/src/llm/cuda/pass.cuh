// All that differs from one pass to the next, as in `llm/pass.rs`. It lies at fixed addresses in device memory.
#pragma once
#include "types.cuh"

struct Row {
    u64 position;
    u32 id, slot;
};

struct Chunk {
    u32 first, len, slot;
};

struct SamplingParams {
    float temperature;
    u32 top_k;
    float top_p;
    u64 random;
};

constexpr u32 SAMPLE = 0xffffffff;

struct LogitsRow {
    SamplingParams sampling;
    u32 row, target;
};

struct Pass {
    const Row* rows;
    const Chunk* chunks;
    const LogitsRow* logits_rows;
    void* const* memories;  // [slots][memories_per_slot]
    u64 memories_per_slot;
};

DEVICE void* memory_of(const Pass& pass, u32 slot, u32 memory) {
    return pass.memories[slot * pass.memories_per_slot + memory];
}

static_assert(sizeof(Row) == 16 && sizeof(Chunk) == 12 && sizeof(LogitsRow) == 32 && sizeof(Pass) == 40);
