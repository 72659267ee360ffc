// Turns the residual stream into logits, and sums each member's loss as `brood_egg::loss` defines it.
#include "perturbation.cuh"
#include "product.cuh"

constexpr int LOGIT_GROUPS = 256 / 32;
constexpr int SHIFT = product_shift(HIDDEN);

struct Tables {
    u32 exp2[256];
    u32 log2[257];
};

// log2 of a Q16 sum from 1 to 256, in 1/4096 bit.
DEVICE u32 log_sum(u32 sum, const Tables* tables) {
    const u32 whole = 15 - __clz(sum), fraction = (sum >> whole) & 0xffff;
    const u32 index = fraction >> 8, between = fraction & 0xff;
    return 4096 * whole + ((tables->log2[index] * (256 - between) + tables->log2[index + 1] * between + 2048) >> 12);
}

// One member's logit for `byte` if this thread owns it, and 0 otherwise.
DEVICE int own_logit(const Fragment (&logits)[LOGIT_GROUPS], int member, int byte) {
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 2 * LOGIT_GROUPS; ++i) {
        const u32 candidate = logits[i / 2].word[2 * (i % 2) + member];
        word = byte / 4 * 4 == channel(i / 2) + 4 * (i % 2) ? candidate : word;
    }
    return signed_byte(word, byte % 4);
}

// Adds to `losses`, [pairs][2 members].
KERNEL(THREADS) head(Batch batch, Vector norm_gains, Matrix matrix, const Tables* tables, u32* losses) {
    __shared__ u32 exp2[256 * 32];  // a copy for each lane, so that no lookup meets a bank conflict
    for (int i = threadIdx.x; i < 256 * 32; i += THREADS) exp2[i] = tables->exp2[i / 32];
    __syncthreads();

    Tape<256 * HIDDEN, RESIDENT> tape(batch.weights + matrix.at);
    Factor<LOGIT_GROUPS> a(batch, matrix.a);
    Factor<GROUPS> b(batch, matrix.b);
    Fragment gains[GROUPS], u[GROUPS], logits[LOGIT_GROUPS];
    make_vector(gains, batch, norm_gains);

    u32 loss[2] = {};
    for_each_time(batch, [&](u32 time, Residual residual) {
        const int next_byte = window_byte(batch, time + 1);
        residual.load(u);
        norm(u, gains);
        const Both gain = linear_gain(matrix.scale, b.dot(u));
        Both highest = {{-(128 << SHIFT), -(128 << SHIFT)}};
        product<LOGIT_GROUPS, GROUPS>(
            tape, 0, [&](int group) { return u[group]; }, [&](int group) { return perturbation(gain, a[group]); },
            [&](int group, auto sums) {
                logits[group] = each_word([&](int word) {
                    const Four four = sums(word);
                    int& most = highest.member[member_of(word)];
                    most = max(max(max(max(most, four.value[0]), four.value[1]), four.value[2]), four.value[3]);
                    return narrow<SHIFT>(four);
                });
            });

#pragma unroll
        for (int member = 0; member < 2; ++member) {
            const int top =
                min(across_quad(highest.member[member], [](int a, int b) { return max(a, b); }) >> SHIFT, 127);
            u32 sum = 0;
#pragma unroll
            for (int i = 0; i < 8 * LOGIT_GROUPS; ++i) {
                // The byte offset of entry top − logit, 128 bytes to an entry. 0x80 is −128.
                const u32 word = logits[i / 8].word[2 * (i / 4 % 2) + member];
                const int offset = dp4a(word, 0x80u << 8 * (i % 4), 128 * top + 4 * lane());
                sum += *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(exp2) + offset);
            }
            const u32 cost =
                log_sum(quad_sum(sum), tables) + 256 * (top - quad_sum(own_logit(logits, member, next_byte)));
            loss[member] += in_text(batch, time + 1) ? cost : 0;
        }
    });
    if (lane() % 4 < 2) atomicAdd(&losses[2 * own_pair() + lane() % 4], lane() % 4 ? loss[1] : loss[0]);
}
