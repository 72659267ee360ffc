// The kernels' half.cuh in plain C++.
#pragma once

inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
