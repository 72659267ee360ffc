// The noise of `brood_es::noise`.
#pragma once
#include "types.cuh"

constexpr u64 GOLDEN = 0x9e3779b97f4a7c15;

DEVICE u64 split_mix(u64 seed, u64 counter) {
    u64 z = seed + counter * GOLDEN;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

// The seed of a stream whose word 0 is the random bytes behind the eight values among which `place` lies.
DEVICE u64 noise_stream(u64 seed, u32 pair, u32 place) { return seed + (u64(pair) << 32 | place / 8) * GOLDEN; }

DEVICE u64 noise_bits(u64 seed, u32 pair, u32 place) { return split_mix(noise_stream(seed, pair, place), 0); }

// Four noise values from four random bytes, times a factor within ±4. Offset by 128, no byte carries into the next.
DEVICE u32 noise_values(u32 bits, int factor = 1) {
    return ((bits & 0x3e3e3e3e) * u32(factor) + u32(128 - 31 * factor) * 0x01010101) ^ 0x80808080;
}
