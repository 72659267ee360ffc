// Activations on their way between kernels, and into the tensor cores.
//
// An `mma` takes 32 bytes of each row, whatever the format: one *K step*. A GEMM's activations lie *tiled*, as
// [eights of rows][sixteens of bytes][8 rows][16 bytes]. These 128-byte core matrices are what `ldmatrix` and `wgmma`
// read, so a tile is copied as it is and then read with no bank conflict. In bf16, for example, column 13 of row 10 is
// byte 26 of that row, and lies at 8 · row_bytes + 1 · 128 + 2 · 16 + 10.
//
// A *vector* is a float4: four neighbouring numbers of a row.
#pragma once
#include "instructions.cuh"

constexpr u32 K_STEP_BYTES = 32;

DEVICE constexpr u32 bytes_of(Dtype dtype) { return dtype == F32 ? 4 : 2; }

// Lane l holds row or column `l / 4` of a tensor core's operands, and word `l % 4` of each 16 bytes.
DEVICE u32 lane_row() { return lane() / 4; }
DEVICE u32 lane_word() { return lane() % 4; }

// d [16, 8] += a · bᵀ over one K step. An f32 is the sum of two tf32, and of the four products the least is dropped,
// which leaves an error near 2⁻²¹. Those are added to `d` apart, since the tensor cores round sums towards zero, and
// over a long row that bias would be the larger error.
template <Dtype FORMAT>
DEVICE void mma_k_step(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (FORMAT == F32) {
        const auto high = [](u32 bits) { return bits & 0xffffe000; };
        const auto low = [&](u32 bits) { return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high(bits))); };
        const u32 highs[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
        float own[4] = {};
        mma_float<F32>(own, {low(a[0]), low(a[1]), low(a[2]), low(a[3])}, high(b0), high(b1));
        mma_float<F32>(own, highs, low(b0), low(b1));
        mma_float<F32>(own, highs, high(b0), high(b1));
        d[0] += own[0], d[1] += own[1], d[2] += own[2], d[3] += own[3];
    } else {
        mma_float<FORMAT>(d, a, b0, b1);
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
struct InputRows {
    const float* start;
    u32 stride, width;

    DEVICE const float* row(u32 index) const { return start + u64(index) * stride; }

    // Four numbers of a row, with zeros past its end. It needs no alignment.
    DEVICE float4 vector(u32 index, u32 column) const {
        const auto one = [&](u32 i) { return column + i < width ? load_activation(row(index) + column + i) : 0.0f; };
        return {one(0), one(1), one(2), one(3)};
    }
};

// Where a kernel's rows go: tiled for a GEMM, or else one after another.
struct OutputRows {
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

    DEVICE void put(u32 row, u32 column, float4 vector) const {
        if (column < width) put(place(row, column), width - column, vector);
    }

    // The row has `left` numbers from `at` on. One for a linear layer gets zeros after them, as its weights have.
    DEVICE void put(u8* at, u32 left, float4 vector) const {
        vector = {vector.x, left > 1 ? vector.y : 0, left > 2 ? vector.z : 0, left > 3 ? vector.w : 0};
        if (dtype != F32) {
            *reinterpret_cast<uint2*>(at) = {pack_halves(dtype, vector.x, vector.y),
                                             pack_halves(dtype, vector.z, vector.w)};
        } else if (row_bytes % 16 == 0) {
            *reinterpret_cast<float4*>(at) = vector;
        } else {
            float* numbers = reinterpret_cast<float*>(at);
            numbers[0] = vector.x;
            if (left > 1) numbers[1] = vector.y;
            if (left > 2) numbers[2] = vector.z;
            if (left > 3) numbers[3] = vector.w;
        }
    }
};

// An RMS norm. `gain` is null where there is none.
struct Norm {
    const float* gain;
    float epsilon;

    DEVICE float factor(float squares, u32 count) const { return rsqrtf(squares * fast_reciprocal(count) + epsilon); }
};
