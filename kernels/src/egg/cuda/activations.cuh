// Activations in the tensor cores' fragment layout, and the arithmetic between GEMMs.
//
// A warp runs 8 antithetic pairs as the 16 rows (M) of a GEMM: row r is the + member of pair r, and row r + 8 its −
// member. The four lanes of a quad share a pair. Channels count in groups of 32, which is one K step of an int8 `mma`,
// and lane q of the quad owns channels 8q..8q+7 of each group, in both members. So lane 6 has pair 1, and of group 2
// its channels 80..87.
//
// The weights are packed so that a GEMM's outputs fall to the same owners as its inputs. Activations therefore never
// leave their thread: they are in registers at the usual widths, and in local memory beyond them.
#pragma once
#include "ptx.cuh"

constexpr int GROUPS = HIDDEN / 32;

// How far to unroll a loop over groups. Only when it is fully unrolled can the arrays that it indexes be registers.
constexpr int UNROLL = HIDDEN <= 512 ? GROUPS : 1;

// A thread's int8 activations of one group, as the A operand of an `mma`. Words 0 and 1 are the + and the − member's
// low four channels, and words 2 and 3 their high four.
struct alignas(16) Fragment {
    u32 word[4];
};

DEVICE constexpr int member_of(int word) { return word % 2; }

DEVICE constexpr int half_of(int word) { return word / 2; }

// A thread's int8 values of one group of a vector that is the same for both members, such as their noise: the low four
// channels, and then the high four.
struct alignas(8) PairFragment {
    u32 half[2];
};

// The first of the eight channels of a group that this thread owns.
DEVICE int first_channel(int group) { return 32 * group + 8 * (lane() % 4); }

// A word's four channels at the accumulators' width, before they are requantized to int8.
struct Int32x4 {
    int value[4];
};

// A Fragment at that width.
struct GroupSums {
    Int32x4 word[4];
};

// Builds an Int32x4 from value(byte).
template <class Value>
DEVICE Int32x4 each_byte(Value value) {
    return {{value(0), value(1), value(2), value(3)}};
}

// Builds a Fragment from word(index).
template <class Word>
DEVICE Fragment each_word(Word word) {
    return {{word(0), word(1), word(2), word(3)}};
}

DEVICE int signed_byte(u32 word, int byte) { return i8(word >> 8 * byte); }

DEVICE u32 only_byte(u32 word, int byte) { return word & 0xffu << 8 * byte; }

// sum + factor·(one byte of word), for a factor that fits 16 bits.
DEVICE int add_scaled_byte(int sum, int factor, u32 word, int byte) {
    return dp2a(byte % 2 ? u32(factor) << 16 : u32(factor) & 0xffff, word, byte / 2, sum);
}

// value + (the word's byte << SHIFT). Requantizing then gives (value >> SHIFT) + the byte, so a bias or a residual is
// added in one instruction.
template <int SHIFT>
DEVICE Int32x4 add_shifted(Int32x4 values, u32 word) {
    return each_byte([&](int byte) { return add_scaled_byte(values.value[byte], 1 << SHIFT, word, byte); });
}

// value >> 8 as bytes, for values that fit 16 bits.
DEVICE u32 second_bytes(Int32x4 values) {
    const int* v = values.value;
    return __byte_perm(__byte_perm(v[0], v[1], 0x51), __byte_perm(v[2], v[3], 0x51), 0x5410);
}

// value >> SHIFT as saturated bytes.
template <int SHIFT>
DEVICE u32 requantize(Int32x4 values) {
    const int* v = values.value;
    if constexpr (SHIFT == 8) {
        // Taking the high byte of a saturated 16-bit value saves the four shifts.
        return __byte_perm(saturate_to_halves(v[0], v[1]), saturate_to_halves(v[2], v[3]), 0x7531);
    } else {
        return saturate_to_bytes(v[0] >> SHIFT, v[1] >> SHIFT, saturate_to_bytes(v[2] >> SHIFT, v[3] >> SHIFT, 0));
    }
}

// Requantizes the Int32x4 that sums(word) gives for each word of a group.
template <int SHIFT, class Sums>
DEVICE Fragment requantize_group(Sums sums) {
    return each_word([&](int word) { return requantize<SHIFT>(sums(word)); });
}

// The shift that requantizes a linear layer with K inputs: 4 + ⌈log2(K) / 2⌉.
DEVICE constexpr int linear_shift(int k) { return k <= 1 ? 4 : 1 + linear_shift((k + 3) / 4); }

// A number for each member of the thread's pair: the + member's, and then the − member's.
struct PerMember {
    int member[2];
};

// Reduces what the four lanes of a pair hold, and gives each of them the result.
template <class Combine>
DEVICE int quad_reduce(int value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE int quad_sum(int value) {
    return quad_reduce(value, [](int a, int b) { return a + b; });
}

DEVICE int quad_max(int value) {
    return quad_reduce(value, [](int a, int b) { return max(a, b); });
}

// Adds this thread's part of one group of x·b to `sum`.
DEVICE void add_dot(PerMember& sum, const Fragment& x, PairFragment b) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
        int& part = sum.member[member_of(word)];
        part = dp4a(x.word[word], b.half[half_of(word)], part);
    }
}

// The L1 norm, in place: x = x·gains / mean|x|.
template <class Gains>
DEVICE void l1_norm(Fragment (&x)[GROUPS], const Gains& all_gains) {
    // For each member this is first Σ|x|, and then 1 / mean|x| in Q16.
    u32 scale[2] = {};
#pragma unroll UNROLL
    for (int group = 0; group < GROUPS; ++group) {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            u32& sum = scale[member_of(word)];
            sum = add_distances(x[group].word[word] ^ 0x80808080, 0x80808080, sum);
        }
    }
#pragma unroll
    for (u32& sum : scale) sum = u32(HIDDEN << 16) / u32(max(quad_sum(sum), HIDDEN));
#pragma unroll UNROLL
    for (int group = 0; group < GROUPS; ++group) {
        const Fragment gains = all_gains[group];
        x[group] = each_word([&](int word) {
            return requantize<16>(each_byte([&](int byte) {
                const int gained = dp4a(only_byte(x[group].word[word], byte), gains.word[word], 0);
                // |x|·scale is at most 2²³, so this is within 2³⁰.
                return gained * int(scale[member_of(word)]) + 32768;
            }));
        });
    }
}
