// The operations that carry a state from token to token. blockIdx.y is a run, whose rows are taken in order.
#include "functions.cuh"
#include "pass.cuh"

// A thread has one channel. The state is the last `count - 1` rows, the oldest first.
KERNEL(THREADS) convolve(float* out, u32 width, Pass pass, u32 memory, const float* x, const float* taps, u32 count) {
    const u32 channel = blockIdx.x * THREADS + threadIdx.x, kept = count - 1;
    if (channel >= width) return;
    const Run run = pass.runs[blockIdx.y];
    float* past = static_cast<float*>(memory_of(pass, run.slot, memory));
    // Of the state's rows followed by the run's.
    const auto input = [&](u32 row) {
        return row < kept ? past[row * width + channel] : x[(run.first + row - kept) * width + channel];
    };
    for (u32 row = 0; row < run.len; ++row) {
        float sum = 0;
        for (u32 tap = 0; tap < count; ++tap) sum += taps[channel * count + tap] * input(row + tap);
        out[(run.first + row) * width + channel] = sum;
    }
    // Each row is read before it is overwritten, since a run is never empty.
    for (u32 row = 0; row < kept; ++row) past[row * width + channel] = input(run.len + row);
}

// As `Delta` in `decode/op.rs`.
struct Delta {
    const float *queries, *keys, *values, *times, *strengths, *rates;
    u32 heads, key_heads, key_dim;
};

// A warp has one number of the output, and keeps its row of the state, [width][key_dim], in registers.
KERNEL(THREADS) delta_rule(float* out, u32 width, Pass pass, u32 memory, Delta delta) {
    constexpr int PARTS = MAX_DELTA_KEY / 32;
    const u32 column = blockIdx.x * (THREADS / 32) + warp(), dim = delta.key_dim;
    if (column >= width) return;
    const Run run = pass.runs[blockIdx.y];
    const u32 head = column / (width / delta.heads), key_head = head / (delta.heads / delta.key_heads);
    float* stored = static_cast<float*>(memory_of(pass, run.slot, memory)) + column * dim;
    const auto part_of = [&](const float* all, int part) {
        return part * 32u + lane() < dim ? all[part * 32 + lane()] : 0.0f;
    };
    float state[PARTS], key[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) state[part] = part_of(stored, part);
    for (u32 row = run.first; row < run.first + run.len; ++row) {
        const u32 at = row * delta.heads + head, key_at = (row * delta.key_heads + key_head) * dim;
        const float decay = expf(-delta.rates[head] * softplus(delta.times[at]));
        float recalled = 0, answer = 0;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            key[part] = part_of(delta.keys + key_at, part);
            state[part] *= decay;
            recalled += state[part] * key[part];
        }
        const float correction =
            sigmoid(delta.strengths[at]) * (delta.values[row * width + column] - warp_sum(recalled));
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            state[part] += correction * key[part];
            answer += state[part] * part_of(delta.queries + key_at, part);
        }
        answer = warp_sum(answer);
        if (lane() == 0) out[row * width + column] = answer;
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        if (part * 32u + lane() < dim) stored[part * 32 + lane()] = state[part];
    }
}
