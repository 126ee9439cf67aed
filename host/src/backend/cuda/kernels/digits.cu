// Counts the digits of magnitudes, for top-k. The first digit has 11 bits, and the other two 10.

constexpr u32 DIGITS = 3;
constexpr u32 DIGIT_BITS = 10;
constexpr u32 BINS = 2 << DIGIT_BITS;

// All NaNs are equal here.
DEVICE u32 rank_of(float value) {
    return smaller(magnitude(value), INFINITE_BITS + 1);
}

DEVICE u32 digit_shift(u32 digit) {
    return (DIGITS - 1 - digit) * DIGIT_BITS;
}

DEVICE u32 bins_of(u32 digit) {
    return digit == 0 ? BINS : BINS / 2;
}

// A block's counts of one digit, in shared memory.
struct Bins {
    u32 counts[BINS];

    DEVICE void clear() {
        EACH(i, BINS / THREADS) counts[i * THREADS + threadIdx.x] = 0;
        __syncthreads();
    }

    DEVICE void count(u32 bin) { atomicAdd(&counts[bin], 1u); }

    DEVICE void add_to(u64* histogram) {
        __syncthreads();
        EACH(i, BINS / THREADS) {
            u32 bin = i * THREADS + threadIdx.x;
            if (counts[bin] != 0) atomicAdd(&histogram[bin], (u64)counts[bin]);
        }
    }
};
