// Adds one layer's GRU to the residual stream. A block keeps its pairs' states and walks their windows in order.
#include "perturbation.cuh"
#include "product.cuh"

constexpr int SHIFT = product_shift(HIDDEN);
constexpr int GATE_BYTES = 2 * HIDDEN * HIDDEN;

// Where the gate's or the candidate's tensors lie. Its matrices over input and state are one on the tape.
struct GateTensors {
    Matrix input, state;
    Vector biases;
};

struct Gate {
    Factor<GROUPS> a, input_b, state_b;

    DEVICE Gate(const Batch& batch, const GateTensors& tensors)
        : a(batch, tensors.input.a), input_b(batch, tensors.input.b), state_b(batch, tensors.state.b) {}

    // Calls finish(group, fragment) with sat(((W·u + U·h) >> SHIFT) + biases).
    template <class Weights, class Finish>
    DEVICE void run(u32 scale, Weights& tape, int offset, const Fragment (&u)[GROUPS], const Fragment (&h)[GROUPS],
                    const Fragment (&biases)[GROUPS], Finish finish) {
        const Both gain = linear_gain(scale, state_b.dot(h, input_b.dot(u)));
        product<GROUPS, 2 * GROUPS>(
            tape, offset, [&](int group) { return group < GROUPS ? u[group] : h[group - GROUPS]; },
            [&](int group) {
                return [noise = perturbation(gain, a[group]), bias = biases[group]](int word) {
                    return add_shifted<SHIFT>(noise(word), bias.word[word]);
                };
            },
            [&](int group, auto sums) { finish(group, narrow_group<SHIFT>(sums)); });
    }
};

// (f·h) >> 8, for unsigned f.
DEVICE u32 gated(u32 f, u32 h) {
    return second_bytes(each_byte([&](int byte) { return dp4a_unsigned(only_byte(f, byte), h, 0); }));
}

// h + ((f·(n − h)) >> 8), taken as ((256 − f)·h + f·n) >> 8 so that it is one dot product.
DEVICE u32 blended(u32 f, u32 h, u32 n) {
    return second_bytes(each_byte([&](int byte) {
        const u32 shares = dp2a_unsigned(0xffffu << 16 * (byte % 2), f, byte / 2, 256);  // 65535f + 256 = [256 − f, f]
        return dp2a(shares, __byte_perm(h, n, byte < 2 ? 0x5140 : 0x7362), byte % 2, 0);
    }));
}

KERNEL(THREADS) gru(Batch batch, Vector norm_gains, GateTensors gate_tensors, GateTensors candidate_tensors) {
    Tape<2 * GATE_BYTES, RESIDENT> tape(batch.weights + gate_tensors.input.at);
    Gate gate(batch, gate_tensors), candidate(batch, candidate_tensors);
    Fragment gains[GROUPS], gate_biases[GROUPS], candidate_biases[GROUPS];
    make_vector(gains, batch, norm_gains);
    make_vector(gate_biases, batch, gate_tensors.biases);
    make_vector(candidate_biases, batch, candidate_tensors.biases);

    Fragment u[GROUPS], f[GROUPS], gated_h[GROUPS], h[GROUPS] = {};
    for_each_time(batch, [&](u32, Residual residual) {
        residual.load(u);
        norm(u, gains);
        gate.run(gate_tensors.input.scale, tape, 0, u, h, gate_biases, [&](int group, Fragment signed_f) {
            f[group] = each_word([&](int word) { return signed_f.word[word] ^ 0x80808080; });
            gated_h[group] = each_word([&](int word) { return gated(f[group].word[word], h[group].word[word]); });
        });
        const u32 scale = candidate_tensors.input.scale;
        candidate.run(scale, tape, GATE_BYTES, u, gated_h, candidate_biases, [&](int group, Fragment n) {
            const Fragment x = residual.again(group), share = f[group], last = h[group];
            h[group] = each_word([&](int word) { return blended(share.word[word], last.word[word], n.word[word]); });
            residual.store(group, each_word([&](int word) { return __vaddss4(x.word[word], h[group].word[word]); }));
        });
    });
}
