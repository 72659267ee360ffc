// The hash behind all noise, as `brood_es::noise` has it.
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
