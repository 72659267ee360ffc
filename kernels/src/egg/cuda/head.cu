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

// One member's logit for `byte` if this thread owns it, and 0 otherwise. It selects among all the words, since an index
// that is known only at run time would move the logits to local memory.
DEVICE int own_logit(const Fragment (&logits)[LOGIT_GROUPS], int member, int byte) {
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 2 * LOGIT_GROUPS; ++i) {
        const u32 candidate = logits[i / 2].word[2 * (i % 2) + member];
        word = byte / 4 * 4 == first_channel(i / 2) + 4 * (i % 2) ? candidate : word;
    }
    return signed_byte(word, byte % 4);
}

// Adds to `losses`, [pairs][2 members].
KERNEL(THREADS) head(Batch batch, Vector norm_gains, Matrix matrix, const Tables* tables, u32* losses) {
    // Each lane has its own copy of the table, so that no lookup meets a bank conflict.
    __shared__ u32 exp2[256 * 32];
    for (int i = threadIdx.x; i < 256 * 32; i += THREADS) exp2[i] = tables->exp2[i / 32];
    __syncthreads();

    WeightStream<256 * HIDDEN, IS_RESIDENT> weights(batch.weights + matrix.at);
    NoiseVector<LOGIT_GROUPS> a(batch, matrix.a);
    NoiseVector<GROUPS> b(batch, matrix.b);
    Fragment gains[GROUPS], u[GROUPS], logits[LOGIT_GROUPS];
    load_perturbed(gains, batch, norm_gains);

    u32 loss[2] = {};
    for_each_position(batch, [&](u32 position, Residual residual) {
        const int next_byte = window_byte(batch, position + 1);
        residual.load(u);
        l1_norm(u, gains);

        // The epilogue also finds the thread's highest accumulator, for the softmax.
        const PerMember gain = linear_gain(matrix.scale, b.dot(u));
        PerMember highest = {{-(128 << SHIFT), -(128 << SHIFT)}};
        const auto input = [&](int k_step) { return u[k_step]; };
        const auto noise = [&](int group) { return rank1_term(gain, a[group]); };
        const auto epilogue = [&](int group, auto sums) {
            logits[group] = each_word([&](int word) {
                const Int32x4 values = sums(word);
                int& top = highest.member[member_of(word)];
                top = max(max(max(max(top, values.value[0]), values.value[1]), values.value[2]), values.value[3]);
                return requantize<SHIFT>(values);
            });
        };
        gemm<LOGIT_GROUPS, GROUPS>(weights, 0, input, noise, epilogue);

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
                log_sum(quad_sum(sum), tables) + 256 * (top - quad_sum(own_logit(logits, member, next_byte)));
            loss[member] += is_in_text(batch, position + 1) ? cost : 0;
        }
    });
    if (lane() % 4 < 2) atomicAdd(&losses[2 * own_pair() + lane() % 4], lane() % 4 ? loss[1] : loss[0]);
}
