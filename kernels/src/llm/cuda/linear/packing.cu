// Writes a matrix into packed weights, and reads embeddings back out of them.
#include "packing.cuh"
#include "pass.cuh"

// Some whole rows of a matrix. Of every `stride` outputs of a pack, 8 are this matrix's, from `offset` on.
struct PackedRows {
    const u8* start;
    Dtype dtype;
    u32 first, count, inputs, offset, stride;
};

// Puts them in their places, a warp to a row. The pack's format is the matrix's, or F32.
KERNEL(THREADS) pack_rows(PackedWeights packed, Dtype dtype, PackedRows rows) {
    const u32 own = blockIdx.x * (THREADS / 32) + warp(), row = rows.first + own;
    if (own >= rows.count) return;
    for (u32 input = lane(); input < rows.inputs; input += 32) {
        u8* weight = packed.weight(dtype, rows.offset + row / 8 * rows.stride + row % 8, input);
        const u32 index = own * rows.inputs + input;
        if (dtype == INT8) *weight = rows.start[index];
        else if (dtype == F32) *reinterpret_cast<float*>(weight) = widen(rows.dtype, rows.start, index);
        else *reinterpret_cast<u16*>(weight) = reinterpret_cast<const u16*>(rows.start)[index];
    }
}

// A thread has one number, and blockIdx.y is its row.
SHARING_KERNEL(THREADS, 4)
embed_packed(float* out, u32 width, Pass pass, PackedWeights table, Dtype dtype, float scale) {
    pdl_launch_dependents();
    const u32 column = blockIdx.x * THREADS + threadIdx.x, id = pass.rows[blockIdx.y].id;
    const u8* weight = table.weight(dtype, id, min(column, width - 1));
    const float value = dtype == INT8 ? i8(*weight) * table.scales[id] : widen(dtype, weight, 0);
    pdl_wait();
    if (column < width) out[u64(blockIdx.y) * width + column] = value * scale;
}
