// What makes the other kernels' inputs: packing a matrix, the embeddings, the rows of a batch, and a pass's tables.
#include "blend.cuh"
#include "packs.cuh"

// Some whole rows of a matrix. Of every `stride` outputs of a pack, 8 are this matrix's, from `offset` on.
struct PackedRows {
    const u8* start;
    Dtype dtype;
    u32 first, count, inputs, offset, stride;
};

// Puts them in their places, a warp to a row. The pack's format is the matrix's, or F32.
KERNEL(THREADS) pack_rows(Pack pack, Dtype dtype, PackedRows rows) {
    const u32 own = blockIdx.x * (THREADS / 32) + warp(), row = rows.first + own;
    if (own >= rows.count) return;
    for (u32 input = lane(); input < rows.inputs; input += 32) {
        u8* weight = pack.weight(dtype, rows.offset + row / 8 * rows.stride + row % 8, input);
        const u32 index = own * rows.inputs + input;
        if (dtype == INT8) *weight = rows.start[index];
        else if (dtype == F32) *reinterpret_cast<float*>(weight) = widen(rows.dtype, rows.start, index);
        else *reinterpret_cast<u16*>(weight) = reinterpret_cast<const u16*>(rows.start)[index];
    }
}

// A thread has one number, and blockIdx.y is its row.
SHARING_KERNEL(THREADS, 4) embed_packed(float* out, u32 width, Pass pass, Pack table, Dtype dtype, float scale) {
    let_next_start();
    const u32 column = blockIdx.x * THREADS + threadIdx.x, id = pass.rows[blockIdx.y].id;
    const u8* weight = table.weight(dtype, id, min(column, width - 1));
    const float value = dtype == INT8 ? i8(*weight) * table.scales[id] : widen(dtype, weight, 0);
    await_earlier();
    if (column < width) out[u64(blockIdx.y) * width + column] = value * scale;
}

// A block has one row.
template <bool HAS_PARTS>
DEVICE void blend_row(const Blend& blend, const Sink& operand) {
    let_next_start();
    const Blender blender(blend);
    await_earlier();
    blender.run<HAS_PARTS>(blockIdx.x, operand, true);
}

SHARING_KERNEL(THREADS, BLOCKS) blend_rows(Blend blend, Sink operand) { blend_row<false>(blend, operand); }

SHARING_KERNEL(THREADS, BLOCKS) blend_parts(Blend blend, Sink operand) { blend_row<true>(blend, operand); }

// A pass in the host's memory.
struct Letters {
    Row rows[MOST_ROWS];
    Run runs[MOST_ROWS];
    Pick picks[MOST_PICKS];
};

// Copies it to the tables that the other kernels read. All three reads cross the bus together.
KERNEL(THREADS) receive_pass(Pass pass, const Letters* letters, u32 rows, u32 runs, u32 picks) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    const Row row = index < rows ? letters->rows[index] : Row{};
    const Run run = index < runs ? letters->runs[index] : Run{};
    const Pick pick = index < picks ? letters->picks[index] : Pick{};
    if (index < rows) const_cast<Row*>(pass.rows)[index] = row;
    if (index < runs) const_cast<Run*>(pass.runs)[index] = run;
    if (index < picks) const_cast<Pick*>(pass.picks)[index] = pick;
}
