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
    Stash stash = {2 * MATRIX_BYTES};
    NoiseVector<INTERMEDIATE_GROUPS> up_a(stash, batch, up.a), down_b(stash, batch, down.b);
    NoiseVector<GROUPS> up_b(stash, batch, up.b), down_a(stash, batch, down.a);
    const PerturbedVector gains(stash, batch, norm_gains);

    Fragment u[GROUPS], intermediate[INTERMEDIATE_GROUPS];
    for_each_position(batch, [&](u32, Residual& residual) {
        residual.load(u);
        l1_norm(u, gains);

        // The up projection's epilogue also sums x·b for the down projection's noise.
        const PerMember up_gain = linear_gain(up.scale, up_b.dot(u));
        PerMember down_dot = {};
        const auto up_input = [&](int k_step) { return u[k_step]; };
        gemm<INTERMEDIATE_GROUPS, GROUPS>(weights, 0, up_input, [&](int group, const GroupSums& products) {
            const PairFragment a = up_a[group];
            intermediate[group] =
                requantize_group<UP_SHIFT>([&](int word) { return plus_noise(products, word, up_gain, a); });
            add_dot(down_dot, intermediate[group], down_b[group]);
        });

        const PerMember down_gain = linear_gain(down.scale, down_dot);
        const auto down_input = [&](int k_step) { return intermediate[k_step]; };
        gemm<GROUPS, INTERMEDIATE_GROUPS>(weights, MATRIX_BYTES, down_input, [&](int group, const GroupSums& products) {
            residual.store(group,
                           requantize_plus<DOWN_SHIFT>(products, down_gain, down_a[group], residual.reload(group)));
        });
    });
}
