// Runs a pass's ops on each patch in turn, so that memory is walked once for all of them.
// One of the ops may be a reduction or a skinny product, which sums as the block goes.

// How many entries one thread merges at a time.
constexpr u32 FAN_IN = 16;

// Shared memory with a gap after each thread's entries, which keeps threads on different banks.
template <class T, u32 CAPACITY>
struct Entries {
    T slots[CAPACITY + CAPACITY / FAN_IN];

    DEVICE T& operator[](u32 entry) { return slots[entry + entry / FAN_IN]; }

    // Merges each run of `members` entries into its first, in a fixed order.
    template <class Merge>
    DEVICE void fold(u32 count, u32 members, Merge merge) {
        __syncthreads();
        for (u32 stride = 1; stride < members; stride *= FAN_IN) {
            u32 reach = smaller(stride * FAN_IN, members);
            for (u32 first = threadIdx.x * reach; first < count; first += THREADS * reach) {
                T total = (*this)[first];
                for (u32 at = stride; at < reach; at += stride) {
                    total = merge(total, (*this)[first + at]);
                }
                (*this)[first] = total;
            }
            __syncthreads();
        }
    }
};

// What a job sums along.
enum Axis : u8 { NO_AXIS, ALONG_ROWS, ALONG_COLUMNS, ALONG_ALL };

struct PassJob {
    const Instruction* program;
    // Of one matrix.
    u64 len, rows, columns;
    // The size of a product's thin axis, and 1 for a reduction.
    u64 thin;
    // Blocks that share a sum each store a part, this far after the one before.
    u64 part_len;
    Tensor result, factor;
    u32 program_length;
    // Threads along a row: a power of two.
    u32 width;
    // A block takes this many tiles: across if it sums along rows, and else down.
    u32 steps;
    u32 row_blocks, column_blocks, thin_blocks;
    Axis axis;
    bool is_product;
    Reduction reduction;
    bool squares, takes_root;
};
static_assert(sizeof(PassJob) == 192, "as in pass.rs");

// Where a block is in its job, and a thread in the block.
struct Place {
    u32 matrix, row_block, column_block, thin_block;
    u32 height, x, y;

    DEVICE Place(const PassJob& job, u32 block) {
        // Blocks that read the same tile run together, and share it in the cache.
        thin_block = block % job.thin_blocks;
        block /= job.thin_blocks;
        column_block = block % job.column_blocks;
        block /= job.column_blocks;
        row_block = block % job.row_blocks;
        matrix = block / job.row_blocks;
        height = THREADS / job.width;
        x = threadIdx.x % job.width;
        y = threadIdx.x / job.width;
    }
};

// A block's shared memory, which holds one of these at a time.
union Scratch {
    // Each thread's sums so far. In registers, they would crowd out the patches.
    float sums[LANES][THREADS];
    double totals[SIDE][THREADS];
    Entries<float, LANES * THREADS> sum_entries;
    Entries<double, SIDE * THREADS> total_entries;
};

// Merges the threads' sums, of which each has `MOST` for each line of its patch, and stores them.
template <u32 MOST, class T, class Merge>
DEVICE void store_sums(const PassJob& job, u32 block, Control* control, const T (&sums)[SIDE * MOST],
                       Entries<T, SIDE * MOST * THREADS>& entries, Merge merge) {
    __syncthreads();
    Place place(job, block);
    bool along_columns = job.axis == ALONG_COLUMNS;
    u64 first_thin = (u64)place.thin_block * SIDE;
    u32 thin = (u32)smaller<u64>(MOST, job.thin - first_thin), count = SIDE * thin * THREADS;
    u32 members = along_columns ? place.height : job.width;
    EACH(i, SIDE) EACH(k, MOST) {
        u32 line = along_columns ? place.x * SIDE + i : i * place.height + place.y;
        u32 member = along_columns ? place.y : place.x;
        if (k < thin) entries[(line * thin + k) * members + member] = sums[MOST * i + k];
    }
    if (job.axis == ALONG_ALL) members = count;
    entries.fold(count, members, merge);

#pragma unroll 1
    for (u32 output = threadIdx.x; output < count / members; output += THREADS) {
        u64 index = block, line = output / thin, k = first_thin + output % thin;
        if (job.axis == ALONG_ROWS) {
            line += (u64)place.row_block * SIDE * place.height;
            if (line >= job.rows) break;
            index = place.column_block * job.part_len + (place.matrix * job.rows + line) * job.thin + k;
        } else if (along_columns) {
            line += (u64)place.column_block * SIDE * job.width;
            if (line >= job.columns) break;
            index = place.row_block * job.part_len + (place.matrix * job.thin + k) * job.columns + line;
        }
        double total = entries[output * members];
        set(job.result, control, index, job.takes_root ? sqrt(total) : total);
    }
}

template <class T>
DEVICE void run_pass(const PassJob& job, u32 block, Control* control) {
    constexpr bool HAS_PRODUCTS = sizeof(T) == 4;
    __shared__ Scratch scratch;
    Place place(job, block);
    bool goes_across = job.axis == ALONG_ROWS;
    u64 first_row = (u64)place.row_block * (goes_across ? 1 : job.steps) * SIDE * place.height;
    u64 first_column = (u64)place.column_block * (goes_across ? job.steps : 1) * SIDE * job.width;
    Patch patch = {place.matrix * job.len, job.columns, first_row + place.y,
                   first_column + SIDE * place.x, place.height, 0};

    if (job.axis != NO_AXIS) {
        if (job.is_product) {
            EACH(i, LANES) scratch.sums[i][threadIdx.x] = 0;
        } else {
            EACH(i, SIDE) scratch.totals[i][threadIdx.x] = identity(job.reduction);
        }
    }
    auto accumulate = [&](const T (&values)[LANES]) {
        bool along_rows = job.axis != ALONG_COLUMNS;
        if (!job.is_product) {
            double totals[SIDE];
            EACH(i, SIDE) totals[i] = scratch.totals[i][threadIdx.x];
            absorb(job.reduction, job.squares, along_rows, patch.mask, values, totals);
            EACH(i, SIDE) scratch.totals[i][threadIdx.x] = totals[i];
        } else if constexpr (HAS_PRODUCTS) {
            float sums[LANES];
            EACH(i, LANES) sums[i] = scratch.sums[i][threadIdx.x];
            u64 first = (u64)place.thin_block * SIDE;
            add_terms(job.factor, along_rows, place.matrix, patch, first, job.thin, values, sums);
            EACH(i, LANES) scratch.sums[i][threadIdx.x] = sums[i];
        }
    };
#pragma unroll 1
    for (u32 step = 0; step < job.steps; step++) {
        patch.clip(job.len);
        if (patch.mask == 0) break;
        interpret<T>(job.program, job.program_length, control, place.matrix, patch, accumulate);
        if (job.axis == ALONG_ROWS) {
            patch.column += SIDE * job.width;
        } else {
            patch.row += SIDE * patch.row_step;
        }
    }

    if (job.axis == NO_AXIS) return;
    if (!job.is_product) {
        Reduction reduction = job.reduction;
        double totals[SIDE];
        EACH(i, SIDE) totals[i] = scratch.totals[i][threadIdx.x];
        store_sums<1>(job, block, control, totals, scratch.total_entries,
                      [=](double a, double b) { return merge(reduction, a, b); });
    } else if constexpr (HAS_PRODUCTS) {
        float sums[LANES];
        EACH(i, LANES) sums[i] = scratch.sums[i][threadIdx.x];
        store_sums<SIDE>(job, block, control, sums, scratch.sum_entries,
                         [](float a, float b) { return a + b; });
    }
}

KERNEL(pass_f32, PassJob, THREADS, 2) {
    run_pass<float>(job, block, control);
}

// For expressions in which an i32 or i64 tensor takes part.
KERNEL(pass_f64, PassJob, THREADS, 1) {
    run_pass<double>(job, block, control);
}
