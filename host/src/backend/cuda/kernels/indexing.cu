// Moves elements by index.

constexpr u64 NO_ELEMENT = ~0ull;

struct IndexingJob {
    // `values` has an element for each index, and `indexed` the rows that they point into.
    Tensor indices, values, indexed;
    u64 len, per_row, row_length;
    // Indices to a block. For a scatter, these are whole rows.
    u64 span;
    // How many blocks share a scatter's span: a power of two.
    u32 owners;
    bool adds;
};
static_assert(sizeof(IndexingJob) == 184, "as in indexing.rs");

// An index out of range gives no element, like -1, and is also reported.
DEVICE u64 resolve(const IndexingJob& job, Control* control, u64 position, i64 index) {
    if ((u64)index < job.row_length) return position / job.per_row * job.row_length + index;
    if (index != -1) atomicOr(&control->bad_index, 1u);
    return NO_ELEMENT;
}

KERNEL(gather, IndexingJob, THREADS, 4) {
    u64 position = block * job.span + threadIdx.x;
    if (position >= job.len) return;
    u64 at = resolve(job, control, position, get_index(job.indices, position));
    if (job.values.format == I64 && job.indexed.format == I64) {
        // A double would round them.
        set_index(job.values, position, at == NO_ELEMENT ? 0 : get_index(job.indexed, at));
    } else {
        set(job.values, control, position, at == NO_ELEMENT ? 0 : get(job.indexed, control, at));
    }
}

// A sum as the target would hold it, or as f32 if that is wider.
DEVICE double rounded_sum(Format format, double sum) {
    return format == I32 ? (double)to_i32(sum) : format == I64 ? (double)to_i64(sum) : (float)sum;
}

// Applies `count` indices, one for each thread. Of equal ones, the first thread applies all.
DEVICE void scatter_batch(const IndexingJob& job, Control* control, u32 count, u64 position) {
    __shared__ u64 targets[THREADS];
    __shared__ double terms[THREADS];
    u32 own = threadIdx.x;
    u64 target = NO_ELEMENT;
    if (own < count) {
        targets[own] = target = resolve(job, control, position, get_index(job.indices, position));
        terms[own] = get(job.values, control, position);
    }
    __syncthreads();
    bool is_first = target != NO_ELEMENT;
    if (is_first) {
        for (u32 other = 0; other < own; other++) is_first &= targets[other] != target;
    }
    if (is_first) {
        Format format = job.indexed.format;
        bool adds = job.adds;
        double value = adds ? get(job.indexed, control, target) : 0;
        for (u32 other = own; other < count; other++) {
            if (targets[other] != target) continue;
            value = adds ? rounded_sum(format, value + terms[other]) : terms[other];
        }
        set(job.indexed, control, target, value);
    }
    __syncthreads();
}

// Equal indices must apply in order, which atomics would not keep. So each index belongs to one
// block, by its hash. Every block reads all indices, and applies its own in order.
KERNEL(scatter, IndexingJob, THREADS, 2) {
    constexpr u32 ROUND_LENGTH = THREADS * LANES;
    __shared__ u16 queue[ROUND_LENGTH];
    u32 owner = block % job.owners;
    u64 first = block / job.owners * job.span, end = smaller(job.len, first + job.span);
#pragma unroll 1
    for (u64 start = first; start < end; start += ROUND_LENGTH) {
        u32 offset = threadIdx.x * LANES, owned = 0;
        i64 indices[LANES];
        EACH(i, LANES) {
            indices[i] = start + offset + i < end ? get_index(job.indices, start + offset + i) : -1;
        }
        EACH(i, LANES) {
            u32 hash = (u32)indices[i] * 0x9e3779b9u >> 24;
            owned |= (u32)(indices[i] != -1 && (hash & (job.owners - 1)) == owner) << i;
        }
        Scan scan = scan_block(__popc(owned));
        EACH(i, LANES) {
            if (owned >> i & 1) queue[scan.before++] = offset + i;
        }
        __syncthreads();
#pragma unroll 1
        for (u32 done = 0; done < scan.total; done += THREADS) {
            u32 count = smaller(THREADS, (u32)scan.total - done);
            u64 position = threadIdx.x < count ? start + queue[done + threadIdx.x] : 0;
            scatter_batch(job, control, count, position);
        }
    }
}
