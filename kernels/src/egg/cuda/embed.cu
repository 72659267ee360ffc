// Writes the residual stream's first value: each byte's row of the perturbed embedding.
#include "perturbation.cuh"

KERNEL(THREADS) embed(Batch batch, Matrix table) {
    NoiseVector<GROUPS> b(batch, table.b);
    for (u32 position = blockIdx.y; position < batch.seq_len; position += gridDim.y) {
        const int row = window_byte(batch, position);
        const u64 bits = noise_bits(batch.seed, batch.first_pair + own_pair(), table.a + row);
        const int scaled_a = signed_byte(noise_values(u32(bits >> 8 * (row % 8))), 0) * int(table.scale);
        const auto offset = [&](int value) { return (scaled_a * value + (1 << 22)) >> 23; };
#pragma unroll UNROLL
        for (int group = 0; group < GROUPS; ++group) {
            Residual(batch, position).store(group, perturbed(batch, table.at + row * HIDDEN, group, b[group], offset));
        }
    }
}
