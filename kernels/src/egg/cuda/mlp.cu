// Adds one layer's MLP to the residual stream. Its up and down projections are fused, and saturation is its only
// non-linearity.
#include "gemm.cuh"
#include "perturbation.cuh"

constexpr int INTERMEDIATE_GROUPS = 4 * GROUPS;
constexpr int UP_SHIFT = linear_shift(HIDDEN);
constexpr int DOWN_SHIFT = linear_shift(4 * HIDDEN);
constexpr int MATRIX_BYTES = 4 * HIDDEN * HIDDEN;

KERNEL(THREADS) mlp(Batch batch, Vector norm_gains, Matrix up, Matrix down) {
    WeightStream<2 * MATRIX_BYTES, IS_RESIDENT> weights(batch.weights + up.at);
    NoiseVector<INTERMEDIATE_GROUPS> up_a(batch, up.a), down_b(batch, down.b);
    NoiseVector<GROUPS> up_b(batch, up.b), down_a(batch, down.a);
    Fragment gains[GROUPS], u[GROUPS], intermediate[INTERMEDIATE_GROUPS];
    load_perturbed(gains, batch, norm_gains);

    for_each_position(batch, [&](u32, Residual residual) {
        residual.load(u);
        l1_norm(u, gains);

        // The up projection's epilogue also sums x·b for the down projection's noise.
        const PerMember up_gain = linear_gain(up.scale, up_b.dot(u));
        PerMember down_dot = {};
        const auto up_input = [&](int k_step) { return u[k_step]; };
        const auto up_noise = [&](int group) { return rank1_term(up_gain, up_a[group]); };
        const auto up_epilogue = [&](int group, auto sums) {
            intermediate[group] = requantize_group<UP_SHIFT>(sums);
            add_dot(down_dot, intermediate[group], down_b[group]);
        };
        gemm<INTERMEDIATE_GROUPS, GROUPS>(weights, 0, up_input, up_noise, up_epilogue);

        const PerMember down_gain = linear_gain(down.scale, down_dot);
        const auto down_input = [&](int k_step) { return intermediate[k_step]; };
        const auto down_noise = [&](int group) { return rank1_term(down_gain, down_a[group]); };
        const auto add_to_residual = [&](int group, auto sums) {
            const Fragment x = residual.reload(group);
            const auto added = [&](int word) { return add_shifted<DOWN_SHIFT>(sums(word), x.word[word]); };
            residual.store(group, requantize_group<DOWN_SHIFT>(added));
        };
        gemm<GROUPS, INTERMEDIATE_GROUPS>(weights, MATRIX_BYTES, down_input, down_noise, add_to_residual);
    });
}
