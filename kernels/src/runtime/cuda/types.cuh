// Short names that every kernel uses. NVRTC has no standard headers.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)

constexpr u32 ALL_LANES = 0xffffffff;

DEVICE int lane() { return threadIdx.x % 32; }

DEVICE int warp() { return threadIdx.x / 32; }

// The low (half 0) or high (half 1) two bytes of each word, in turns: a₀ b₀ a₁ b₁.
DEVICE u32 interleaved(u32 a, u32 b, int half) { return __byte_perm(a, b, half ? 0x7362 : 0x5140); }

// Describes to wgmma a run of unswizzled 128-byte matrices, [eights of outputs][2 sides of inputs]. In units of 16
// bytes, it holds their shared address, the step to the other side, and the step to the next eight.
DEVICE u64 wgmma_descriptor(u32 shared) { return u64(shared / 16 % 16384) | u64(128 / 16) << 16 | u64(256 / 16) << 32; }

// Takes<decltype(kernel), A, B>::value tells whether a kernel's parameters are A and B, whatever is const. The host
// appends such an assertion for each kernel that it loads.
template <class Type>
struct Mutable {
    using type = Type;
};

template <class Type>
struct Mutable<const Type*> {
    using type = Type*;
};

template <class A, class B>
constexpr bool IS_SAME = false;

template <class A>
constexpr bool IS_SAME<A, A> = true;

template <class Kernel, class... Argument>
struct Takes;

template <class... Parameter, class... Argument>
struct Takes<void(Parameter...), Argument...> {
    static constexpr bool value = IS_SAME<void(typename Mutable<Parameter>::type...), void(Argument...)>;
};
