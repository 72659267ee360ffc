// The noise of tuning, as `llm/tuning.rs` defines it.
#pragma once
#include "types.cuh"

constexpr u64 GOLDEN = 0x9e3779b97f4a7c15;

// Word `counter` of the SplitMix64 stream that starts at `seed`.
DEVICE u64 split_mix(u64 seed, u64 counter) {
    u64 z = seed + counter * GOLDEN;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

// Each byte of a word under this mask is a noise value plus NOISE_BIAS.
constexpr u32 NOISE_MASK = 0x3e3e3e3e, NOISE_BIAS = 31;

// The noise value in one byte of a masked word. As a float, 0x4b000000 is 2²³ with a last bit worth 1, so this takes
// none of the slow conversion instructions.
DEVICE float noise_value(u32 masked, u32 byte) {
    return __uint_as_float(__byte_perm(masked, 0x4b000000, 0x7440 + byte)) - (8388608.0f + NOISE_BIAS);
}
