// The counter-based noise of `brood_es::noise`. One 64-bit hash gives eight consecutive values of a pair's noise.
#pragma once
#include "split_mix.cuh"

// A seed for `split_mix` whose counter 0 gives the hash that holds value `index` of a pair's noise. Each further count
// moves on by eight values.
DEVICE u64 noise_seed(u64 seed, u32 pair, u32 index) { return seed + (u64(pair) << 32 | index / 8) * GOLDEN; }

// The hash that holds value `index` of a pair's noise, in its byte index % 8.
DEVICE u64 noise_bits(u64 seed, u32 pair, u32 index) { return split_mix(noise_seed(seed, pair, index), 0); }

// Four noise values from four random bytes, each times a factor within ±4. They are computed with an offset of 128, so
// that no byte carries into the next.
DEVICE u32 noise_values(u32 bits, int factor = 1) {
    return ((bits & 0x3e3e3e3e) * u32(factor) + u32(128 - 31 * factor) * 0x01010101) ^ 0x80808080;
}
