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

// NaN must spread, or an overflow could go unseen.
template <class T>
DEVICE T minimum(T x, T y) {
    return x < y || x != x ? x : y;
}

template <class T>
DEVICE T maximum(T x, T y) {
    return x > y || x != x ? x : y;
}
