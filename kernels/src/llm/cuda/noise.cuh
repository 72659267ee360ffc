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

// Adds b·x over four neighbouring columns to `sum`, given the 32 random bits of those columns.
DEVICE float add_projection(float sum, u32 bits, float4 x) {
    const NoiseFactor one(1);
    const float numbers[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
    for (u32 i = 0; i < 4; ++i) sum = fmaf(numbers[i], one.times(bits & NOISE_MASK, i), sum);
    return sum;
}
