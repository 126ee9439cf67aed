// Inline PTX. translate.py turns `asm("a.b.c %0, %1;" ...)` into `standin::ptx::a_b_c(x, y)`.
#pragma once

#include "../halves.h"

namespace standin::ptx {

inline void cvt_f32_f16(float& to, unsigned short x) { to = from_f16(x); }
inline void cvt_f32_bf16(float& to, unsigned short x) { to = from_bf16(x); }
inline void cvt_rn_f16_f32(unsigned short& to, float x) { to = to_f16(x); }
inline void cvt_rn_bf16_f32(unsigned short& to, float x) { to = to_bf16(x); }

inline void cvt_rn_f16x2_f32(unsigned& to, float high, float low) {
    to = unsigned(to_f16(high)) << 16 | to_f16(low);
}

inline void cvt_rn_bf16x2_f32(unsigned& to, float high, float low) {
    to = unsigned(to_bf16(high)) << 16 | to_bf16(low);
}

// These spread NaN, and put -0 below 0.
inline void max_NaN_f32(float& to, float x, float y) {
    to = x != x || x > y || (x == y && __builtin_signbit(y)) ? x : y;
}
inline void min_NaN_f32(float& to, float x, float y) {
    to = x != x || x < y || (x == y && __builtin_signbit(x)) ? x : y;
}

}  // namespace standin::ptx
