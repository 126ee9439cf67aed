// Finds large elements: top-k by radix selection, and compaction above a threshold.
//
// Both keep, in index order, what lies above a cut. A short row takes one block and one launch.
// A long row takes a launch for each stage, between which blocks leave each other counts.

// The first three count one digit of the magnitudes each.
enum Stage : u8 { DIGITS = 3, COUNT_KEPT = DIGITS, WRITE_KEPT, ALL_STAGES };

// The first digit has 11 bits, and the others 10.
constexpr u32 BINS = 2048;
constexpr u32 DIGIT_BITS = 10;
constexpr u32 BINS_PER_THREAD = BINS / THREADS;

struct SelectionJob {
    // `results` gets top-k's values, or compaction's counts.
    Tensor source, indices, results, threshold;
    // Of a row of the source, and of the indices.
    u64 length, capacity;
    // Elements to a block: a whole number of tiles.
    u64 span;
    // For each row and digit. They start as zeros.
    u64* histograms;
    // For each block: how many lie above the cut, and in the upper half how many on it.
    u64* counts;
    u32 row_blocks;
    Stage stage;
    bool is_top_k;
};
static_assert(sizeof(SelectionJob) == 240, "as in selection.rs");

// Keeps larger magnitudes, and the first `ties` equal ones.
struct Cut {
    u32 magnitude;
    u64 ties;
};

// All NaNs are equal here.
DEVICE u32 rank_of(float value) {
    return smaller(magnitude(value), INFINITE_BITS + 1);
}

DEVICE u32 digit_shift(u32 digit) {
    return (DIGITS - 1 - digit) * DIGIT_BITS;
}

// Calls `visit(patch, ranks)` for each of the block's tiles, on all threads.
template <class Visit>
DEVICE void each_tile(const SelectionJob& job, Control* control, u64 row, u32 part, Visit visit) {
    constexpr u32 COLUMNS = SIDE * THREADS;
    u64 end = smaller(job.length, (part + 1) * job.span);
#pragma unroll 1
    for (u64 start = part * job.span; start < end; start += SIDE * COLUMNS) {
        Patch patch = {row * job.length, COLUMNS, start / COLUMNS, SIDE * threadIdx.x, 1, 0};
        patch.clip(job.length);
        float values[LANES] = {};
        if (patch.mask != 0) load(job.source, control, patch, values);
        u32 ranks[LANES];
        EACH(lane, LANES) ranks[lane] = rank_of(values[lane]);
        visit(patch, ranks);
    }
}

// Adds to the cut the digit of the bin in which the wanted element lies.
template <class CountOf>
DEVICE Cut add_digit(Cut cut, u32 digit, CountOf count_of) {
    __shared__ Cut found;
    u32 top = BINS - 1 - threadIdx.x * BINS_PER_THREAD;
    u64 counts[BINS_PER_THREAD], own = 0;
    EACH(i, BINS_PER_THREAD) own += counts[i] = count_of(top - i);
    u64 above = scan_block(own).before;
    EACH(i, BINS_PER_THREAD) {
        if (above < cut.ties && cut.ties <= above + counts[i]) {
            found.magnitude = cut.magnitude + ((top - i) << digit_shift(digit));
            found.ties = cut.ties - above;
        }
        above += counts[i];
    }
    __syncthreads();
    return {found.magnitude, found.ties};
}

// In a stage that only counts a digit, the result is of no use.
DEVICE Cut top_k_cut(const SelectionJob& job, Control* control, u64 row, u32 part) {
    __shared__ u32 bins[BINS];
    Cut cut = {0, job.capacity};
#pragma unroll 1
    for (u32 digit = 0; digit < DIGITS; digit++) {
        u64* histogram = job.histograms + (row * DIGITS + digit) * BINS;
        if (job.stage == digit || job.stage == ALL_STAGES) {
            EACH(i, BINS_PER_THREAD) bins[i * THREADS + threadIdx.x] = 0;
            __syncthreads();
            u32 limit = digit == 0 ? BINS : 1 << DIGIT_BITS;
            each_tile(job, control, row, part, [&](const Patch& patch, const u32 (&ranks)[LANES]) {
                EACH(lane, LANES) {
                    // A rank with other leading digits lands past the limit.
                    u32 bin = (ranks[lane] - cut.magnitude) >> digit_shift(digit);
                    if (patch.mask >> lane & 1 && bin < limit) atomicAdd(&bins[bin], 1u);
                }
            });
            __syncthreads();
        }
        if (job.stage == digit) {
            for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) {
                if (bins[bin] != 0) atomicAdd(&histogram[bin], (u64)bins[bin]);
            }
            break;
        }
        cut = add_digit(cut, digit, [&](u32 bin) -> u64 {
            return job.stage == ALL_STAGES ? bins[bin] : histogram[bin];
        });
    }
    return cut;
}

// Zeros are never kept.
DEVICE Cut threshold_cut(const SelectionJob& job, Control* control, u64 row) {
    float threshold = (float)get(job.threshold, control, row);
    return {threshold <= 0 ? 0 : rank_of(threshold) - 1, 0};
}

// Some of a tile's elements, and how many others there are before each row of this patch.
struct Marks {
    u32 mask;
    // 16 bits for each row.
    u64 before;
    u32 total;

    DEVICE void scan() {
        constexpr u64 EACH_FIELD = 0x0001000100010001ull;
        u64 counts = 0;
        EACH(i, SIDE) counts |= (u64)__popc(mask >> SIDE * i & 0xf) << 16 * i;
        Scan scan = scan_block(counts);
        before = scan.before + (scan.total * EACH_FIELD << 16);
        total = scan.total * EACH_FIELD >> 48;
    }

    DEVICE u32 count_before(u32 lane) const {
        u32 in_row = (mask & (1u << lane) - 1) >> lane / SIDE * SIDE;
        return (before >> lane / SIDE * 16 & 0xffff) + __popc(in_row);
    }
};

// How many elements lie above the cut, and on it.
struct Tally {
    u64 above, on;
};

// Goes through the block's elements. Returns `tally` with them added: those of this thread when
// counting, and those of the block when writing.
DEVICE Tally sweep(const SelectionJob& job, Control* control, u64 row, u32 part, Cut cut, Tally tally) {
    each_tile(job, control, row, part, [&](const Patch& patch, const u32 (&ranks)[LANES]) {
        Marks above = {}, on = {};
        EACH(lane, LANES) {
            above.mask |= (u32)(ranks[lane] > cut.magnitude) << lane;
            on.mask |= (u32)(ranks[lane] == cut.magnitude) << lane;
        }
        on.mask &= tally.on < cut.ties || job.stage == COUNT_KEPT ? patch.mask : 0;
        if (job.stage == COUNT_KEPT) {
            tally = {tally.above + __popc(above.mask), tally.on + __popc(on.mask)};
            return;
        }
        above.scan();
        if (tally.on < cut.ties) on.scan();
#pragma unroll 1
        for (u32 left = above.mask | on.mask; left != 0; left &= left - 1) {
            u32 lane = __popc(~left & (left - 1));
            u64 ties = tally.on + on.count_before(lane);
            u64 place = tally.above + above.count_before(lane) + smaller(ties, cut.ties);
            if (place >= job.capacity || (on.mask >> lane & 1 && ties >= cut.ties)) continue;
            u64 index = patch.index(lane), position = row * job.capacity + place;
            set_index(job.indices, position, index - patch.matrix_start);
            if (job.is_top_k) set(job.results, control, position, get(job.source, control, index));
        }
        tally = {tally.above + above.total, tally.on + on.total};
    });
    return tally;
}

KERNEL(select_large, SelectionJob, THREADS, 2) {
    u64 row = block / job.row_blocks;
    u32 part = block % job.row_blocks;
    Cut cut = job.is_top_k ? top_k_cut(job, control, row, part) : threshold_cut(job, control, row);
    if (job.stage < DIGITS) return;

    Tally before = {};
    u64 total = 0;
    if (job.stage == WRITE_KEPT) {
        for (u32 other = threadIdx.x; other < job.row_blocks; other += THREADS) {
            u64 counts = job.counts[row * job.row_blocks + other];
            total += (u32)counts;
            if (other < part) before = {before.above + (u32)counts, before.on + (counts >> 32)};
        }
        before.above = scan_block(before.above).total;
        if (job.is_top_k) {
            before.on = scan_block(before.on).total;
        } else {
            total = scan_block(total).total;
        }
    }
    Tally after = sweep(job, control, row, part, cut, before);
    if (job.stage == COUNT_KEPT) {
        u64 counts = scan_block(after.above | after.on << 32).total;
        if (threadIdx.x == 0) job.counts[block] = counts;
    } else if (!job.is_top_k) {
        if (job.stage == ALL_STAGES) total = after.above;
        u64 thread = (u64)part * THREADS + threadIdx.x;
        for (u64 place = total + thread; place < job.capacity; place += job.row_blocks * THREADS) {
            set_index(job.indices, row * job.capacity + place, -1);
        }
        if (thread == 0) set_index(job.results, row, total);
    }
}
