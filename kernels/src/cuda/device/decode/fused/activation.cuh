// A function of one number, as a fused kernel is given it.
#pragma once
#include "functions.cuh"
#include "operands.cuh"

constexpr float LOG2_E = 1.4426950409f;

DEVICE float quick_sigmoid(float x) { return quick_reciprocal(1 + quick_exp2(-LOG2_E * x)); }

struct Activation {
    Function function;
    float parameter;

    // The common ones have no branch, so that the four chains of latency overlap.
    DEVICE float4 operator()(float4 x) const {
        const auto each = [&](auto of) -> float4 { return {of(x.x), of(x.y), of(x.z), of(x.w)}; };
        if (function == SCALE) return x * parameter;
        if (function == SILU) return x * each([](float x) { return quick_sigmoid(x); });
        if (function == SIGMOID) return each([](float x) { return quick_sigmoid(x); });
        if (function == GELU_TANH) return x * each([](float x) { return quick_sigmoid(gelu_argument(x)); });
        if (function == GELU) return each([](float x) { return apply(GELU, 0, x); });
        if (function == CLAMP) return each([&](float x) { return apply(CLAMP, parameter, x); });
        return each([&](float x) { return apply(SOFT_CAP, parameter, x); });
    }
};
