// What precedes a pass: its tables come from the pinned staging buffer, and its new blocks of the KV pool are filled.
#include "pass.cuh"

template <class Value>
DEVICE Value read(const Value* staged, u32 index, u32 count) {
    return index < count ? staged[index] : Value{};
}

template <class Value>
DEVICE void write(const Value* table, u32 index, u32 count, Value value) {
    if (index < count) const_cast<Value*>(table)[index] = value;
}

// A thread has one entry of each table. It reads them all before it writes any, so that they cross the bus together.
KERNEL(THREADS) receive_pass(Pass pass, Pass staged, u32 rows, u32 chunks, u32 logits_rows, u32 blocks) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x, noisy_rows = pass.noise ? rows : 0;
    const Row row = read(staged.rows, index, rows);
    const Chunk chunk = read(staged.chunks, index, chunks);
    const LogitsRow logits_row = read(staged.logits_rows, index, logits_rows);
    const u64 block = read(staged.block_tables, index, blocks);
    const RowNoise noise = read(staged.noise, index, noisy_rows);
    write(pass.rows, index, rows, row);
    write(pass.chunks, index, chunks, chunk);
    write(pass.logits_rows, index, logits_rows, logits_row);
    write(pass.block_tables, index, blocks, block);
    write(pass.noise, index, noisy_rows, noise);
}

struct BlockInit {
    uint4* to;
    const uint4* from;  // null for zeros
    u64 bytes;
};

// blockIdx.x is the block of the pool, which the thread blocks along y share out.
KERNEL(THREADS) init_blocks(const BlockInit* inits) {
    const BlockInit init = inits[blockIdx.x];
#pragma unroll 4
    for (u64 at = blockIdx.y * THREADS + threadIdx.x; at < init.bytes / 16; at += gridDim.y * THREADS)
        init.to[at] = init.from ? __ldcg(init.from + at) : uint4{};
}
