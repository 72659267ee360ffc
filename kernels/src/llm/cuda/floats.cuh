// Arrays of any `Dtype`, and arithmetic that several kernels share.
#pragma once
#include "half.cuh"
#include "types.cuh"

using u16 = unsigned short;

enum Dtype : u32 { F32, F16, BF16 };

DEVICE float widen_half(Dtype dtype, u32 bits) {
    return dtype == F16 ? from_f16(u16(bits)) : __uint_as_float(bits << 16);
}

DEVICE float widen(Dtype dtype, const void* array, u64 index) {
    return dtype == F32 ? static_cast<const float*>(array)[index]
                        : widen_half(dtype, static_cast<const u16*>(array)[index]);
}

// Reads COUNT values from `index` on. COUNT is 1, or it is 8 and divides `index`, which allows 16-byte loads.
template <int COUNT>
DEVICE void widen(Dtype dtype, const void* array, u64 index, float (&values)[COUNT]) {
    if constexpr (COUNT == 1) {
        values[0] = widen(dtype, array, index);
    } else if (dtype == F32) {
        const uint4 low = static_cast<const uint4*>(array)[index / 4],
                    high = static_cast<const uint4*>(array)[index / 4 + 1];
        const u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = __uint_as_float(words[i]);
    } else {
        const uint4 all = static_cast<const uint4*>(array)[index / 8];
        const u32 words[4] = {all.x, all.y, all.z, all.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = widen_half(dtype, i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xffff);
    }
}

// Rounds to the nearest, ties to even.
DEVICE void narrow(Dtype dtype, void* array, u64 index, float value) {
    if (dtype == F32) {
        static_cast<float*>(array)[index] = value;
    } else {
        const u32 bits = __float_as_uint(value);
        const u16 bf16 = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        static_cast<u16*>(array)[index] = dtype == F16 ? to_f16(value) : bf16;
    }
}

template <class Number>
DEVICE Number warp_sum(Number own) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) own += __shfl_xor_sync(ALL_LANES, own, distance);
    return own;
}

template <class Number>
DEVICE Number warp_max(Number own) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) own = max(own, __shfl_xor_sync(ALL_LANES, own, distance));
    return own;
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
