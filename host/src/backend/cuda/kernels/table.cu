// A small table of floats, as `TableUse` in plan/op.rs. Embedded and generated kernels share it.

struct SmallTable {
    const float* entries;
    u64 stride;
    u32 len;

    template <u32 N>
    DEVICE void search(const float (&values)[N], float (&results)[N]) const {
        u32 below[N] = {};
#pragma unroll 1
        for (u32 reach = 1u << (31 - __clz(len)); reach > 0; reach /= 2) {
            EACH(e, N) {
                u32 more = below[e] + reach;
                if (more <= len && entries[(more - 1) * stride] < values[e]) below[e] = more;
            }
        }
        EACH(e, N) results[e] = values[e] == values[e] ? (float)below[e] : values[e];
    }

    template <u32 N>
    DEVICE void look_up(const float (&values)[N], float (&results)[N]) const {
        EACH(e, N) {
            float entry = entries[(u32)saturate<i32>(values[e], 0, (i32)len - 1) * stride];
            results[e] = values[e] == values[e] ? entry : values[e];
        }
    }
};
