// A function of one number, as a fused kernel is given it.
#pragma once
#include "functions.cuh"
#include "operands.cuh"

constexpr float LOG2_E = 1.4426950409f;

DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }

struct Activation {
    Function function;
    float parameter;

    // The common ones have no branch within, so that all the chains of latency overlap.
    template <u32 COUNT>
    DEVICE void operator()(float4 (&vectors)[COUNT]) const {
        const auto each = [](float4 x, auto of) -> float4 { return {of(x.x), of(x.y), of(x.z), of(x.w)}; };
        const auto all = [&](auto of) {
#pragma unroll
            for (float4& vector : vectors) vector = each(vector, of);
        };
        if (function == SCALE) return all([&](float x) { return x * parameter; });
        if (function == SILU) return all([](float x) { return x * fast_sigmoid(x); });
        if (function == SIGMOID) return all([](float x) { return fast_sigmoid(x); });
        if (function == GELU_TANH) return all([](float x) { return x * fast_sigmoid(gelu_argument(x)); });
        // The others are long. The numbers pass by one copy of the code, since an index would take them from registers.
#pragma unroll 1
        for (u32 turn = 0; turn < 4 * COUNT; ++turn) {
            float next = apply(function, parameter, vectors[0].x);
#pragma unroll
            for (int i = COUNT - 1; i >= 0; --i) {
                const float4 old = vectors[i];
                vectors[i] = {old.y, old.z, old.w, next}, next = old.x;
            }
        }
    }

    DEVICE float4 operator()(float4 vector) const {
        float4 vectors[] = {vector};
        (*this)(vectors);
        return vectors[0];
    }
};
