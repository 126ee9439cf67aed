// What the elementwise ops mean for one number, with the same bits as on the CPU.

DEVICE float absolute(float x) { return fabsf(x); }
DEVICE double absolute(double x) { return fabs(x); }
DEVICE float root(float x) { return sqrtf(x); }
DEVICE double root(double x) { return sqrt(x); }
DEVICE float nearest(float x) { return rintf(x); }
DEVICE double nearest(double x) { return rint(x); }
DEVICE float downward(float x) { return floorf(x); }
DEVICE double downward(double x) { return floor(x); }

template <class T>
DEVICE bool is_finite(T x) {
    return absolute(x) < (T)__uint_as_float(INFINITE_BITS);
}

template <class T>
DEVICE T sign_of(T x) {
    return x > 0 ? (T)1 : x < 0 ? (T)-1 : x;
}

DEVICE double power_of_two(i64 exponent) {
    return __longlong_as_double((exponent + 1023) << 52);
}

// This and the next take the steps of cpu/powers.rs.
static __device__ __noinline__ double logarithm(double x) {
    if (!(x > 0 && is_finite(x))) return x > 0 ? x : __uint_as_float(x == 0 ? 0xff800000u : 0x7fc00000u);
    i64 lift = x < power_of_two(-1022) ? 64 : 0, bits = __double_as_longlong(x * power_of_two(lift));
    i64 exponent = (bits - __double_as_longlong(0.70710678118654752440)) >> 52;
    double near_one = __longlong_as_double(bits - exponent * (1ll << 52));
    double s = (near_one - 1) / (near_one + 1), series = 0;
    EACH(i, 11) series = series * (s * s) + 1.0 / (21 - 2 * i);
    return (double)(exponent - lift) + 2 * 1.44269504088896340736 * s * series;
}

static __device__ __noinline__ double exponential(double x) {
    if (x != x) return x;
    x = fmin(fmax(x, -1100.0), 1100.0);
    double whole = rint(x), t = (x - whole) * 0.69314718055994530942, series = 1;
    EACH(i, 13) series = 1 + series * t * (1.0 / (13 - i));
    i32 half = (i32)whole / 2;
    return series * power_of_two(half) * power_of_two((i32)whole - half);
}

// NaN must spread, or an overflow could go unseen.
template <class T>
DEVICE T minimum(T x, T y) {
    return x < y || x != x ? x : y;
}

template <class T>
DEVICE T maximum(T x, T y) {
    return x > y || x != x ? x : y;
}

// A row for each op, with the name and in the order of plan/elementwise.rs.
#define UNARY_OPS(OP) \
    OP(Negate, -x) \
    OP(Abs, absolute(x)) \
    OP(Sign, sign_of(x)) \
    OP(Sqrt, root(x)) \
    OP(Round, nearest(x)) \
    OP(Floor, downward(x)) \
    OP(IsFinite, is_finite(x)) \
    OP(Log2, logarithm(x)) \
    OP(Exp2, exponential(x))

#define BINARY_OPS(OP) \
    OP(Add, x + y) \
    OP(Subtract, x - y) \
    OP(Multiply, x * y) \
    OP(Divide, x / y) \
    OP(Min, minimum(x, y)) \
    OP(Max, maximum(x, y)) \
    OP(Less, x < y) \
    OP(LessOrEqual, x <= y) \
    OP(Equal, x == y) \
    OP(NotEqual, x != y)

// Generated kernels and the interpreter both call these.
#define UNARY_FUNCTION(name, value) template <class T> DEVICE T apply_##name(T x) { return value; }
#define BINARY_FUNCTION(name, value) template <class T> DEVICE T apply_##name(T x, T y) { return value; }
UNARY_OPS(UNARY_FUNCTION)
BINARY_OPS(BINARY_FUNCTION)
