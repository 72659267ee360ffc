// The antithetic perturbations of a thread's pair: ±a·bᵀ for a matrix, and ±e for a gain or a bias.
#pragma once
#include "noise.cuh"
#include "stash.cuh"

// Makes the thread's part of one of its pair's noise vectors, a group at a time.
struct NoiseSource {
    u64 seed;

    // The vector starts at value `start` of the pair's noise.
    DEVICE NoiseSource(const Batch& batch, u32 start)
        : seed(noise_seed(batch.seed, batch.first_pair + own_pair(), start + first_channel(0))) {}

    DEVICE PairFragment operator()(int group) const {
        const u64 bits = split_mix(seed, 4 * group);
        return {{noise_values(u32(bits)), noise_values(u32(bits >> 32))}};
    }
};

// Such a vector of LENGTH groups, for use at every position. A narrow model keeps it. A wide one makes it again at each
// use: that takes 27 instructions a group, where a spill would cost bandwidth.
template <int LENGTH>
class NoiseVector {
    NoiseSource source;
    Kept<PairFragment, IS_NARROW ? LENGTH : 1> kept;

public:
    DEVICE NoiseVector(Stash& stash, const Batch& batch, u32 start) : source(batch, start), kept(stash, source) {}

    DEVICE PairFragment operator[](int group) {
        if constexpr (IS_NARROW) return kept[group];
        // Without this the compiler would hoist the hash out of the loop over positions, and spill it.
        hide(source.seed);
        return source(group);
    }

    // sum + this thread's part of x·(this vector).
    DEVICE PerMember dot(const Fragment (&x)[LENGTH], PerMember sum = {}) {
#pragma unroll UNROLL
        for (int group = 0; group < LENGTH; ++group) add_dot(sum, x[group], (*this)[group]);
        return sum;
    }
};

// The thread's weights of one group of a vector or a row, plus and minus offset(member, noise value), saturated. They
// start `at` an offset for each member.
template <class Offset>
DEVICE Fragment perturbed(const Batch& batch, PerMember at, int group, PairFragment noise, Offset offset) {
    const auto load = [&](int member) {
        return *reinterpret_cast<const u64*>(batch.weights + at.member[member] + first_channel(group));
    };
    const u64 weights[2] = {load(0), load(1)};
    return each_word([&](int word) {
        const int member = member_of(word), half = half_of(word);
        const Int32x4 offsets =
            each_byte([&](int byte) { return (1 - 2 * member) * offset(member, signed_byte(noise.half[half], byte)); });
        return requantize<0>(add_shifted<0>(offsets, u32(weights[member] >> 32 * half)));
    });
}

// The thread's part of a gain or a bias, as each of the two members has it.
struct PerturbedVector : Kept<Fragment, GROUPS> {
    DEVICE PerturbedVector(Stash& stash, const Batch& batch, Vector vector)
        : Kept(stash, [&](int group) {
              const auto offset = [&](int, int value) { return (value * int(vector.scale) + (1 << 19)) >> 20; };
              const PerMember at = {{int(vector.at), int(vector.at)}};
              return perturbed(batch, at, group, NoiseSource(batch, vector.e)(group), offset);
          }) {}
};

// What each member adds to a linear layer's output in units of `a`, from the thread's part of x·b.
DEVICE PerMember linear_gain(u32 scale, PerMember dot) {
    const auto gain = [&](int part) {
        return max(-32767, min(32767, int((i64(quad_sum(part)) * int(scale) + (1 << 22)) >> 23)));
    };
    return {{gain(dot.member[0]), -gain(dot.member[1])}};
}

// One word of a GEMM's products plus the rank-1 term ±(x·b)·a.
DEVICE Int32x4 plus_noise(const GroupSums& products, int word, PerMember gain, PairFragment a) {
    return each_byte([&](int byte) {
        return add_scaled_byte(products.word[word].value[byte], gain.member[member_of(word)], a.half[half_of(word)],
                               byte);
    });
}

// The same for a whole group, requantized, plus a bias or a residual. With the bytes of `a` and `added` interleaved,
// one `dp2a` by (gain, 1 << SHIFT) adds both.
template <int SHIFT>
DEVICE Fragment requantize_plus(const GroupSums& products, PerMember gain, PairFragment a, Fragment added) {
    return requantize_group<SHIFT>([&](int word) {
        const Int32x4 values = products.word[word];
        const u32 factors = (gain.member[member_of(word)] & 0xffff) | 1 << (16 + SHIFT);
        return each_byte([&](int byte) {
            return dp2a(factors, interleaved(a.half[half_of(word)], added.word[word], byte / 2), byte % 2,
                        values.value[byte]);
        });
    });
}
