// A function of one number, as a fused kernel is given it.
#pragma once
#include "functions.cuh"
#include "operands.cuh"

struct Activation {
    Function function;
    float parameter;

    DEVICE float operator()(float x) const { return apply(function, parameter, x); }

    // The commonest ones are chosen once for all four, so that their chains of latency overlap.
    DEVICE float4 operator()(float4 x) const {
        const auto each = [&](Function known) -> float4 {
            return {apply(known, parameter, x.x), apply(known, parameter, x.y), apply(known, parameter, x.z),
                    apply(known, parameter, x.w)};
        };
        if (function == SCALE) return each(SCALE);
        if (function == SILU) return each(SILU);
        if (function == GELU_TANH) return each(GELU_TANH);
        return each(function);
    }
};
