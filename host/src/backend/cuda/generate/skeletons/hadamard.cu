// The sums of a Hadamard transform, on rows of 2 to the power ROUNDS that lie as in lines.cu. From the
// lowest up, a column's bits choose the element of a quad, the thread, and the quad.

template <u32 DISTANCE>
DEVICE void pair_lanes(float (&values)[LANES]) {
    EACH(e, LANES) {
        if (e & DISTANCE) continue;
        float x = values[e], y = values[e | DISTANCE];
        values[e] = x + y, values[e | DISTANCE] = x - y;
    }
}

DEVICE void pair_threads(float (&values)[LANES], u32 distance) {
    float sign = threadIdx.x & distance ? -1 : 1;
    EACH(e, LANES) values[e] = fmaf(sign, values[e], __shfl_xor_sync(WHOLE_WARP, values[e], distance));
}

DEVICE void pair_warps(float (&values)[LANES], u32 distance) {
    __shared__ Four<float> quads[QUADS][THREADS];
    float sign = threadIdx.x & distance ? -1 : 1;
    EACH(i, QUADS) quads[i][threadIdx.x] = {{values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]}};
    __syncthreads();
    EACH(i, QUADS) {
        Four<float> other = quads[i][threadIdx.x ^ distance];
        EACH(j, 4) values[4 * i + j] = fmaf(sign, values[4 * i + j], other.at[j]);
    }
    __syncthreads();
}

template <u32 ROUNDS>
DEVICE void hadamard(float (&values)[LANES]) {
    // A row has two threads at least.
    constexpr u32 THREAD_BITS = ROUNDS > 4 ? ROUNDS - 4 : 1;
    pair_lanes<1>(values);
    if constexpr (ROUNDS > 1) pair_lanes<2>(values);
    if constexpr (ROUNDS > 2) EACH(bit, THREAD_BITS < 5 ? THREAD_BITS : 5) pair_threads(values, 1u << bit);
    if constexpr (THREAD_BITS > 5) EACH(bit, THREAD_BITS - 5) pair_warps(values, WARP << bit);
    if constexpr (ROUNDS > 3) pair_lanes<4>(values);
    if constexpr (ROUNDS > 4) pair_lanes<8>(values);
}
