// All that differs from one pass to the next, as in `llm/pass.rs`. It lies at fixed addresses in device memory.
#pragma once
#include "types.cuh"

struct Row {
    u64 position;
    u32 id;
    u32 table;  // where its sequence's block table starts in `Pass::block_tables`
};

struct Chunk {
    u32 first, len, table;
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

struct RowNoise {
    u64 stream;
    float amplitude;  // 0 for a row without noise
};

struct Pass {
    const Row* rows;
    const Chunk* chunks;
    const LogitsRow* logits_rows;
    const u64* block_tables;
    const RowNoise* noise;  // [rows], or null if no row has any
};

// Where one layer's KV cache or state lies in the pool's blocks. `llm/kv/layout.rs` explains it.
struct Placement {
    u32 group, groups;
    u64 offset;
};

// The layer's part of one of the blocks of the sequence whose table starts at `table`.
DEVICE u8* layer_in_block(const Pass& pass, u32 table, const Placement& placement, u32 block) {
    return reinterpret_cast<u8*>(pass.block_tables[table + block * placement.groups + placement.group] +
                                 placement.offset);
}

DEVICE float* recurrent_state(const Pass& pass, u32 table, const Placement& placement) {
    return reinterpret_cast<float*>(layer_in_block(pass, table, placement, 0));
}

static_assert(sizeof(Row) == 16 && sizeof(Chunk) == 12 && sizeof(LogitsRow) == 32 && sizeof(RowNoise) == 16);
