// The operations that treat each row alone. But for the norm, a thread has one number, and blockIdx.y is its row.
#include "functions.cuh"
#include "pass.cuh"

DEVICE u32 column() { return blockIdx.x * THREADS + threadIdx.x; }

// A warp has one group of `len` numbers.
KERNEL(THREADS) rms_norm(float* out, u32 width, const float* x, const float* gain, u32 len, float epsilon) {
    const u32 group = column() / 32;
    if (group >= width / len) return;
    const u32 first = blockIdx.y * width + group * len;
    float squares = 0;
    for (u32 i = lane(); i < len; i += 32) squares += x[first + i] * x[first + i];
    const float scale = 1.0f / sqrtf(warp_sum(squares) / len + epsilon);
    for (u32 i = lane(); i < len; i += 32) out[first + i] = x[first + i] * scale * gain[i];
}

// `factors` may be null.
KERNEL(THREADS)
activate(float* out, u32 width, const float* x, Function function, float parameter, const float* factors) {
    const u32 at = blockIdx.y * width + column();
    if (column() < width) out[at] = apply(function, parameter, x[at]) * (factors ? factors[at] : 1.0f);
}

KERNEL(THREADS) add_scaled(float* out, u32 width, const float* x, const float* y, float scale) {
    const u32 at = blockIdx.y * width + column();
    if (column() < width) out[at] = (x[at] + y[at]) * scale;
}

KERNEL(THREADS) select_columns(float* out, u32 width, const float* x, u32 start, u32 len, u32 stride) {
    const u32 at = blockIdx.y * width + column();
    if (column() < width) out[at] = x[at / len * stride + start + at % len];
}

KERNEL(THREADS) gather_logits_rows(float* out, u32 width, Pass pass, const float* x) {
    if (column() < width) out[blockIdx.y * width + column()] = x[pass.logits_rows[blockIdx.y].row * width + column()];
}
