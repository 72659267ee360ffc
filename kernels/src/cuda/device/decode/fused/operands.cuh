// Rows of numbers on their way between kernels, and into the tensor cores.
//
// The tensor cores take 32 bytes of a row at a time, a *slab*, whatever the format. Rows for a product lie *tiled*,
// as [eights of rows][sixteens of bytes][8 rows][16 bytes], so that a tile of them is copied as it is and then read
// with no bank conflict.
#pragma once
#include "instructions.cuh"

constexpr u32 SLAB_BYTES = 32;

DEVICE constexpr u32 bytes_of(Dtype dtype) { return dtype == F32 ? 4 : 2; }

// Lane l holds row or column `l / 4` of a tensor core's operands, and word `l % 4` of each 16 bytes.
DEVICE u32 lane_row() { return lane() / 4; }
DEVICE u32 lane_word() { return lane() % 4; }

// d [16, 8] += a · bᵀ over one slab. An f32 is the sum of two tf32, and of the four products the least is dropped,
// which leaves an error near 2⁻²¹. Those are added to `d` apart, since the tensor cores round sums towards zero, and
// over a long row that bias would be the larger error.
template <Dtype FORMAT>
DEVICE void multiply_slab(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (FORMAT == F32) {
        const auto high = [](u32 bits) { return bits & 0xffffe000; };
        const auto low = [&](u32 bits) { return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high(bits))); };
        const u32 highs[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
        float own[4] = {};
        float_mma<F32>(own, {low(a[0]), low(a[1]), low(a[2]), low(a[3])}, high(b0), high(b1));
        float_mma<F32>(own, highs, low(b0), low(b1));
        float_mma<F32>(own, highs, high(b0), high(b1));
        d[0] += own[0], d[1] += own[1], d[2] += own[2], d[3] += own[3];
    } else {
        float_mma<FORMAT>(d, a, b0, b1);
    }
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Four constants.
DEVICE float4 load4(const float* at) { return *reinterpret_cast<const float4*>(at); }

// The sum over each LANES neighbouring lanes.
template <int LANES>
DEVICE float sum_over(float own) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) own += __shfl_xor_sync(ALL_LANES, own, distance);
    return own;
}

// Rows of f32 that may lie within wider ones. `start` is null where there are none.
struct Source {
    const float* start;
    u32 stride, width;

    DEVICE const float* row(u32 index) const { return start + u64(index) * stride; }

    // Four numbers of a row, with zeros past its end. It needs no alignment.
    DEVICE float4 four(u32 index, u32 column) const {
        const auto one = [&](u32 i) { return column + i < width ? fresh(row(index) + column + i) : 0.0f; };
        return {one(0), one(1), one(2), one(3)};
    }
};

// Where a kernel's rows go: tiled for a product of many, or else one after another.
struct Sink {
    u8* start;
    u32 row_bytes, width;
    Dtype dtype;
    u32 is_tiled;

    // Takes a multiple of 4 as `column`. In both layouts, the place 8 rows on is `8 * row_bytes` further.
    DEVICE u8* place(u32 row, u32 column) const {
        const u32 byte = column * bytes_of(dtype);
        return start + (is_tiled ? u64(row / 8 * 8) * row_bytes + (byte / 16 * 128 + row % 8 * 16 + byte % 16)
                                 : u64(row) * row_bytes + byte);
    }

    DEVICE void put(u32 row, u32 column, float4 four) const {
        if (column < width) put(place(row, column), width - column, four);
    }

    // The row has `left` numbers from `at` on. One for a product gets zeros after them, as its weights have.
    DEVICE void put(u8* at, u32 left, float4 four) const {
        four = {four.x, left > 1 ? four.y : 0, left > 2 ? four.z : 0, left > 3 ? four.w : 0};
        if (dtype != F32) {
            *reinterpret_cast<uint2*>(at) = {narrow_pair(dtype, four.x, four.y), narrow_pair(dtype, four.z, four.w)};
        } else if (row_bytes % 16 == 0) {
            *reinterpret_cast<float4*>(at) = four;
        } else {
            float* numbers = reinterpret_cast<float*>(at);
            numbers[0] = four.x;
            if (left > 1) numbers[1] = four.y;
            if (left > 2) numbers[2] = four.z;
            if (left > 3) numbers[3] = four.w;
        }
    }
};

// An RMS norm. `gain` is null where there is none.
struct Norm {
    const float* gain;
    float epsilon;

    DEVICE float factor(float squares, u32 count) const { return rsqrtf(squares * quick_reciprocal(count) + epsilon); }
};
