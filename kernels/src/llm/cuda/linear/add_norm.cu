// The residual add and the norms before a GEMM of many rows.
#include "add_norm.cuh"
#include "noise.cuh"

// A block has one row.
template <bool IS_SPLIT_K>
DEVICE void add_norm_one_row(const AddNorm& add_norm, const OutputRows& operand) {
    pdl_launch_dependents();
    const AddNormRow add_norm_row(add_norm);
    pdl_wait();
    add_norm_row.run<IS_SPLIT_K>(blockIdx.x, operand, true);
}

SHARING_KERNEL(THREADS, BLOCKS) add_norm_rows(AddNorm add_norm, OutputRows operand) {
    add_norm_one_row<false>(add_norm, operand);
}

SHARING_KERNEL(THREADS, BLOCKS) add_norm_split_k(AddNorm add_norm, OutputRows operand) {
    add_norm_one_row<true>(add_norm, operand);
}

// In tuning it also gives each row's projection, as `project_noise.cu` does for other operands.
SHARING_KERNEL(THREADS, BLOCKS)
add_norm_project(AddNorm add_norm, OutputRows operand, float* projections, Pass pass, InputNoise b) {
    __shared__ float warp_sums[THREADS / 32];
    pdl_launch_dependents();
    const AddNormRow add_norm_row(add_norm);
    const RowNoise noise = pass.noise[blockIdx.x];
    pdl_wait();
    float sum = 0;
    add_norm_row.run<false>(blockIdx.x, operand, true, [&](u32 column, float4 vector) {
        if (column >= operand.width) return;
        const u64 bits = split_mix(noise.stream + b.key, column / 8);
        sum = add_projection(sum, InputNoise::biased(u32(bits >> (column % 8 * 8)), b.direction[column / 4]), vector);
    });
    sum = warp_sum(sum);
    if (lane() == 0) warp_sums[warp()] = sum;
    __syncthreads();
    if (threadIdx.x > 0) return;
#pragma unroll
    for (u32 i = 1; i < THREADS / 32; ++i) sum += warp_sums[i];
    projections[blockIdx.x] = noise.amplitude * sum;
}
