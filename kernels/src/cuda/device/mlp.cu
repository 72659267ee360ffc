// Adds one layer's MLP to the residual stream.
#include "tape.cuh"

constexpr int WIDE_GROUPS = 4 * GROUPS;
constexpr int UP_SHIFT = product_shift(HIDDEN), DOWN_SHIFT = product_shift(4 * HIDDEN);
constexpr int MATRIX_BYTES = 4 * HIDDEN * HIDDEN;

KERNEL(THREADS) mlp(Batch batch, Vector norm_gains, Matrix up, Matrix down) {
    Tape<2 * MATRIX_BYTES, RESIDENT> tape(batch.weights + up.at);
    Fragment gains[GROUPS];
    Common up_a[WIDE_GROUPS], up_b[GROUPS], down_a[GROUPS], down_b[WIDE_GROUPS];
    make_vector(gains, batch, norm_gains);
    make_factor(up_a, batch, up.a);
    make_factor(up_b, batch, up.b);
    make_factor(down_a, batch, down.a);
    make_factor(down_b, batch, down.b);

    for_each_time(batch, [&](u32, Residual residual) {
        Fragment x[GROUPS], u[GROUPS], wide[WIDE_GROUPS];
        residual.load(x);
        norm(u, x, gains);
        const Both up_gain = product_gain(batch, dot(u, up_b));
        product<WIDE_GROUPS, GROUPS>(
            tape, 0, [&](int group) { return u[group]; },
            [&](int group, int word, int byte) { return perturbation(up_gain, up_a[group], word, byte); },
            [&](int group, auto sums) { wide[group] = each_word([&](int word) { return narrow<UP_SHIFT>(sums(word)); }); });

        // x + (y >> s) is ((x << s) + y) >> s, so the residual joins the sum.
        const Both down_gain = product_gain(batch, dot(wide, down_b));
        product<GROUPS, WIDE_GROUPS>(
            tape, MATRIX_BYTES, [&](int group) { return wide[group]; },
            [&](int group, int word, int byte) {
                const int perturbed = perturbation(down_gain, down_a[group], word, byte);
                return add_scaled_byte(perturbed, 1 << DOWN_SHIFT, x[group].word[word], byte);
            },
            [&](int group, auto sums) {
                residual.store(group, each_word([&](int word) { return narrow<DOWN_SHIFT>(sums(word)); }));
            });
    });
}
