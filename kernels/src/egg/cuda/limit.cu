// Measures the tensor cores' peak: it runs nothing but int8 `mma`s, on random operands that are already in place.
#include "noise.cuh"
#include "ptx.cuh"

constexpr int THREADS = 512;

// In a round, each warp does four K steps of a 16 × 128 tile. `operands` has 4 KiB.
KERNEL(THREADS) mma_peak(int* result, const u8* operands, u32 rounds) {
    u32 a[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) a[word] = noise_values(u32(noise_bits(word, threadIdx.x, 0)));
    int sums[64] = {};
#if HAS_WGMMA
    if (threadIdx.x < 256) cp_async(shared_base() + 16 * threadIdx.x, operands + 16 * threadIdx.x);
    cp_async_commit();
    cp_async_wait_fenced<0>();
    __syncthreads();
#pragma unroll
    for (int& sum : sums) fence_register(sum);
    for (u32 round = 0; round < rounds; ++round) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) wgmma_int8(sums, a, wgmma_descriptor(shared_base()), true);
        wgmma_commit();
        wgmma_wait<0>();
    }
#pragma unroll
    for (int& sum : sums) fence_register(sum);
#else
    u32 b[17];
#pragma unroll
    for (int i = 0; i < 17; ++i) b[i] = reinterpret_cast<const u32*>(operands)[32 * i + lane()];
    for (u32 round = 0; round < rounds; ++round) {
#pragma unroll
        for (int i = 0; i < 64; ++i) mma_int8(sums + 4 * (i % 16), a, b[i % 16], b[i % 16 + 1]);
    }
#endif
    // The result is written only so that the compiler keeps the work.
    int mixed = 0;
#pragma unroll
    for (int sum : sums) mixed ^= sum;
    atomicAdd(result, mixed);
}
