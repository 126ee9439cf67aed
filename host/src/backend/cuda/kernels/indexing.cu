// Moves elements by index.
//
// A scatter must apply equal indices in order, which atomics would not keep. So all the terms for
// one element go to one warp, which takes them in order. That is the row's warp if rows are short
// or many. Otherwise a first launch sorts each chunk of terms into bins, by a hash of their element,
// and a second gives each bin to a warp. Both take linear time, however many indices are equal.

constexpr u64 NO_ELEMENT = ~0ull;
constexpr u32 CHUNK = 8 * THREADS;
constexpr u32 MOST_BINS = 4 * THREADS;

// ANY_ORDER is for storing the same value at every index.
enum Method : u8 { ANY_ORDER, BY_ROW, SORT_CHUNKS, BY_BIN };

struct alignas(16) Term {
    u64 target;
    double value;
};

struct IndexingJob {
    // `values` has an element for each index, and `indexed` the rows that they point into.
    Tensor indices, values, indexed;
    u64 len, per_row, row_length;
    // For each chunk: its sorted terms, and where each bin starts and the last one ends.
    Term* terms;
    u16* starts;
    // A power of two.
    u32 bins;
    Method method;
    // Unless it is wide, a value is first rounded to f32.
    bool adds, is_wide;
};
static_assert(sizeof(IndexingJob) == 216, "as in indexing.rs");

// An index out of range gives no element, like -1, and is also reported.
DEVICE u64 resolve(const IndexingJob& job, Control* control, u64 position, i64 index) {
    if ((u64)index < job.row_length) return (job.len == job.per_row ? 0 : position / job.per_row * job.row_length) + index;
    if (index != -1) atomicOr(&control->bad_index, 1u);
    return NO_ELEMENT;
}

KERNEL(gather, IndexingJob, THREADS, 4) {
    u64 position = (u64)block * THREADS + threadIdx.x;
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

// A warp's terms, for the positions from `first` on that are below `end`.
DEVICE Term read_terms(const IndexingJob& job, Control* control, u64 first, u64 end) {
    u64 position = first + threadIdx.x % WARP;
    Term term = {NO_ELEMENT, 0};
    if (position < end) {
        double value = get(job.values, control, position);
        term.target = resolve(job, control, position, get_index(job.indices, position));
        term.value = job.is_wide ? value : (float)value;
    }
    // Padding repeats one index with zeros. A term that changes nothing after the one before it
    // is dropped, or one warp would have to take them all in turn.
    u64 bits = __double_as_longlong(term.value);
    bool repeats = threadIdx.x % WARP > 0;
    repeats &= __shfl_up_sync(WHOLE_WARP, term.target, 1) == term.target;
    repeats &= __shfl_up_sync(WHOLE_WARP, bits, 1) == bits;
    if (repeats && (!job.adds || term.value == 0)) term.target = NO_ELEMENT;
    return term;
}

// Of a warp's terms for one element, the last sets it, or the first adds them all.
DEVICE void apply_terms(const IndexingJob& job, Control* control, Term term) {
    u32 equals = __match_any_sync(WHOLE_WARP, term.target);
    u32 leader = job.adds ? __ffs(equals) - 1 : 31 - __clz(equals);
    bool leads = term.target != NO_ELEMENT && leader == threadIdx.x % WARP;
    double value = term.value;
    if (job.adds) {
        Format format = job.indexed.format;
        value = leads ? get(job.indexed, control, term.target) : 0;
        for (u32 left = leads ? equals : 0; __any_sync(WHOLE_WARP, left != 0); left &= left - 1) {
            double next = __shfl_sync(WHOLE_WARP, term.value, left != 0 ? __ffs(left) - 1 : 0);
            if (left != 0) value = rounded_sum(format, value + next);
        }
    }
    if (leads) set(job.indexed, control, term.target, value);
    __syncwarp();
}

// A counting sort that keeps the order within a bin. A warp takes its share of the chunk twice:
// to count, and then to place.
DEVICE void sort_chunk(const IndexingJob& job, u32 chunk, Control* control) {
    __shared__ u16 places[WARPS][MOST_BINS];
    constexpr u32 SHARE = CHUNK / WARPS, OWN_BINS = MOST_BINS / THREADS;
    u32 lane = threadIdx.x % WARP, bins = job.bins;
    u16* own_places = places[threadIdx.x / WARP];
    for (u32 bin = lane; bin < bins; bin += WARP) own_places[bin] = 0;
    __syncwarp();
    u64 first = (u64)chunk * CHUNK + threadIdx.x / WARP * SHARE, end = smaller(job.len, first + SHARE);
#pragma unroll 1
    for (bool is_placing = false;; is_placing = true) {
#pragma unroll 1
        for (u64 start = first; start < end; start += WARP) {
            Term term = read_terms(job, control, start, end);
            bool is_real = term.target != NO_ELEMENT;
            u32 bin = is_real ? (u32)(term.target * 0x9e3779b97f4a7c15ull >> 54) & (bins - 1) : bins;
            u32 equals = __match_any_sync(WHOLE_WARP, bin);
            u32 place = is_real ? own_places[bin] + __popc(equals & ((1u << lane) - 1)) : 0;
            __syncwarp();
            if (is_real && equals >> lane == 1) own_places[bin] = place + 1;
            __syncwarp();
            if (is_real && is_placing) job.terms[(u64)chunk * CHUNK + place] = term;
        }
        if (is_placing) return;

        __syncthreads();
        u32 count = 0, first_bin = threadIdx.x * OWN_BINS;
        EACH(i, OWN_BINS) EACH(warp, WARPS) count += first_bin + i < bins ? places[warp][first_bin + i] : 0;
        Scan<u32> scan = scan_block(count);
        u16* starts = job.starts + (u64)chunk * (bins + 1);
        if (threadIdx.x == 0) starts[bins] = scan.total;
#pragma unroll 1
        for (u32 bin = first_bin; bin < smaller(bins, first_bin + OWN_BINS); bin++) {
            starts[bin] = scan.before;
            EACH(warp, WARPS) {
                count = places[warp][bin];
                places[warp][bin] = scan.before;
                scan.before += count;
            }
        }
        __syncthreads();
    }
}

// Each lane looks up the bin in one chunk, and the warp then takes the terms of all 32 together.
DEVICE void apply_bin(const IndexingJob& job, u32 bin, Control* control) {
    u32 lane = threadIdx.x % WARP;
    u64 chunks = (job.len + CHUNK - 1) / CHUNK;
#pragma unroll 1
    for (u64 first = 0; first < chunks; first += WARP) {
        const u16* bounds = job.starts + (first + lane) * (job.bins + 1) + bin;
        u32 start = first + lane < chunks ? bounds[0] : 0, end = first + lane < chunks ? bounds[1] : 0;
        Scan<u32> scan = scan_warp(end - start);
#pragma unroll 1
        for (u32 done = 0; done < scan.total; done += WARP) {
            u32 wanted = done + lane, holder = 0;
            EACH(step, 5) {
                u32 next = holder + (WARP / 2 >> step);
                if (__shfl_sync(WHOLE_WARP, scan.before, next) <= wanted) holder = next;
            }
            u32 place = __shfl_sync(WHOLE_WARP, start - scan.before, holder) + wanted;
            Term term = {NO_ELEMENT, 0};
            if (wanted < scan.total) term = job.terms[(first + holder) * CHUNK + place];
            apply_terms(job, control, term);
        }
    }
}

KERNEL(scatter, IndexingJob, THREADS, 3) {
    u64 warp = (u64)block * WARPS + threadIdx.x / WARP;
    if (job.method == SORT_CHUNKS) return sort_chunk(job, block, control);
    if (job.method == BY_BIN) {
        if (warp < job.bins) apply_bin(job, warp, control);
        return;
    }
    u64 share = job.method == BY_ROW ? job.per_row : WARP, end = smaller(job.len, (warp + 1) * share);
#pragma unroll 1
    for (u64 first = warp * share; first < end; first += WARP) {
        apply_terms(job, control, read_terms(job, control, first, end));
    }
}
