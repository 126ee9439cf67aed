// Arithmetic intrinsics. Approximate ones, such as __expf, are as exact as libm here.
#pragma once

namespace standin {

template <class T> struct Identity {
    using Type = T;
};
// A parameter of type T that takes no part in deducing T.
template <class T> using Same = typename Identity<T>::Type;

// A GPU's float-to-integer conversions saturate, and take NaN to 0.
template <class Integer> Integer saturate(double whole) {
    constexpr bool is_signed = Integer(-1) < 0;
    constexpr Integer least = is_signed ? Integer(1ull << (8 * sizeof(Integer) - 1)) : 0;
    constexpr Integer most = ~least;
    return whole != whole           ? 0
           : whole <= double(least) ? least
           : whole >= double(most)  ? most
                                    : Integer(whole);
}

}  // namespace standin

#define STANDIN_UNARY(name)                                          \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    inline double name(double x) { return __builtin_##name(x); }
#define STANDIN_BINARY(name)                                                     \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
STANDIN_UNARY(fabs)
STANDIN_UNARY(sqrt)
STANDIN_UNARY(floor)
STANDIN_UNARY(ceil)
STANDIN_UNARY(trunc)
STANDIN_UNARY(rint)
STANDIN_UNARY(nearbyint)
STANDIN_UNARY(round)
STANDIN_UNARY(exp)
STANDIN_UNARY(exp2)
STANDIN_UNARY(log)
STANDIN_UNARY(log2)
STANDIN_UNARY(sin)
STANDIN_UNARY(cos)
STANDIN_UNARY(tanh)
STANDIN_BINARY(fmin)
STANDIN_BINARY(fmax)
STANDIN_BINARY(copysign)
STANDIN_BINARY(pow)
STANDIN_BINARY(fmod)
#undef STANDIN_UNARY
#undef STANDIN_BINARY

inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float ldexpf(float x, int power) { return __builtin_ldexpf(x, power); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float sinpif(float x) { return sin(3.14159265358979323846 * x); }
inline float cospif(float x) { return cos(3.14159265358979323846 * x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __fdividef(float x, float y) { return x / y; }

inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dsub_rn(double x, double y) { return x - y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline double __ddiv_rn(double x, double y) { return x / y; }
inline double __dsqrt_rn(double x) { return sqrt(x); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }

template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

template <class X, class Y> auto min(X x, Y y) {
    using T = decltype(x + y);
    return T(x) < T(y) ? T(x) : T(y);
}
template <class X, class Y> auto max(X x, Y y) {
    using T = decltype(x + y);
    return T(x) > T(y) ? T(x) : T(y);
}
inline float min(float x, float y) { return fminf(x, y); }
inline float max(float x, float y) { return fmaxf(x, y); }
inline double min(double x, double y) { return fmin(x, y); }
inline double max(double x, double y) { return fmax(x, y); }
inline int abs(int x) { return __builtin_abs(x); }
inline long long llabs(long long x) { return __builtin_llabs(x); }

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

#define STANDIN_CONVERSIONS(name, Integer)                                                         \
    inline Integer __float2##name##_rn(float x) { return standin::saturate<Integer>(rintf(x)); }   \
    inline Integer __float2##name##_rz(float x) { return standin::saturate<Integer>(truncf(x)); }  \
    inline Integer __float2##name##_rd(float x) { return standin::saturate<Integer>(floorf(x)); }  \
    inline Integer __float2##name##_ru(float x) { return standin::saturate<Integer>(ceilf(x)); }   \
    inline Integer __double2##name##_rn(double x) { return standin::saturate<Integer>(rint(x)); }  \
    inline Integer __double2##name##_rz(double x) { return standin::saturate<Integer>(trunc(x)); } \
    inline float __##name##2float_rn(Integer x) { return float(x); }                               \
    inline double __##name##2double_rn(Integer x) { return double(x); }
STANDIN_CONVERSIONS(int, int)
STANDIN_CONVERSIONS(uint, unsigned)
STANDIN_CONVERSIONS(ll, long long)
STANDIN_CONVERSIONS(ull, unsigned long long)
#undef STANDIN_CONVERSIONS
inline float __double2float_rn(double x) { return float(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned x, unsigned y) { return 1ull * x * y >> 32; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
    return static_cast<unsigned __int128>(x) * y >> 64;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return (1ull * high << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (1ull * high << 32 | low) >> (shift & 31);
}
