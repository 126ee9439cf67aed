// Sums over a warp's or a block's threads, in a fixed order.

template <class T>
struct Scan {
    T before, total;
};

// Sums `value` over the lanes before this one, and over the warp.
template <class T>
DEVICE Scan<T> scan_warp(T value) {
    T through = value;
    EACH(step, 5) {
        T earlier = __shfl_up_sync(WHOLE_WARP, through, 1u << step);
        if (threadIdx.x % WARP >= 1u << step) through += earlier;
    }
    return {through - value, __shfl_sync(WHOLE_WARP, through, WARP - 1)};
}

template <class T>
DEVICE Scan<T> scan_block(T value) {
    __shared__ T warp_sums[WARPS];
    Scan<T> own = scan_warp(value), scan = {own.before, 0};
    if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = own.total;
    __syncthreads();
    EACH(warp, WARPS) {
        scan.before += warp < threadIdx.x / WARP ? warp_sums[warp] : 0;
        scan.total += warp_sums[warp];
    }
    __syncthreads();
    return scan;
}

// Lane l gets the warp's total of `values[l % N]`, in about N shuffles and not 5 N.
template <class T, u32 N>
DEVICE T warp_totals(T (&values)[N]) {
#pragma unroll
    for (u32 half = N / 2; half > 0; half /= 2) {
        bool is_upper = threadIdx.x & half;
        EACH(i, (N + 1) / 2) {
            if (i >= half) continue;
            T kept = is_upper ? values[i + half] : values[i];
            T sent = is_upper ? values[i] : values[i + half];
            values[i] = kept + __shfl_xor_sync(WHOLE_WARP, sent, half);
        }
    }
#pragma unroll
    for (u32 distance = N; distance < WARP; distance *= 2) {
        values[0] += __shfl_xor_sync(WHOLE_WARP, values[0], distance);
    }
    return values[0];
}
