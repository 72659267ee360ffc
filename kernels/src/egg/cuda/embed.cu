// Writes the residual stream's first value: each byte's row of the perturbed embedding.
#include "perturbation.cuh"

KERNEL(THREADS) embed(Batch batch, Matrix table) {
    Stash unused = {};
    NoiseVector<GROUPS> b(unused, batch, table.b);
    for (u32 position = blockIdx.y; position < batch.seq_len; position += gridDim.y) {
        PerMember row_at, scaled_a;
#pragma unroll
        for (int member = 0; member < 2; ++member) {
            const int row = window_byte(batch, member, position);
            const u64 bits = noise_bits(batch.seed, batch.first_pair + own_pair(), table.a + row);
            row_at.member[member] = table.at + row * HIDDEN;
            scaled_a.member[member] = signed_byte(noise_values(u32(bits >> 8 * (row % 8))), 0) * int(table.scale);
        }
        const auto offset = [&](int member, int value) { return (scaled_a.member[member] * value + (1 << 22)) >> 23; };
#pragma unroll UNROLL
        for (int group = 0; group < GROUPS; ++group) {
            Residual(batch, position).store(group, perturbed(batch, row_at, group, b[group], offset));
        }
    }
}
