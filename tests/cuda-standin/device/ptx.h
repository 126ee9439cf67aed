// Inline PTX. translate.py turns `asm("a.b.c %0, %1;" ...)` into `standin::ptx::a_b_c(x, y)`.
#pragma once

#include "../abi.h"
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

[[gnu::no_sanitize("thread")]] inline void mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32(
    float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
    unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {
    Fragments own = {{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};
    warp_op(WarpOp::Mma, ~0u, reinterpret_cast<Bits>(&own), 0);
    d0 = own.sums[0], d1 = own.sums[1], d2 = own.sums[2], d3 = own.sums[3];
}

}  // namespace standin::ptx
