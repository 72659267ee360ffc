// Conversions between f32 and the bits of an f16, in PTX because NVRTC has no cuda_fp16.h.
#pragma once
#include "types.cuh"

DEVICE float from_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short to_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
