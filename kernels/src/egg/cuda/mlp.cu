// Adds one layer's MLP to the residual stream.
#include "perturbation.cuh"
#include "product.cuh"

constexpr int WIDE_GROUPS = 4 * GROUPS;
constexpr int UP_SHIFT = product_shift(HIDDEN), DOWN_SHIFT = product_shift(4 * HIDDEN);
constexpr int MATRIX_BYTES = 4 * HIDDEN * HIDDEN;

KERNEL(THREADS) mlp(Batch batch, Vector norm_gains, Matrix up, Matrix down) {
    Tape<2 * MATRIX_BYTES, RESIDENT> tape(batch.weights + up.at);
    Factor<WIDE_GROUPS> up_a(batch, up.a), down_b(batch, down.b);
    Factor<GROUPS> up_b(batch, up.b), down_a(batch, down.a);
    Fragment gains[GROUPS], u[GROUPS], wide[WIDE_GROUPS];
    make_vector(gains, batch, norm_gains);

    for_each_time(batch, [&](u32, Residual residual) {
        residual.load(u);
        norm(u, gains);
        const Both up_gain = linear_gain(up.scale, up_b.dot(u));
        Both wide_dot = {};
        product<WIDE_GROUPS, GROUPS>(
            tape, 0, [&](int group) { return u[group]; }, [&](int group) { return perturbation(up_gain, up_a[group]); },
            [&](int group, auto sums) {
                add_dot(wide_dot, wide[group] = narrow_group<UP_SHIFT>(sums), down_b[group]);
            });

        const Both down_gain = linear_gain(down.scale, wide_dot);
        product<GROUPS, WIDE_GROUPS>(
            tape, MATRIX_BYTES, [&](int group) { return wide[group]; },
            [&](int group) { return perturbation(down_gain, down_a[group]); },
            [&](int group, auto sums) {
                const Fragment x = residual.again(group);
                const auto added = [&](int word) { return add_shifted<DOWN_SHIFT>(sums(word), x.word[word]); };
                residual.store(group, narrow_group<DOWN_SHIFT>(added));
            });
    });
}
