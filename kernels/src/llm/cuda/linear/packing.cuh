// Matrices in the order that the tensor cores take them, as `packing.rs` lays them out.
//
// A *tile* is 16 outputs. It lies as a run of *fragments* of 512 bytes, in which each lane has its own 16: the four
// words of its `a` for one K step of inputs, or in int8 for two K steps. So weights need no shuffling on their way.
#pragma once
#include "operands.cuh"

constexpr Dtype INT8 = Dtype(3);
constexpr u32 TILE_OUTPUTS = 16, FRAGMENT_BYTES = 512;

// What a weight is multiplied by to become int8, given its output's scale.
DEVICE float quantisation_steps(float scale) { return scale >= 1.17549435e-38f ? 1 / scale : 0; }

struct PackedWeights {
    u8* weights;
    const float* scales;  // [outputs], or null unless it is in int8
    u32 tiles, fragments;

    DEVICE const u8* tile(u32 index) const { return weights + u64(index) * fragments * FRAGMENT_BYTES; }

    // One weight. In int8, a word's even bytes belong to the first K step and its odd ones to the second.
    DEVICE u8* weight(Dtype dtype, u32 output, u32 input) const {
        const u32 byte = input * bytes_of(dtype), k_step = byte / K_STEP_BYTES;
        const u32 fragment = dtype == INT8 ? k_step / 2 : k_step, within = byte % 4 + (dtype == INT8 ? k_step % 2 : 0);
        const u32 lane = output % 8 * 4 + byte / 4 % 4, word = byte / 16 % 2 * 2 + output / 8 % 2;
        return weights + (u64(output / TILE_OUTPUTS) * fragments + fragment) * FRAGMENT_BYTES + lane * 16 + word * 4 +
               within;
    }
};

// A lane's `a` for one of a fragment's K steps.
template <Dtype STORED>
DEVICE void unpack(u32 (&a)[4], uint4 fragment, int k_step) {
    // As bf16, 0x4300 is 128 with a last bit worth 1, and 0x4380 is 256. So this is the low 7 bits, less 128 if the
    // sign is set.
    const auto word = [&](u32 bits) {
        if (STORED != INT8) return bits;
        bits >>= 8 * k_step;
        return subtract_bf16((bits & 0x007f007f) | 0x43004300, (bits & 0x00800080) | 0x43004300);
    };
    a[0] = word(fragment.x), a[1] = word(fragment.y), a[2] = word(fragment.z), a[3] = word(fragment.w);
}
