// The antithetic perturbations of a thread's pair: ±a·bᵀ for a matrix, and ±e for a gain or a bias.
#pragma once
#include "batch.cuh"
#include "noise.cuh"

// The thread's part of one of its pair's noise vectors, of LENGTH groups. A narrow model keeps it in registers. A wide
// one recomputes it at each use: 27 instructions a group hide behind the GEMMs, where a spill would cost bandwidth.
template <int LENGTH, bool IS_KEPT = IS_NARROW>
class NoiseVector {
    u64 seed;
    PairFragment kept[IS_KEPT ? LENGTH : 1];

    DEVICE PairFragment compute(int group) const {
        const u64 bits = split_mix(seed, 4 * group);
        return {{noise_values(u32(bits)), noise_values(u32(bits >> 32))}};
    }

public:
    // The vector starts at value `start` of the pair's noise.
    DEVICE NoiseVector(const Batch& batch, u32 start)
        : seed(noise_seed(batch.seed, batch.first_pair + own_pair(), start + first_channel(0))) {
        if constexpr (IS_KEPT) {
#pragma unroll
            for (int group = 0; group < LENGTH; ++group) kept[group] = compute(group);
        }
    }

    DEVICE PairFragment operator[](int group) {
        if constexpr (IS_KEPT) return kept[group];
        // Without this the compiler would hoist the hash out of the loop over positions, and spill it.
        hide(seed);
        return compute(group);
    }

    // sum + this thread's part of x·(this vector).
    DEVICE PerMember dot(const Fragment (&x)[LENGTH], PerMember sum = {}) {
#pragma unroll UNROLL
        for (int group = 0; group < LENGTH; ++group) add_dot(sum, x[group], (*this)[group]);
        return sum;
    }
};

// The thread's weights of one group of the vector or row at `at`, plus and minus offset(noise value), saturated.
template <class Offset>
DEVICE Fragment perturbed(const Batch& batch, u32 at, int group, PairFragment noise, Offset offset) {
    const PairFragment weights = *reinterpret_cast<const PairFragment*>(batch.weights + at + first_channel(group));
    return each_word([&](int word) {
        const int half = half_of(word);
        const int sign = 1 - 2 * member_of(word);
        return requantize<0>(each_byte([&](int byte) {
            return signed_byte(weights.half[half], byte) + sign * offset(signed_byte(noise.half[half], byte));
        }));
    });
}

// Loads the thread's part of a gain or a bias, as each of the two members has it.
DEVICE void load_perturbed(Fragment (&out)[GROUPS], const Batch& batch, Vector vector) {
    NoiseVector<GROUPS, false> e(batch, vector.e);
    const auto offset = [&](int value) { return (value * int(vector.scale) + (1 << 19)) >> 20; };
#pragma unroll UNROLL
    for (int group = 0; group < GROUPS; ++group) out[group] = perturbed(batch, vector.at, group, e[group], offset);
}

// What each member adds to a linear layer's output in units of `a`, from the thread's part of x·b.
DEVICE PerMember linear_gain(u32 scale, PerMember dot) {
    const auto gain = [&](int part) {
        return max(-32767, min(32767, int((i64(quad_sum(part)) * int(scale) + (1 << 22)) >> 23)));
    };
    return {{gain(dot.member[0]), -gain(dot.member[1])}};
}

// One group of the rank-1 term ±(x·b)·a, as a function from a word to its Int32x4. A GEMM's accumulators start from it.
DEVICE auto rank1_term(PerMember gain, PairFragment a) {
    return [=](int word) {
        return each_byte(
            [&](int byte) { return add_scaled_byte(0, gain.member[member_of(word)], a.half[half_of(word)], byte); });
    };
}
