// The residual add and the RMS norms between two linear layers, on one row, by one block of THREADS. Each part may be
// missing:
//
//     new_residual = (branch_norm(x) + residual) · scale
//     operand = output_norm(new_residual)
#pragma once
#include "operands.cuh"
#include "pass.cuh"

struct AddNorm {
    InputRows x;
    const float* residual;
    float* new_residual;
    const LogitsRow* logits_rows;  // if not null, the rows to take
    Norm branch_norm, output_norm;
    float scale;
    u32 k_splits, rows;  // under split-K, x is the sum of `k_splits` sets of so many rows
};

struct IgnoreVectors {
    DEVICE void operator()(u32, float4) const {}
};

// Holds a row in registers, VECTORS vectors to a thread, so that all its loads are in flight at once. A row with a norm
// or a residual must fit, and have a multiple of 4 numbers.
class AddNormRow {
    const AddNorm& add_norm;
    float4 branch_gain[VECTORS], output_gain[VECTORS];

    DEVICE static u32 column(int vector) { return 4 * (vector * THREADS + threadIdx.x); }

    DEVICE bool has(int vector) const { return column(vector) < add_norm.x.width; }

    template <int SCRATCH>
    DEVICE void normalise(float4 (&row)[VECTORS], const Norm& norm, const float4 (&gain)[VECTORS]) const {
        __shared__ float scratch[THREADS / 32];
        if (!norm.gain) return;
        float squares = 0;
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) squares += dot(row[i], row[i]);
        squares = warp_sum(squares);
        if (lane() == 0) scratch[warp()] = squares;
        __syncthreads();
        squares = 0;
#pragma unroll
        for (int i = 0; i < THREADS / 32; ++i) squares += scratch[i];
        const float factor = norm.factor(squares, add_norm.x.width);
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) row[i] = row[i] * factor * gain[i];
    }

    DEVICE void add_later_splits(float4 (&row)[VECTORS], u32 from) const {
        constexpr u32 AT_ONCE = (8 + VECTORS - 1) / VECTORS;
#pragma unroll 1
        for (u32 first = 1; first < add_norm.k_splits; first += AT_ONCE) {
            float4 k_splits[AT_ONCE * VECTORS];
#pragma unroll
            for (u32 i = 0; i < AT_ONCE * VECTORS; ++i) {
                const u32 k_split = first + i / VECTORS;
                const float* at = add_norm.x.row(k_split * add_norm.rows + from) + column(i % VECTORS);
                k_splits[i] = k_split < add_norm.k_splits && has(i % VECTORS) ? load_activation4(at) : float4{};
            }
#pragma unroll
            for (u32 i = 0; i < AT_ONCE * VECTORS; ++i) row[i % VECTORS] = row[i % VECTORS] + k_splits[i];
        }
    }

public:
    // Reads only constants.
    DEVICE explicit AddNormRow(const AddNorm& add_norm) : add_norm(add_norm) {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            branch_gain[i] =
                add_norm.branch_norm.gain && has(i) ? load4(add_norm.branch_norm.gain + column(i)) : float4{};
            output_gain[i] =
                add_norm.output_norm.gain && has(i) ? load4(add_norm.output_norm.gain + column(i)) : float4{};
        }
    }

    // Makes row `index` of the operand, and of `new_residual` if this block `writes_residual`. Once for each block.
    // It shows `on_vector` each of the thread's vectors of the operand, after its column.
    template <bool IS_SPLIT_K, class OnVector = IgnoreVectors>
    DEVICE void run(u32 index, const OutputRows& operand, bool writes_residual, OnVector on_vector = {}) const {
        const auto put = [&](u32 at, float4 vector) { operand.put(index, at, vector), on_vector(at, vector); };
        const u32 from = add_norm.logits_rows ? add_norm.logits_rows[index].row : index, width = add_norm.x.width;
        if (!add_norm.residual && !add_norm.output_norm.gain) {
#pragma unroll 2
            for (u32 at = column(0); at < width; at += 4 * THREADS) put(at, add_norm.x.vector(from, at));
            return;
        }
        float4 row[VECTORS], residual[VECTORS];
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            row[i] = has(i) ? load_activation4(add_norm.x.row(from) + column(i)) : float4{};
            residual[i] = add_norm.residual && has(i)
                              ? load_activation4(add_norm.residual + u64(from) * width + column(i))
                              : float4{};
        }
        if (IS_SPLIT_K) add_later_splits(row, from);
        normalise<0>(row, add_norm.branch_norm, branch_gain);
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            row[i] = (row[i] + residual[i]) * add_norm.scale;
            if (writes_residual && add_norm.new_residual && has(i))
                *reinterpret_cast<float4*>(add_norm.new_residual + u64(from) * width + column(i)) = row[i];
        }
        normalise<1>(row, add_norm.output_norm, output_gain);
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) put(column(i), row[i]);
    }
};
