// Finds large elements: top-k by radix selection, and compaction above a threshold. Both keep, in
// index order, what lies above a cut.
//
// A short row takes a warp or a block, and one launch. A long row takes a launch for each stage.
// One walk leaves a bit for each element that may still be kept, and later stages look only at those.

// A block takes this many elements at a time, and a thread a word of bits for 32 neighbours.
constexpr u32 SPAN = WARP * THREADS;
// The most elements for each lane, when a warp takes a row.
constexpr u32 SHORT_SLOTS = 16;

enum Stage : u8 { FIRST_DIGIT, SECOND_DIGIT, THIRD_DIGIT, COUNT_KEPT, WRITE_KEPT };

// Keeps larger magnitudes, and the first `ties` equal ones.
struct Cut {
    u32 magnitude;
    u64 ties;
};

// How many elements lie above the cut, and on it.
struct Tally {
    u64 above, on;
};

// What a long top-k row's stages leave each other. It starts as zeros.
struct Digits {
    u64 first[BINS], later[DIGITS - 1][BINS / 2];
    Cut cuts[DIGITS];

    DEVICE u64* histogram(u32 digit) { return digit == 0 ? first : later[digit - 1]; }
};
static_assert(sizeof(Digits) == 32816, "as in selection.rs");

struct SelectionJob {
    // Plain f32 rows.
    const float* source;
    u64 row_stride;
    // `results` gets top-k's values, or compaction's counts.
    Tensor indices, results, threshold;
    // `capacity` is the length of a row of the indices.
    u64 rows, length, capacity;
    // The rest is for long rows.
    Digits* digits;
    // For each block, packed, and for each run of THREADS blocks in a row. Those start as zeros.
    u32* tallies;
    Tally* groups;
    u32* marks;
    u32 row_blocks;
    Stage stage;
    bool is_top_k;
};
static_assert(sizeof(SelectionJob) == 248, "as in selection.rs");

// A block's tally fits in a word, with those on the cut in its upper half.
DEVICE u32 packed_tally(u32 above, u32 on) {
    return __popc(on) << 16 | __popc(above);
}

DEVICE Tally plus(Tally tally, u32 packed) {
    return {tally.above + (packed & 0xffff), tally.on + (packed >> 16)};
}

// Zeros are never kept.
DEVICE Cut threshold_cut(const SelectionJob& job, Control* control, u64 row) {
    float threshold = (float)get(job.threshold, control, row);
    return {threshold <= 0 ? 0 : rank_of(threshold) - 1, 0};
}

// Adds to the cut the digit of the bin in which the wanted element lies.
template <class Count>
DEVICE Cut add_digit(Cut cut, u32 digit, const Count* histogram) {
    __shared__ Cut found;
    constexpr u32 OWN = BINS / THREADS;
    u32 top = BINS - 1 - threadIdx.x * OWN;
    Count counts[OWN], own = 0;
    EACH(i, OWN) own += counts[i] = top < bins_of(digit) ? histogram[top - i] : 0;
    u64 above = scan_block(own).before;
    EACH(i, OWN) {
        if (above < cut.ties && cut.ties <= above + counts[i]) {
            found.magnitude = cut.magnitude + ((top - i) << digit_shift(digit));
            found.ties = cut.ties - above;
        }
        above += counts[i];
    }
    __syncthreads();
    return {found.magnitude, found.ties};
}

// A rank with other leading digits lands past the last bin.
DEVICE void count_digit(Bins& bins, Cut cut, u32 digit, u32 rank) {
    u32 bin = (rank - cut.magnitude) >> digit_shift(digit);
    if (rank >= cut.magnitude && bin < bins_of(digit)) bins.count(bin);
}

// A warp's share of a row. Lane l has its elements l, 32 + l and so on.
template <u32 SLOTS>
struct Ranks {
    u32 at[SLOTS], len;

    // Takes up to `most` elements from `first` on.
    DEVICE Ranks(const SelectionJob& job, u64 row, u64 first, u32 most) {
        const float* own = job.source + row * job.row_stride + first + threadIdx.x % WARP;
        len = first < job.length ? smaller<u64>(most, job.length - first) : 0;
        EACH(i, SLOTS) at[i] = has(i) ? rank_of(own[i * WARP]) : 0;
    }

    DEVICE bool has(u32 slot) const { return slot * WARP + threadIdx.x % WARP < len; }

    // Lane l gets a bit for each of the elements from 32 l on that is at least `least`.
    DEVICE u32 word(u32 least) const {
        u32 own = 0;
        EACH(i, SLOTS) {
            if (i * WARP >= len) continue;
            u32 word = __ballot_sync(WHOLE_WARP, has(i) && at[i] >= least);
            if (i == threadIdx.x % WARP) own = word;
        }
        return own;
    }
};

// Writes what is kept of the 32 elements from `first` on. `before` tallies the row up to there.
DEVICE void write_kept(const SelectionJob& job, Control* control, u64 row, u64 first, u32 above,
                       u32 on, Cut cut, Tally before) {
    u64 place = before.above + smaller(before.on, cut.ties);
    for (u64 ties = before.on; on != 0 && ties < cut.ties; ties++, on &= on - 1) above |= on & -on;
#pragma unroll 1
    for (; above != 0 && place < job.capacity; above &= above - 1, place++) {
        u64 index = first + __ffs(above) - 1, position = row * job.capacity + place;
        set_index(job.indices, position, index);
        if (job.is_top_k) set(job.results, control, position, job.source[row * job.row_stride + index]);
    }
}

// Ends a compaction's row, as one of `threads`.
DEVICE void pad_and_count(const SelectionJob& job, u64 row, u64 total, u64 thread, u64 threads) {
#pragma unroll 1
    for (u64 place = total + thread; place < job.capacity; place += threads) {
        set_index(job.indices, row * job.capacity + place, -1);
    }
    if (thread == 0) set_index(job.results, row, total);
}

// With so few elements, trying each bit of the cut costs less than clearing bins.
KERNEL(select_in_warp, SelectionJob, THREADS) {
    u64 row = (u64)block * WARPS + threadIdx.x / WARP;
    if (row >= job.rows) return;
    Ranks<SHORT_SLOTS> ranks(job, row, 0, SHORT_SLOTS * WARP);
    Cut cut = job.is_top_k ? Cut{0, 0} : threshold_cut(job, control, row);
#pragma unroll 1
    for (u32 bit = job.is_top_k ? 1u << 30 : 0; bit != 0; bit /= 2) {
        u32 count = 0;
        EACH(i, SHORT_SLOTS) {
            if (i * WARP < ranks.len) count += __popc(__ballot_sync(WHOLE_WARP, ranks.at[i] >= (cut.magnitude | bit)));
        }
        if (count >= job.capacity) cut.magnitude |= bit;
    }
    u32 above = ranks.word(cut.magnitude + 1), on = ranks.word(cut.magnitude) & ~above;
    Scan<u32> scan = scan_warp(packed_tally(above, on));
    u64 total = plus({}, scan.total).above;
    if (job.is_top_k) cut.ties = job.capacity - total;
    write_kept(job, control, row, threadIdx.x % WARP * WARP, above, on, cut, plus({}, scan.before));
    if (!job.is_top_k) pad_and_count(job, row, total, threadIdx.x % WARP, WARP);
}

// The row stays in the cache from one digit to the next.
KERNEL(select_in_block, SelectionJob, THREADS, 3) {
    __shared__ Bins bins;
    constexpr u32 SHARE = SHORT_SLOTS * WARP;
    u32 length = job.length, own = threadIdx.x / WARP * SHARE;
    Cut cut = job.is_top_k ? Cut{0, job.capacity} : threshold_cut(job, control, block);
#pragma unroll 1
    for (u32 digit = 0; job.is_top_k && digit < DIGITS; digit++) {
        bins.clear();
#pragma unroll 1
        for (u32 first = own; first < length; first += WARPS * SHARE) {
            Ranks<SHORT_SLOTS> ranks(job, block, first, SHARE);
            EACH(i, SHORT_SLOTS) if (ranks.has(i)) count_digit(bins, cut, digit, ranks.at[i]);
        }
        __syncthreads();
        cut = add_digit(cut, digit, bins.counts);
    }
    Tally tally = {};
#pragma unroll 1
    for (u32 start = 0; start < length; start += WARPS * SHARE) {
        Ranks<SHORT_SLOTS> ranks(job, block, start + own, SHARE);
        u32 above = ranks.word(cut.magnitude + 1), on = ranks.word(cut.magnitude) & ~above;
        Scan<u32> scan = scan_block(packed_tally(above, on));
        u32 first = start + own + threadIdx.x % WARP * WARP;
        write_kept(job, control, block, first, above, on, cut, plus(tally, scan.before));
        tally = plus(tally, scan.total);
    }
    if (!job.is_top_k) pad_and_count(job, block, tally.above, threadIdx.x, THREADS);
}

// A block's part of a long row.
struct Part {
    u32 row, number, group_count;
    Digits* digits;
    Tally* groups;

    DEVICE Part(const SelectionJob& job, u32 block)
        : row(block / job.row_blocks), number(block % job.row_blocks),
          group_count((job.row_blocks + THREADS - 1) / THREADS), digits(job.digits + row),
          groups(job.groups + (u64)row * group_count) {}

    // Every block works out the latest digit, and the first leaves the cut for the next launch.
    DEVICE Cut cut_through(const SelectionJob& job, u32 digit) const {
        Cut cut = digit == 0 ? Cut{0, job.capacity} : digits->cuts[digit - 1];
        cut = add_digit(cut, digit, digits->histogram(digit));
        if (number == 0 && threadIdx.x == 0) {
            digits->cuts[digit].magnitude = cut.magnitude;
            digits->cuts[digit].ties = cut.ties;
        }
        return cut;
    }

    DEVICE void leave_tally(const SelectionJob& job, u32 block, u32 own) const {
        u32 total = scan_block(own).total;
        if (threadIdx.x != 0) return;
        job.tallies[block] = total;
        atomicAdd(&groups[number / THREADS].above, plus({}, total).above);
        atomicAdd(&groups[number / THREADS].on, plus({}, total).on);
    }
};

// The stages that walk a long row: top-k's first two digits, and compaction's count.
KERNEL(select_walk, SelectionJob, THREADS, 3) {
    __shared__ Bins bins;
    Part part(job, block);
    Ranks<WARP> ranks(job, part.row, (u64)part.number * SPAN + threadIdx.x / WARP * WARP * WARP, WARP * WARP);
    u32 digit = job.stage;
    Cut cut = {};
    if (job.stage != FIRST_DIGIT) {
        cut = job.is_top_k ? part.cut_through(job, 0) : threshold_cut(job, control, part.row);
        u32 word = ranks.word(cut.magnitude + !job.is_top_k);
        job.marks[(u64)block * THREADS + threadIdx.x] = word;
        if (!job.is_top_k) return part.leave_tally(job, block, packed_tally(word, 0));
    }
    bins.clear();
    EACH(i, WARP) if (ranks.has(i)) count_digit(bins, cut, digit, ranks.at[i]);
    bins.add_to(part.digits->histogram(digit));
}

// Calls `visit(bit, rank)` for the marked elements among 32. A lone mark costs one load, and a
// crowd eight at a time.
template <class Visit>
DEVICE void each_marked(const float* own, u32 word, Visit visit) {
    while (word != 0) {
        u32 bits[8], ranks[8];
        EACH(i, 8) bits[i] = __ffs(word) - 1, word &= word - 1;
        EACH(i, 8) ranks[i] = bits[i] < WARP ? rank_of(own[bits[i]]) : 0;
        EACH(i, 8) if (bits[i] < WARP) visit(bits[i], ranks[i]);
    }
}

KERNEL(select_marked, SelectionJob, THREADS, 4) {
    __shared__ Bins bins;
    Part part(job, block);
    u64 first = (u64)part.number * SPAN + threadIdx.x * WARP;
    const float* own = job.source + part.row * job.row_stride + first;
    u32 word = job.marks[(u64)block * THREADS + threadIdx.x], above = word, on = 0;
    Cut cut = {};
    if (job.is_top_k) {
        cut = job.stage == WRITE_KEPT ? part.digits->cuts[DIGITS - 1] : part.cut_through(job, job.stage - 1);
        if (job.stage == THIRD_DIGIT) {
            bins.clear();
            each_marked(own, word, [&](u32, u32 rank) { count_digit(bins, cut, THIRD_DIGIT, rank); });
            return bins.add_to(part.digits->histogram(THIRD_DIGIT));
        }
        above = 0;
        each_marked(own, word, [&](u32 bit, u32 rank) {
            above |= (u32)(rank > cut.magnitude) << bit;
            on |= (u32)(rank == cut.magnitude) << bit;
        });
        if (job.stage == COUNT_KEPT) return part.leave_tally(job, block, packed_tally(above, on));
    }

    // Earlier groups, and then the earlier blocks of this one.
    u32 group = part.number / THREADS, in_group = part.number % THREADS;
    Tally before = plus({}, threadIdx.x < in_group ? job.tallies[block - in_group + threadIdx.x] : 0);
    u64 total = 0;
    for (u32 other = threadIdx.x; other < part.group_count; other += THREADS) {
        Tally tally = part.groups[other];
        total += tally.above;
        if (other < group) before = {before.above + tally.above, before.on + tally.on};
    }
    before.above = scan_block(before.above).total;
    if (job.is_top_k) {
        before.on = scan_block(before.on).total;
    } else {
        u64 thread = (u64)part.number * THREADS + threadIdx.x;
        pad_and_count(job, part.row, scan_block(total).total, thread, (u64)job.row_blocks * THREADS);
    }
    before = plus(before, scan_block(packed_tally(above, on)).before);
    write_kept(job, control, part.row, first, above, on, cut, before);
}
