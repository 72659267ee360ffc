// Adds one layer's GRU to the residual stream. A block keeps its pairs' hidden states and walks their windows in order.
//
// With u the normed input and h the hidden state, the gate is f = Wf·u + Uf·h + bf, the candidate is
// n = Wh·u + Uh·(f·h) + bh, and the next state is h + f·(n − h).
#include "gemm.cuh"
#include "perturbation.cuh"

constexpr int SHIFT = linear_shift(HIDDEN);
constexpr int GATE_BYTES = 2 * HIDDEN * HIDDEN;

// Where the gate's or the candidate's tensors lie. Its matrices over the input and the state are concatenated along K
// in the weight stream, so they take one GEMM.
struct GateTensors {
    Matrix input, state;
    Vector biases;
};

// The noise and the biases of the gate or of the candidate, and its GEMM.
struct Gate {
    NoiseVector<GROUPS> a, input_b, state_b;
    const PerturbedVector biases;
    const u32 scale;

    DEVICE Gate(Stash& stash, const Batch& batch, const GateTensors& tensors)
        : a(stash, batch, tensors.input.a),
          input_b(stash, batch, tensors.input.b),
          state_b(stash, batch, tensors.state.b),
          biases(stash, batch, tensors.biases),
          scale(tensors.input.scale) {}

    // Calls epilogue(group, fragment) with each group of saturate(((W·u + U·h) >> SHIFT) + biases).
    template <class Weights, class Epilogue>
    DEVICE void run(Weights& weights, int offset, const Fragment (&u)[GROUPS], const Fragment (&h)[GROUPS],
                    Epilogue epilogue) {
        const PerMember gain = linear_gain(scale, state_b.dot(h, input_b.dot(u)));
        const auto input = [&](int k_step) { return k_step < GROUPS ? u[k_step] : h[k_step - GROUPS]; };
        gemm<GROUPS, 2 * GROUPS>(weights, offset, input, [&](int group, const GroupSums& products) {
            epilogue(group, requantize_plus<SHIFT>(products, gain, a[group], biases[group]));
        });
    }
};

// (f·h) >> 8 for four channels, where f is unsigned.
DEVICE u32 gated(u32 f, u32 h) {
    return second_bytes(each_byte([&](int byte) { return dp4a_unsigned(only_byte(f, byte), h, 0); }));
}

// h + f·(n − h) / 256 in Q8 for four channels. It is taken as (256 − f)·h + f·n, which is one dot product.
DEVICE Int32x4 interpolated(u32 f, u32 h, u32 n) {
    return each_byte([&](int byte) {
        // 65535·f + 256 has 256 − f in its low 16 bits, and f in its high 16.
        const u32 shares = dp2a_unsigned(0xffffu << 16 * (byte % 2), f, byte / 2, 256);
        return dp2a(shares, interleaved(h, n, byte / 2), byte % 2, 0);
    });
}

KERNEL(THREADS) gru(Batch batch, Vector norm_gains, GateTensors gate_tensors, GateTensors candidate_tensors) {
    WeightStream<2 * GATE_BYTES, IS_RESIDENT> weights(batch.weights + gate_tensors.input.at);
    Stash stash = {2 * GATE_BYTES};
    Gate gate(stash, batch, gate_tensors), candidate(stash, batch, candidate_tensors);
    const PerturbedVector gains(stash, batch, norm_gains);

    Fragment u[GROUPS], f[GROUPS], gated_h[GROUPS], h[GROUPS] = {};
    for_each_position(batch, [&](u32, Residual& residual) {
        residual.load(u);
        l1_norm(u, gains);
        gate.run(weights, 0, u, h, [&](int group, Fragment signed_f) {
            f[group] = each_word([&](int word) { return signed_f.word[word] ^ 0x80808080; });
            gated_h[group] = each_word([&](int word) { return gated(f[group].word[word], h[group].word[word]); });
        });
        candidate.run(weights, GATE_BYTES, u, gated_h, [&](int group, Fragment n) {
            const Fragment x = residual.reload(group);
            const Fragment share = f[group];
            const Fragment old = h[group];
            const auto state = [&](int word) { return interpolated(share.word[word], old.word[word], n.word[word]); };
            const auto added = [&](int word) { return add_shifted<8>(state(word), x.word[word]); };
            h[group] = each_word([&](int word) { return second_bytes(state(word)); });
            residual.store(group, requantize_group<8>(added));
        });
    });
}
