// Activations as the tensor cores hold them, and the arithmetic between products.
//
// A warp runs 8 pairs as the 16 rows of a product: row r is the + member of pair r, and row r + 8 its − member. The
// four lanes of a quad share a pair. Of each group of 32 channels, lane q of the quad owns 8q..8q+7 in both members.
// The weights are ordered so that a product's outputs fall to the same owners, so activations never leave their thread:
// they are in registers at the usual widths, and in local memory beyond them.
#pragma once
#include "ptx.cuh"

constexpr int GROUPS = HIDDEN / 32;

// For loops over groups. Unrolled, the arrays that they index can stay in registers.
constexpr int UNROLL = HIDDEN <= 512 ? GROUPS : 1;

// A thread's bytes of one group: the + and − member's of the low four channels, then of the high four.
struct alignas(16) Fragment {
    u32 word[4];
};

DEVICE constexpr int member_of(int word) { return word % 2; }

DEVICE constexpr int side_of(int word) { return word / 2; }

// A thread's bytes of one group of a vector that both members share: the low four channels, then the high four.
struct alignas(8) Common {
    u32 side[2];
};

// The first of the eight channels of a group that this thread owns.
DEVICE int channel(int group) { return 32 * group + 8 * (lane() % 4); }

// The values of a word's four channels, before they are narrowed to bytes.
struct Four {
    int value[4];
};

template <class Value>
DEVICE Four each_byte(Value value) {
    return {{value(0), value(1), value(2), value(3)}};
}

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

// value + (the word's byte << SHIFT). Shifted back, that is (value >> SHIFT) + the byte, for one instruction.
template <int SHIFT>
DEVICE Four add_shifted(Four four, u32 word) {
    return each_byte([&](int byte) { return add_scaled_byte(four.value[byte], 1 << SHIFT, word, byte); });
}

// value >> 8 as bytes, for values that fit 16 bits.
DEVICE u32 second_bytes(Four four) {
    const int* v = four.value;
    return __byte_perm(__byte_perm(v[0], v[1], 0x51), __byte_perm(v[2], v[3], 0x51), 0x5410);
}

// value >> SHIFT as saturated bytes.
template <int SHIFT>
DEVICE u32 narrow(Four four) {
    const int* v = four.value;
    if constexpr (SHIFT == 8) {  // the high byte of a saturated half, which saves the four shifts
        return __byte_perm(saturate_to_halves(v[0], v[1]), saturate_to_halves(v[2], v[3]), 0x7531);
    } else {
        return saturate_to_bytes(v[0] >> SHIFT, v[1] >> SHIFT, saturate_to_bytes(v[2] >> SHIFT, v[3] >> SHIFT, 0));
    }
}

template <int SHIFT, class Words>
DEVICE Fragment narrow_group(Words words) {
    return each_word([&](int word) { return narrow<SHIFT>(words(word)); });
}

// The shift after a product over `inputs` channels: 4 + ⌈log2(inputs) / 2⌉.
DEVICE constexpr int product_shift(int inputs) { return inputs <= 1 ? 4 : 1 + product_shift((inputs + 3) / 4); }

// A number for each of the pair's members.
struct Both {
    int member[2];
};

// Combines what the four lanes of a pair hold, and gives each the result.
template <class Combine>
DEVICE int across_quad(int value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE int quad_sum(int value) {
    return across_quad(value, [](int a, int b) { return a + b; });
}

// Adds this thread's part of one group of x·b to `sum`.
DEVICE void add_dot(Both& sum, const Fragment& x, Common b) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
        int& part = sum.member[member_of(word)];
        part = dp4a(x.word[word], b.side[side_of(word)], part);
    }
}

// x = x·gains / mean|x|.
DEVICE void norm(Fragment (&x)[GROUPS], const Fragment (&gains)[GROUPS]) {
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
        x[group] = each_word([&](int word) {
            return narrow<16>(each_byte([&](int byte) {
                const int gained = dp4a(only_byte(x[group].word[word], byte), gains[group].word[word], 0);
                return gained * int(scale[member_of(word)]) + 32768;  // |x|·scale ≤ 2²³, so this is within 2³⁰
            }));
        });
    }
}
