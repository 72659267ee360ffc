// The operations that carry a state from token to token. blockIdx.y is a chunk, whose rows are taken in order.
#include "functions.cuh"
#include "pass.cuh"

// A thread has one channel. The state is the last `count - 1` rows, the oldest first.
KERNEL(THREADS)
convolve(float* out, u32 width, Pass pass, Placement placement, const float* x, const float* taps, u32 count) {
    const u32 channel = blockIdx.x * THREADS + threadIdx.x, kept = count - 1;
    if (channel >= width) return;
    const Chunk chunk = pass.chunks[blockIdx.y];
    float* past = recurrent_state(pass, chunk.table, placement);
    // Of the state's rows followed by the chunk's.
    const auto input = [&](u32 row) {
        return row < kept ? past[row * width + channel] : x[(chunk.first + row - kept) * width + channel];
    };
    for (u32 row = 0; row < chunk.len; ++row) {
        float sum = 0;
        for (u32 tap = 0; tap < count; ++tap) sum += taps[channel * count + tap] * input(row + tap);
        out[(chunk.first + row) * width + channel] = sum;
    }
    // Each row is read before it is overwritten, since a chunk is never empty.
    for (u32 row = 0; row < kept; ++row) past[row * width + channel] = input(chunk.len + row);
}

// As `DeltaRule` in `llm/op.rs`.
struct DeltaRule {
    const float *queries, *keys, *values, *dt, *beta, *A;
    u32 heads, key_heads, key_dim;
};

// A warp has one number of the output, and keeps its row of the state, [width][key_dim], in registers.
KERNEL(THREADS) delta_rule(float* out, u32 width, Pass pass, Placement placement, DeltaRule delta) {
    constexpr int PARTS = MAX_DELTA_KEY / 32;
    const u32 column = blockIdx.x * (THREADS / 32) + warp(), dim = delta.key_dim;
    if (column >= width) return;
    const Chunk chunk = pass.chunks[blockIdx.y];
    const u32 head = column / (width / delta.heads), key_head = head / (delta.heads / delta.key_heads);
    float* stored = recurrent_state(pass, chunk.table, placement) + column * dim;
    const auto part_of = [&](const float* all, int part) {
        return part * 32u + lane() < dim ? all[part * 32 + lane()] : 0.0f;
    };
    float state[PARTS], key[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) state[part] = part_of(stored, part);
    for (u32 row = chunk.first; row < chunk.first + chunk.len; ++row) {
        const u32 at = row * delta.heads + head, key_at = (row * delta.key_heads + key_head) * dim;
        const float decay = expf(-delta.A[head] * softplus(delta.dt[at]));
        float recalled = 0, output = 0;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            key[part] = part_of(delta.keys + key_at, part);
            state[part] *= decay;
            recalled += state[part] * key[part];
        }
        const float correction = sigmoid(delta.beta[at]) * (delta.values[row * width + column] - warp_sum(recalled));
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            state[part] += correction * key[part];
            output += state[part] * part_of(delta.queries + key_at, part);
        }
        output = warp_sum(output);
        if (lane() == 0) out[row * width + column] = output;
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        if (part * 32u + lane() < dim) stored[part * 32 + lane()] = state[part];
    }
}
