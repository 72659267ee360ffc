// The half of a rank-1 perturbation that is a sum over a row: amplitude · b·x. It is for rows that attention or a
// gated GEMM makes. An add-and-norm projects its own.
#include "noise.cuh"
#include "operands.cuh"
#include "pass.cuh"

// A block has one eight of the tiled `operand`. A thread has one of its rows, and 8 numbers at a time, so a warp reads
// neighbouring core matrices.
SHARING_KERNEL(THREADS, 4) project_noise(float* projections, OutputRows operand, Pass pass, u32 rows, InputNoise b) {
    __shared__ float warp_sums[THREADS / 32][8];
    pdl_launch_dependents();
    const u32 row = 8 * blockIdx.x + threadIdx.x % 8;
    const RowNoise noise = pass.noise[min(row, rows - 1)];
    pdl_wait();
    float sum = 0;
#pragma unroll 4
    for (u32 word = threadIdx.x / 8; 8 * word < operand.width; word += THREADS / 8) {
        // Past the row's end, its padding is zeros.
        const float4 first = __ldcg(reinterpret_cast<const float4*>(operand.place(row, 8 * word)));
        float x[8] = {first.x, first.y, first.z, first.w};
        if (operand.dtype == F32) {
            const float4 second = __ldcg(reinterpret_cast<const float4*>(operand.place(row, 8 * word + 4)));
            x[4] = second.x, x[5] = second.y, x[6] = second.z, x[7] = second.w;
        } else {
#pragma unroll
            for (int i = 7; i >= 0; --i)
                x[i] = widen_half(operand.dtype, __float_as_uint(x[i / 2]) >> 16 * (i % 2) & 0xffff);
        }
        const u64 bits = split_mix(noise.stream + b.key, word);
        const uint2 direction = reinterpret_cast<const uint2*>(b.direction)[word];
        sum = add_projection(sum, InputNoise::biased(u32(bits), direction.x), {x[0], x[1], x[2], x[3]});
        sum = add_projection(sum, InputNoise::biased(u32(bits >> 32), direction.y), {x[4], x[5], x[6], x[7]});
    }
    sum += __shfl_xor_sync(ALL_LANES, sum, 8);
    sum += __shfl_xor_sync(ALL_LANES, sum, 16);
    if (lane() < 8) warp_sums[warp()][lane()] = sum;
    __syncthreads();
    if (threadIdx.x >= 8) return;
    float total = 0;
#pragma unroll
    for (u32 i = 0; i < THREADS / 32; ++i) total += warp_sums[i][threadIdx.x];
    projections[row] = noise.amplitude * total;
}
