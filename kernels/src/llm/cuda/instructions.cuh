// The PTX instructions that only the fused kernels use. Like ptx.cuh, an emulator replaces it.
#pragma once
#include "floats.cuh"
#include "ptx.cuh"

// A kernel that leaves registers for `blocks` blocks on each multiprocessor, its own or the next kernel's.
#define SHARING_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)

// ---- Programmatic dependent launch (PDL; Hopper and later). A kernel starts while earlier ones still run. Until its
// `pdl_wait` it may read only what no kernel of the pass writes, and may write only shared memory. Since each kernel
// waits for the one before it, that one's end is the end of them all.

DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Reads what an earlier kernel of the pass wrote. It passes by L1, and is not moved above `pdl_wait`.
DEVICE float load_activation(const float* global) {
    float value;
    asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(value) : "l"(global));
    return value;
}

DEVICE float4 load_activation4(const void* global) {
    float4 value;
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                 : "l"(global));
    return value;
}

// Reads four constants here and now. A plain load may be moved down to its use, which is after the wait.
DEVICE float4 load_constant4(const float* global) {
    float4 value;
    asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                 : "l"(global));
    return value;
}

// ---- Shared memory.

// As cp_async, but unless `is_there` it reads nothing and writes zeros.
DEVICE void cp_async_zfill(u32 shared, const void* global, bool is_there) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(is_there ? 16 : 0)
                 : "memory");
}

#if HAS_WGMMA
// As tma_load, for bytes that are not read again soon. L2 forgets those first, and so keeps the rows and the code.
DEVICE void tma_load_evict_first(u32 shared, const void* global, u32 bytes, u32 barrier, bool is_issuer) {
    asm volatile(
        "{ .reg .pred p; .reg .b64 policy; setp.ne.u32 p, %4, 0;"
        "createpolicy.fractional.L2::evict_first.b64 policy;"
        "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], policy; }" ::"r"(shared),
        "l"(global), "r"(bytes), "r"(barrier), "r"(u32(is_issuer))
        : "memory");
}
#endif

// As cp_async_wait_fenced, without the fence that only wgmma needs.
template <int PENDING>
DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// As ldmatrix, with each matrix of 8 × 8 halves transposed.
DEVICE void ldmatrix_trans(u32 (&a)[4], u32 shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(shared)
                 : "memory");
}

// Transposes a matrix of 8 × 8 halves that a warp holds as ldmatrix gives it.
DEVICE u32 movmatrix_trans(u32 word) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    return word;
}

// ---- Arithmetic.

// These two are good to a last bit or two, and unlike a division they have no branch.
DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Two values rounded to f16, or else to bf16.
DEVICE u32 pack_halves(Dtype dtype, float low, float high) {
    u32 pair;
    if (dtype == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// a − b for two bf16 each. Ampere has only the multiply-add.
DEVICE u32 subtract_bf16(u32 a, u32 b) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80));
    return a;
}

#define FLOAT_MMA(shape, types)                                        \
    asm("mma.sync.aligned." shape ".row.col.f32." types                \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, " \
        "%2, %3};"                                                     \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d [16, 8] += a [16, 32 bytes] · b [8, 32 bytes]ᵀ. Of an F32 it sees only the upper 19 bits.
template <Dtype FORMAT>
DEVICE void mma_float(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (FORMAT == F32) FLOAT_MMA("m16n8k8", "tf32.tf32");
    else if constexpr (FORMAT == F16) FLOAT_MMA("m16n8k16", "f16.f16");
    else FLOAT_MMA("m16n8k16", "bf16.bf16");
}

#if HAS_WGMMA

// As `fence_register`, for a sum.
DEVICE void fence_accumulator(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

#define FOUR_SUMS(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define SIXTEEN_SUMS(i) FOUR_SUMS(i), FOUR_SUMS(i + 1), FOUR_SUMS(i + 2), FOUR_SUMS(i + 3)
#define SIXTY_FOUR_SUMS(i) SIXTEEN_SUMS(i), SIXTEEN_SUMS(i + 4), SIXTEEN_SUMS(i + 8), SIXTEEN_SUMS(i + 12)
#define FIRST_OPERANDS                                                                 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LATER_OPERANDS                                                                             \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "             \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "             \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_128(types)                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." types " {" FIRST_OPERANDS \
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"                              \
                 : SIXTY_FOUR_SUMS(0)                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define WGMMA_256(types)                                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." types " {" FIRST_OPERANDS ", " LATER_OPERANDS \
                 "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 0;"                                             \
                 : SIXTY_FOUR_SUMS(0), SIXTY_FOUR_SUMS(16)                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// As mma_float for a warpgroup and 16 or 32 eights of rows, which `b` describes in shared memory.
template <Dtype FORMAT, u32 EIGHTS>
DEVICE void wgmma_float(float (&d)[EIGHTS][4], const u32 (&a)[4], u64 b) {
    if constexpr (EIGHTS == 16 && FORMAT == F16) WGMMA_128("f16.f16");
    else if constexpr (EIGHTS == 16) WGMMA_128("bf16.bf16");
    else if constexpr (FORMAT == F16) WGMMA_256("f16.f16");
    else WGMMA_256("bf16.bf16");
}

// These set the registers of each thread of a warpgroup.
template <u32 REGISTERS>
DEVICE void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <u32 REGISTERS>
DEVICE void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// As tma_load, for the box of a two-dimensional array that starts at element `x` of line `y`, and has so many bytes.
DEVICE void tma_load_2d(u32 shared, const TensorMap& map, u32 x, u32 y, u32 bytes, u32 barrier, bool is_issuer) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %6, 0;"
        "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%5], %4;"
        "@p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%5]; "
        "}" ::"r"(shared),
        "l"(&map), "r"(x), "r"(y), "r"(bytes), "r"(barrier), "r"(u32(is_issuer))
        : "memory");
}

#endif
