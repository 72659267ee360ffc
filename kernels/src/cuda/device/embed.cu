// Writes the residual stream's first value: each byte's row of the perturbed embedding.
#include "batch.cuh"

KERNEL(THREADS) embed(Batch batch, Matrix table) {
    Common b[GROUPS];
    make_factor(b, batch, table.b);
    for (u32 time = blockIdx.y; time < batch.seq_len; time += gridDim.y) {
        const int row = window_byte(batch, time);
        const int scaled_a = signed_byte(own_noise(batch, table.a + row / 4 * 4), row % 4) * int(batch.noise_scale);
#pragma unroll UNROLL
        for (int group = 0; group < GROUPS; ++group) {
            const auto offset = [&](int side, int byte) {
                return (scaled_a * signed_byte(b[group].side[side], byte) + (1 << 22)) >> 23;
            };
            Residual(batch, time).store(group, perturbed(batch, table.at + row * HIDDEN, group, offset));
        }
    }
}
