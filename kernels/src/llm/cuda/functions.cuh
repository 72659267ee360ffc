// The functions of one number, as `Function` in `llm/op.rs`.
#pragma once
#include "floats.cuh"

enum Function : u32 { SILU, GELU, GELU_TANH, SIGMOID, CLAMP, SOFT_CAP, SCALE };

constexpr float ROOT_8_OVER_PI = 1.5957691216f, GELU_CUBIC = 0.044715f;

// GELU's tanh approximation is x times the sigmoid of this.
DEVICE float gelu_argument(float x) { return ROOT_8_OVER_PI * (x + GELU_CUBIC * x * x * x); }

DEVICE float apply(Function function, float parameter, float x) {
    constexpr float ROOT_HALF = 0.7071067812f;
    switch (function) {
        case SILU:
            return x * sigmoid(x);
        case GELU:
            return 0.5f * x * (1.0f + erff(x * ROOT_HALF));
        case GELU_TANH:
            return x * sigmoid(gelu_argument(x));
        case SIGMOID:
            return sigmoid(x);
        case CLAMP:
            return x < -parameter ? -parameter : x > parameter ? parameter : x;
        case SOFT_CAP:
            return parameter * tanhf(x / parameter);
        default:
            return x * parameter;
    }
}

DEVICE float softplus(float x) { return max(x, 0.0f) + log1pf(expf(-fabsf(x))); }
