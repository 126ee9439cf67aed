// 16-bit floats, rounded to nearest even. A NaN becomes the GPU's one NaN.
#pragma once

namespace standin {

inline float from_f16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline float from_bf16(unsigned short x) { return __builtin_bit_cast(float, unsigned(x) << 16); }

inline unsigned short to_f16(float x) {
    return x != x ? 0x7fff : __builtin_bit_cast(unsigned short, _Float16(x));
}

inline unsigned short to_bf16(float x) {
    unsigned bits = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace standin
