// Brings a pass from the pinned staging buffer onto the device.
#include "pass.cuh"

// A pass in the host's memory.
struct Staging {
    Row rows[MAX_ROWS];
    Chunk chunks[MAX_ROWS];
    LogitsRow logits_rows[MAX_LOGITS_ROWS];
};

// Copies it to the tables that the other kernels read. All three reads cross the bus together.
KERNEL(THREADS) receive_pass(Pass pass, const Staging* staging, u32 rows, u32 chunks, u32 logits_rows) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    const Row row = index < rows ? staging->rows[index] : Row{};
    const Chunk chunk = index < chunks ? staging->chunks[index] : Chunk{};
    const LogitsRow logits_row = index < logits_rows ? staging->logits_rows[index] : LogitsRow{};
    if (index < rows) const_cast<Row*>(pass.rows)[index] = row;
    if (index < chunks) const_cast<Chunk*>(pass.chunks)[index] = chunk;
    if (index < logits_rows) const_cast<LogitsRow*>(pass.logits_rows)[index] = logits_row;
}
