// The residual add and the norms before a GEMM of many rows.
#include "add_norm.cuh"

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
