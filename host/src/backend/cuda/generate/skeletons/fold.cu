// Sums and extremes, in an order that depends on shapes alone.

enum Merge { SUM, LEAST, GREATEST };

template <Merge MERGE, class T>
DEVICE T identity() {
    T infinity = __uint_as_float(INFINITE_BITS);
    return MERGE == SUM ? 0 : MERGE == LEAST ? infinity : -infinity;
}

template <Merge MERGE, class T>
DEVICE T merge(T total, T part) {
    if constexpr (MERGE == SUM) return total + part;
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == 4) {
        if constexpr (MERGE == LEAST) asm("min.NaN.f32 %0, %1, %2;" : "=f"(total) : "f"(total), "f"(part));
        if constexpr (MERGE == GREATEST) asm("max.NaN.f32 %0, %1, %2;" : "=f"(total) : "f"(total), "f"(part));
        return total;
    }
#endif
    // As those instructions do, this puts -0 below 0, so the order of the two never matters.
    bool is_first = total == part ? (__double_as_longlong(total) < 0) == (MERGE == LEAST)
                                  : total != total || (MERGE == LEAST ? total < part : total > part);
    return is_first ? total : part;
}

template <Merge MERGE, class T>
DEVICE T merge_quad(const Quads& quads, u32 i, const T (&values)[LANES], T total) {
    T with_quad = total;
    EACH(j, 4) if (HAS_FULL_QUADS || j < quads.count[i]) with_quad = merge<MERGE>(with_quad, values[4 * i + j]);
    return quads.count[i] != 0 ? with_quad : total;
}

template <Merge MERGE, class T>
DEVICE T merge_lanes(const Quads& quads, const T (&values)[LANES], T total) {
    EACH(i, QUADS) total = merge_quad<MERGE>(quads, i, values, total);
    return total;
}

// Each run of `width` threads gets the same total. That is a power of two, above a warp if IS_WIDE.
template <Merge MERGE, bool IS_WIDE, class T>
DEVICE T merge_threads(T total, u32 width) {
    EACH(step, 5) {
        T other = __shfl_xor_sync(WHOLE_WARP, total, 1u << step);
        if (IS_WIDE || 1u << step < width) total = merge<MERGE>(total, other);
    }
    // What the threads loaded before must not see what one of them stores after.
    __syncwarp();
    if constexpr (IS_WIDE) {
        __shared__ T totals[WARPS];
        if (threadIdx.x % WARP == 0) totals[threadIdx.x / WARP] = total;
        __syncthreads();
        u32 first = (threadIdx.x & ~(width - 1)) / WARP;
        total = totals[first];
        for (u32 warp = 1; warp < width / WARP; warp++) total = merge<MERGE>(total, totals[first + warp]);
        __syncthreads();
    }
    return total;
}
