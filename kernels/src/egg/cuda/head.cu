// Turns the residual stream into logits, and sums each member's cross-entropy as `brood_egg::loss` defines it.
#include "gemm.cuh"
#include "perturbation.cuh"

constexpr int LOGIT_GROUPS = 256 / 32;
constexpr int SHIFT = linear_shift(HIDDEN);

struct Tables {
    u32 exp2[256];
    u32 log2[257];
};

// log2 of a Q16 sum from 1 to 256, in 1/4096 bit.
DEVICE u32 log_sum(u32 sum, const Tables* tables) {
    const u32 whole = 15 - __clz(sum);
    const u32 fraction = (sum >> whole) & 0xffff;
    const u32 index = fraction >> 8;
    const u32 between = fraction & 0xff;
    return 4096 * whole + ((tables->log2[index] * (256 - between) + tables->log2[index + 1] * between + 2048) >> 12);
}

// One member's logit for `byte`. Every lane picks the word in the same place, by halving the candidates, since an index
// that is known only at run time would move the logits to local memory. The quad then takes the owner's.
DEVICE int logit_of(const Fragment (&logits)[LOGIT_GROUPS], int member, int byte) {
    u32 words[LOGIT_GROUPS];
#pragma unroll
    for (int group = 0; group < LOGIT_GROUPS; ++group)
        words[group] = byte & 4 ? logits[group].word[2 + member] : logits[group].word[member];
#pragma unroll
    for (int half = LOGIT_GROUPS / 2; half > 0; half /= 2) {
#pragma unroll
        for (int group = 0; group < half; ++group) words[group] = byte & 32 * half ? words[group + half] : words[group];
    }
    return signed_byte(__shfl_sync(ALL_LANES, words[0], lane() / 4 * 4 + byte / 8 % 4), byte % 4);
}

// Adds to `losses`, [pairs][2 members].
KERNEL(THREADS) head(Batch batch, Vector norm_gains, Matrix matrix, const Tables* tables, u32* losses) {
    // Each lane has its own copy of the table, so that no lookup meets a bank conflict.
    __shared__ u32 exp2[256 * 32];
    for (int i = threadIdx.x; i < 256 * 32; i += THREADS) exp2[i] = tables->exp2[i / 32];

    WeightStream<256 * HIDDEN, IS_RESIDENT> weights(batch.weights + matrix.at);
    Stash stash = {256 * HIDDEN};
    NoiseVector<LOGIT_GROUPS> a(stash, batch, matrix.a);
    NoiseVector<GROUPS> b(stash, batch, matrix.b);
    const PerturbedVector gains(stash, batch, norm_gains);

    Fragment u[GROUPS], logits[LOGIT_GROUPS];
    u32 loss[2] = {};
    for_each_position(batch, [&](u32 position, Residual& residual) {
        const int next_bytes[2] = {window_byte(batch, 0, position + 1), window_byte(batch, 1, position + 1)};
        residual.load(u);
        l1_norm(u, gains);

        // The epilogue also finds the thread's highest accumulator, for the softmax.
        const PerMember gain = linear_gain(matrix.scale, b.dot(u));
        PerMember highest = {{-(128 << SHIFT), -(128 << SHIFT)}};
        const auto input = [&](int k_step) { return u[k_step]; };
        const auto epilogue = [&](int group, const GroupSums& products) {
            const PairFragment own_a = a[group];
            logits[group] = each_word([&](int word) {
                const Int32x4 values = plus_noise(products, word, gain, own_a);
                int& top = highest.member[member_of(word)];
                top = max(max(max(max(top, values.value[0]), values.value[1]), values.value[2]), values.value[3]);
                return requantize<SHIFT>(values);
            });
        };
        gemm<LOGIT_GROUPS, GROUPS>(weights, 0, input, epilogue);

#pragma unroll
        for (int member = 0; member < 2; ++member) {
            const int top = min(quad_max(highest.member[member]) >> SHIFT, 127);
            u32 sum = 0;
#pragma unroll
            for (int i = 0; i < 8 * LOGIT_GROUPS; ++i) {
                // One `dp4a` picks a logit out of its word and finds entry top − logit of this lane's table: an entry
                // takes 128 bytes, and the factor 0x80 is −128.
                const u32 word = logits[i / 8].word[2 * (i / 4 % 2) + member];
                const int offset = dp4a(word, 0x80u << 8 * (i % 4), 128 * top + 4 * lane());
                sum += *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(exp2) + offset);
            }
            const u32 cost =
                log_sum(quad_sum(sum), tables) + 256 * (top - logit_of(logits, member, next_bytes[member]));
            loss[member] += is_in_text(batch, member, position + 1) ? cost : 0;
        }
    });
    if (lane() % 4 < 2 && own_pair() < batch.pairs)
        atomicAdd(&losses[2 * own_pair() + lane() % 4], lane() % 4 ? loss[1] : loss[0]);
}
