// Hadamard transforms and tables without generated kernels. Both work in place on plain floats.

// Elements to a block, which are whole rows.
constexpr u32 TRANSFORM_SPAN = LANES * THREADS;

struct HadamardJob {
    float* values;
    u64 len;
    u32 length;
    float factor;
};
static_assert(sizeof(HadamardJob) == 24, "as in transforms.rs");

KERNEL(hadamard_rows, HadamardJob, THREADS) {
    __shared__ float rows[TRANSFORM_SPAN];
    float* values = job.values + (u64)block * TRANSFORM_SPAN;
    u32 count = (u32)smaller<u64>(TRANSFORM_SPAN, job.len - (u64)block * TRANSFORM_SPAN);
    for (u32 at = threadIdx.x; at < count; at += THREADS) rows[at] = values[at] * job.factor;
    __syncthreads();
    for (u32 distance = 1; distance < job.length; distance *= 2) {
        for (u32 pair = threadIdx.x; pair < count / 2; pair += THREADS) {
            u32 at = 2 * pair - (pair & (distance - 1));
            float x = rows[at], y = rows[at + distance];
            rows[at] = x + y;
            rows[at + distance] = x - y;
        }
        __syncthreads();
    }
    for (u32 at = threadIdx.x; at < count; at += THREADS) values[at] = rows[at];
}

struct TableJob {
    float* values;
    u64 len;
    const float* entries;
    u64 stride;
    u32 entry_count;
    bool searches;
};
static_assert(sizeof(TableJob) == 40, "as in transforms.rs");

KERNEL(consult_table, TableJob, THREADS) {
    SmallTable table = {job.entries, job.stride, job.entry_count};
    u64 first = (u64)block * TRANSFORM_SPAN + threadIdx.x;
    float values[LANES], results[LANES];
    EACH(e, LANES) values[e] = first + e * THREADS < job.len ? job.values[first + e * THREADS] : 0;
    if (job.searches) {
        table.search(values, results);
    } else {
        table.look_up(values, results);
    }
    EACH(e, LANES) if (first + e * THREADS < job.len) job.values[first + e * THREADS] = results[e];
}
