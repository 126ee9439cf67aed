// Converts between stored bits and numbers. `T` is float or double.

// The dtypes, then two that only the backend's own working memory has.
enum Format : u8 { F32, F16, BF16, I32, I64, I8, U8, F8E4M3, F8E5M2, U16, F64 };

constexpr u32 INFINITE_BITS = 0x7f800000u;

// As integers, these order magnitudes, with NaN on top.
DEVICE u32 magnitude(float value) {
    return __float_as_uint(value) & 0x7fffffffu;
}

DEVICE float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE u16 to_bf16(float value) {
#if __CUDA_ARCH__ >= 800
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// The 8-bit floats, as in dtype/fp8.rs.
struct Fp8 {
    u32 dropped, largest, rebias;
    // The float whose last bit is worth as much as that of a subnormal.
    float subnormals;

    DEVICE Fp8(Format format)
        : dropped(format == F8E4M3 ? 20 : 21), largest(format == F8E4M3 ? 0x7e : 0x7b),
          rebias((format == F8E4M3 ? 120u : 112u) << 23), subnormals(__uint_as_float(rebias + ((1 + dropped) << 23))) {}

    DEVICE u8 encode(float value) const {
        u32 bits = magnitude(value);
        u32 subnormal = __float_as_uint(fabsf(value) + subnormals) - __float_as_uint(subnormals);
        u32 normal = (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1) - rebias) >> dropped;
        u32 code = bits >= INFINITE_BITS ? 0x7f : bits >= rebias + (1u << 23) ? min(normal, largest) : subnormal;
        return code | (__float_as_uint(value) >> 24 & 0x80);
    }

    DEVICE float decode(u32 byte) const {
        u32 code = byte & 0x7f, normal = (code << dropped) + rebias;
        u32 subnormal = __float_as_uint(__uint_as_float(__float_as_uint(subnormals) + code) - subnormals);
        u32 bits = code > largest ? 0x7fc00000u : normal >= rebias + (1u << 23) ? normal : subnormal;
        return __uint_as_float(bits | (byte & 0x80) << 24);
    }
};

template <class Integer, class T>
DEVICE Integer saturate(T value, Integer low, Integer high) {
    if (value != value) return 0;
    return value <= (T)low ? low : value >= (T)high ? high : (Integer)value;
}

// The conversion saturates, and takes NaN to 0.
template <>
DEVICE i32 saturate(float value, i32 low, i32 high) {
    return min(max(__float2int_rz(value), low), high);
}

// Each of these tests the format once for all N elements. Floats never meet the formats that
// they can't hold exactly.

template <class T, u32 N>
DEVICE void decode(Format format, const u8 (&bits)[N], T (&values)[N]) {
    if (format == F8E4M3 || format == F8E5M2) {
        EACH(i, N) values[i] = Fp8(format).decode(bits[i]);
        return;
    }
    i32 sign = format == I8 ? 0x80 : 0;
    EACH(i, N) values[i] = (T)((bits[i] ^ sign) - sign);
}

template <class T, u32 N>
DEVICE void decode(Format format, const u16 (&bits)[N], T (&values)[N]) {
    if (format == F16) {
        EACH(i, N) values[i] = from_f16(bits[i]);
    } else if (format == BF16) {
        EACH(i, N) values[i] = __uint_as_float((u32)bits[i] << 16);
    } else {
        EACH(i, N) values[i] = (T)bits[i];
    }
}

template <class T, u32 N>
DEVICE void decode(Format format, const u32 (&bits)[N], T (&values)[N]) {
    if (sizeof(T) == 4 || format == F32) {
        EACH(i, N) values[i] = __uint_as_float(bits[i]);
    } else {
        EACH(i, N) values[i] = (T)(i32)bits[i];
    }
}

template <u32 N>
DEVICE void decode(Format format, const u64 (&bits)[N], double (&values)[N]) {
    EACH(i, N) values[i] = format == F64 ? __longlong_as_double(bits[i]) : (double)(i64)bits[i];
}

template <class T, u32 N>
DEVICE void encode(Format format, const T (&values)[N], u8 (&bits)[N]) {
    if (format == F8E4M3 || format == F8E5M2) {
        EACH(i, N) bits[i] = Fp8(format).encode((float)values[i]);
        return;
    }
    i32 low = format == I8 ? -0x80 : 0;
    EACH(i, N) bits[i] = (u8)saturate<i32>(values[i], low, low + 0xff);
}

// Narrow floats are rounded by way of float, as on the CPU.
template <class T, u32 N>
DEVICE void encode(Format format, const T (&values)[N], u16 (&bits)[N]) {
    if (format == F16) {
        EACH(i, N) bits[i] = to_f16((float)values[i]);
    } else if (format == BF16) {
        EACH(i, N) bits[i] = to_bf16((float)values[i]);
    } else {
        EACH(i, N) bits[i] = (u16)saturate<i32>(values[i], 0, 0xffff);
    }
}

DEVICE i32 to_i32(double value) {
    return saturate<i32>(value, -0x7fffffff - 1, 0x7fffffff);
}

DEVICE i64 to_i64(double value) {
    return saturate<i64>(value, -0x7fffffffffffffffll - 1, 0x7fffffffffffffffll);
}

template <class T, u32 N>
DEVICE void encode(Format format, const T (&values)[N], u32 (&bits)[N]) {
    if (sizeof(T) == 4 || format == F32) {
        EACH(i, N) bits[i] = __float_as_uint((float)values[i]);
    } else {
        EACH(i, N) bits[i] = (u32)to_i32(values[i]);
    }
}

template <u32 N>
DEVICE void encode(Format format, const double (&values)[N], u64 (&bits)[N]) {
    EACH(i, N) bits[i] = format == F64 ? __double_as_longlong(values[i]) : to_i64(values[i]);
}

// Calls `visit` with a zero of the unsigned type that holds the format's bits.
template <class T, class Visit>
DEVICE void with_bits(Format format, Visit visit) {
    if (format == F32 || format == I32) {
        visit(u32());
    } else if (format == F16 || format == BF16 || format == U16) {
        visit(u16());
    } else if (format == I8 || format == U8 || format == F8E4M3 || format == F8E5M2) {
        visit(u8());
    } else if constexpr (sizeof(T) == 8) {
        visit(u64());
    }
}
