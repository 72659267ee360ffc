// The work on a row between two products, by one block of THREADS. Each part may be missing:
//
//     kept = (inner(x) + residual) · scale
//     operand = outer(kept)
#pragma once
#include "operands.cuh"
#include "pass.cuh"

struct Blend {
    Source x;
    const float* residual;
    float* kept;
    const Pick* picks;  // if not null, the rows to take
    Norm inner, outer;
    float scale;
    u32 parts, rows;  // x is the sum of so many sets of so many rows
};

// Holds a row in registers, FOURS fours to a thread, so that all its loads are in flight at once. A row with a norm or
// a residual must fit, and have a multiple of 4 numbers.
class Blender {
    const Blend& blend;
    float4 inner_gain[FOURS], outer_gain[FOURS];

    DEVICE static u32 column(int four) { return 4 * (four * THREADS + threadIdx.x); }

    DEVICE bool has(int four) const { return column(four) < blend.x.width; }

    template <int BOARD>
    DEVICE void normalise(float4 (&row)[FOURS], const Norm& norm, const float4 (&gain)[FOURS]) const {
        __shared__ float board[THREADS / 32];
        if (!norm.gain) return;
        float squares = 0;
#pragma unroll
        for (int i = 0; i < FOURS; ++i) squares += dot(row[i], row[i]);
        squares = warp_sum(squares);
        if (lane() == 0) board[warp()] = squares;
        __syncthreads();
        squares = 0;
#pragma unroll
        for (int i = 0; i < THREADS / 32; ++i) squares += board[i];
        const float factor = norm.factor(squares, blend.x.width);
#pragma unroll
        for (int i = 0; i < FOURS; ++i) row[i] = row[i] * factor * gain[i];
    }

    DEVICE void add_later_parts(float4 (&row)[FOURS], u32 from) const {
        constexpr u32 AT_ONCE = (8 + FOURS - 1) / FOURS;
#pragma unroll 1
        for (u32 first = 1; first < blend.parts; first += AT_ONCE) {
            float4 parts[AT_ONCE * FOURS];
#pragma unroll
            for (u32 i = 0; i < AT_ONCE * FOURS; ++i) {
                const u32 part = first + i / FOURS;
                const float* at = blend.x.row(part * blend.rows + from) + column(i % FOURS);
                parts[i] = part < blend.parts && has(i % FOURS) ? fresh4(at) : float4{};
            }
#pragma unroll
            for (u32 i = 0; i < AT_ONCE * FOURS; ++i) row[i % FOURS] = row[i % FOURS] + parts[i];
        }
    }

public:
    // Reads only constants.
    DEVICE explicit Blender(const Blend& blend) : blend(blend) {
#pragma unroll
        for (int i = 0; i < FOURS; ++i) {
            inner_gain[i] = blend.inner.gain && has(i) ? load4(blend.inner.gain + column(i)) : float4{};
            outer_gain[i] = blend.outer.gain && has(i) ? load4(blend.outer.gain + column(i)) : float4{};
        }
    }

    // Makes row `index` of the operand, and of `kept` if this block `keeps`. Once for each block.
    template <bool HAS_PARTS>
    DEVICE void run(u32 index, const Sink& operand, bool keeps) const {
        const u32 from = blend.picks ? blend.picks[index].row : index, width = blend.x.width;
        if (!blend.residual && !blend.outer.gain) {
#pragma unroll 2
            for (u32 at = column(0); at < width; at += 4 * THREADS) operand.put(index, at, blend.x.four(from, at));
            return;
        }
        float4 row[FOURS], residual[FOURS];
#pragma unroll
        for (int i = 0; i < FOURS; ++i) {
            row[i] = has(i) ? fresh4(blend.x.row(from) + column(i)) : float4{};
            residual[i] = blend.residual && has(i) ? fresh4(blend.residual + u64(from) * width + column(i)) : float4{};
        }
        if (HAS_PARTS) add_later_parts(row, from);
        normalise<0>(row, blend.inner, inner_gain);
#pragma unroll
        for (int i = 0; i < FOURS; ++i) {
            row[i] = (row[i] + residual[i]) * blend.scale;
            if (keeps && blend.kept && has(i))
                *reinterpret_cast<float4*>(blend.kept + u64(from) * width + column(i)) = row[i];
        }
        normalise<1>(row, blend.outer, outer_gain);
#pragma unroll
        for (int i = 0; i < FOURS; ++i) operand.put(index, column(i), row[i]);
    }
};
