// The noise of tuning, as `llm/tuning.rs` defines it.
#pragma once
#include "split_mix.cuh"

// Each byte of a word under this mask is a noise value plus NOISE_BIAS.
constexpr u32 NOISE_MASK = 0x3e3e3e3e, NOISE_BIAS = 31;

// A noise value times a factor takes one multiply-add, and none of the slow conversion instructions: as a float,
// 0x43000000 is 128, and the lowest bit of its third byte is worth 1.
class NoiseFactor {
    float factor, offset;

public:
    DEVICE explicit NoiseFactor(float factor) : factor(factor), offset(__fmul_rn(factor, -(128.0f + NOISE_BIAS))) {}

    // Takes the value in one byte of a masked word.
    DEVICE float times(u32 masked, u32 byte) const {
        return fmaf(__uint_as_float(__byte_perm(masked, 0x43000000, 0x7044 + 0x100 * byte)), factor, offset);
    }
};

// What a `b` is made from.
struct InputNoise {
    u64 key;
    const u32* direction;  // signed bytes, with zeros up to a multiple of 256

    // Four values of `b` as bytes, each plus 128, from 32 random bits and a word of the direction. No byte carries into
    // the next.
    DEVICE static u32 biased(u32 bits, u32 direction) {
        return (direction ^ 0x80808080) - NOISE_BIAS * 0x01010101 + (bits & NOISE_MASK);
    }
};

// Adds b·x over four neighbouring columns to `sum`, given their `InputNoise::biased` values. As a float, 0x4b000000 is
// 2²³, and its lowest bit is worth 1.
DEVICE float add_projection(float sum, u32 biased, float4 x) {
    const float numbers[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (u32 i = 0; i < 4; ++i)
        sum = fmaf(numbers[i], __uint_as_float(__byte_perm(biased, 0x4b000000, 0x7440 + i)) - (0x1p23f + 128), sum);
    return sum;
}
