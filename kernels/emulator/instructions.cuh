// The fused kernels' instructions.cuh in plain C++, following the PTX manual.
#pragma once
#include "floats.cuh"
#include "ptx.cuh"

#define SHARING_KERNEL(threads, blocks) KERNEL(threads)

// Kernels run one after another here, so all that can be checked is that a thread waits before it reads their work.
inline void pdl_launch_dependents() {}
inline void pdl_wait() { emulator::threads[threadIdx.x].has_awaited = true; }

template <class Value>
Value load_after_wait(const void* global) {
    assert(emulator::threads[threadIdx.x].has_awaited);
    return *static_cast<const Value*>(global);
}

inline float load_activation(const float* global) { return load_after_wait<float>(global); }
inline float4 load_activation4(const void* global) { return load_after_wait<float4>(global); }
inline float4 load_constant4(const float* global) { return *reinterpret_cast<const float4*>(global); }

inline void cp_async_zfill(u32 shared, const void* global, bool is_there) {
    static const uint4 ZEROS = {};
    cp_async(shared, is_there ? global : &ZEROS);
}

inline void tma_load_evict_first(u32 shared, const void* global, u32 bytes, u32 barrier, bool is_issuer) {
    tma_load(shared, global, bytes, barrier, is_issuer);
}

template <int PENDING>
void cp_async_wait() {
    cp_async_wait_fenced<PENDING>();
}

inline void ldmatrix_trans(u32 (&a)[4], u32 shared) {
    const u32* rows = emulator::gather(shared);
    const auto half = [&](int row) {
        return u32(reinterpret_cast<u16*>(emulator::shared_at(rows[row], 16))[lane() / 4]);
    };
    for (int matrix = 0; matrix < 4; ++matrix) {
        const int first = 8 * matrix + 2 * (lane() % 4);
        a[matrix] = half(first) | half(first + 1) << 16;
    }
}

inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_exp2(float x) { return exp2f(x); }

inline u32 pack_halves(Dtype dtype, float low, float high) {
    u16 halves[2];
    narrow(dtype == F16 ? F16 : BF16, halves, 0, low), narrow(dtype == F16 ? F16 : BF16, halves, 1, high);
    return halves[0] | u32(halves[1]) << 16;
}

inline u32 subtract_bf16(u32 a, u32 b) {
    const auto half = [&](int bit) {
        return widen_half(BF16, a >> bit & 0xffff) - widen_half(BF16, b >> bit & 0xffff);
    };
    return pack_halves(BF16, half(0), half(16));
}

// The 16 rows of `a` and the 8 of `b`, each one K step, as the tensor cores see them.
struct FloatOperands {
    float rows[24][16];
};

template <Dtype FORMAT>
__attribute__((noinline, optimize("O3"), no_sanitize("alignment"))) void mma_float(float (&d)[4], const u32 (&a)[4],
                                                                                   u32 b0, u32 b1) {
    constexpr int PER_WORD = FORMAT == F32 ? 1 : 2;
    const int group = lane() / 4, word = lane() % 4;
    const FloatOperands& all = emulator::exchange<FloatOperands>([&](FloatOperands& all) {
        const auto put = [&](int row, int side, u32 bits) {
            float* at = all.rows[row + group] + PER_WORD * (4 * side + word);
            if (FORMAT == F32) at[0] = __uint_as_float(bits & 0xffffe000);
            else at[0] = widen_half(FORMAT, bits & 0xffff), at[1] = widen_half(FORMAT, bits >> 16);
        };
        for (int i = 0; i < 4; ++i) put(i % 2 * 8, i / 2, a[i]);
        put(16, 0, b0), put(16, 1, b1);
    });
    for (int i = 0; i < 4; ++i) {
        const float *row = all.rows[group + i / 2 * 8], *column = all.rows[16 + 2 * word + i % 2];
        double sum = d[i];
        for (int k = 0; k < 8 * PER_WORD; ++k) sum += row[k] * column[k];
        d[i] = __builtin_bit_cast(double, __builtin_bit_cast(u64, sum) >> 29 << 29);  // towards zero
    }
}

inline void fence_accumulator(float&) {}

template <Dtype FORMAT, u32 EIGHTS>
void wgmma_float(float (&d)[EIGHTS][4], const u32 (&a)[4], u64 b) {
    for (u32 eight = 0; eight < EIGHTS; ++eight) {
        const u32 at = described(b, 0) + eight * described(b, 32) + 4 * lane();
        mma_float<FORMAT>(d[eight], a, shared_word(at), shared_word(at + described(b, 16)));
    }
}

inline u32 movmatrix_trans(u32 word) {
    const u32* words = emulator::gather(word);
    const auto half = [&](int row) { return words[4 * row + lane() / 8] >> 16 * (lane() / 4 % 2) & 0xffff; };
    return half(2 * (lane() % 4)) | half(2 * (lane() % 4) + 1) << 16;
}

template <u32 REGISTERS>
void release_registers() {}

template <u32 REGISTERS>
void claim_registers() {}

using emulator::TensorMap;

// Each line of the box is a copy of its own, and only the last counts as an arrival.
inline void tma_load_2d(u32 shared, const TensorMap& map, u32 x, u32 y, u32 bytes, u32 barrier, bool is_issuer) {
    static const u8 ZEROS[2048] = {};
    if (!is_issuer) return;
    assert(bytes == map.box_bytes * map.box_lines && 8 * x + map.box_bytes <= map.line_bytes && shared % 128 == 0);
    for (u32 line = 0; line < map.box_lines; ++line) {
        const void* from = y + line < map.lines ? map.start + (y + line) * map.line_bytes + 8 * x : ZEROS;
        start_bulk_copy(shared + line * map.box_bytes, from, map.box_bytes, barrier, line + 1 == map.box_lines);
    }
}
