// The noise of `brood_es::noise`.
#pragma once
#include "types.cuh"

DEVICE u64 split_mix(u64 seed, u64 counter) {
    u64 z = seed + counter * 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

// The random bytes behind the eight values of a pair's noise among which `place` lies.
DEVICE u64 noise_bits(u64 seed, u32 pair, u32 place) { return split_mix(seed, u64(pair) << 32 | place / 8); }

// Four noise values from four random bytes, times a factor within ±4. Offset by 128, no byte carries into the next.
DEVICE u32 noise_values(u32 bits, int factor = 1) {
    return ((bits & 0x3e3e3e3e) * u32(factor) + u32(128 - 31 * factor) * 0x01010101) ^ 0x80808080;
}
