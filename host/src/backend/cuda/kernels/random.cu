// The generator of host/src/random.rs.

DEVICE u64 random_bits(u64 stream, u64 index) {
    u64 z = stream + (index + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return z ^ z >> 31;
}

DEVICE float random_unit(u64 bits) {
    return (float)(u32)(bits >> 40) * 0x1p-24f;
}

DEVICE float random_normal(u64 bits) {
    float radius = sqrtf(-2.0f * logf(1.0f - random_unit(bits)));
    return radius * cosf(6.28318530717958647692f * random_unit(bits << 24));
}

enum Distribution : u8 { UNIFORM, NORMAL, INTEGERS, DITHER, SIGNS };

struct RandomJob {
    Tensor target;
    u64 len, stream;
    // For floats.
    double offset, factor;
    // For integers. The first position of a dither or of signs is `low`.
    i64 low;
    u64 count;
    Distribution distribution;
};
static_assert(sizeof(RandomJob) == 112, "as in random.rs");

KERNEL(fill_random, RandomJob, THREADS) {
    u64 start = (u64)block * THREADS * LANES, end = smaller<u64>(job.len, start + THREADS * LANES);
#pragma unroll 1
    for (u64 index = start + threadIdx.x; index < end; index += THREADS) {
        u64 bits = random_bits(job.stream, index);
        double value;
        if (job.distribution == INTEGERS) {
            value = (double)(i64)(job.low + __umul64hi(bits, job.count));
        } else if (job.distribution == DITHER) {
            value = dither(job.stream, job.low + index);
        } else if (job.distribution == SIGNS) {
            value = random_sign(job.stream, job.low + index);
        } else if (job.distribution == NORMAL) {
            value = job.offset + job.factor * random_normal(bits);
        } else {
            value = job.offset + job.factor * random_unit(bits);
        }
        set(job.target, control, index, value);
    }
}
