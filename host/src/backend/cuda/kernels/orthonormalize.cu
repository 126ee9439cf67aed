// The careful path: Gram-Schmidt in f64, where no f32 column's norm can overflow or underflow.
// A block takes one matrix, and a thread the same rows of every column.

constexpr u32 MOST_THREADS = 1024;

// A column that keeps less than this share of its norm is dependent.
constexpr double DEPENDENT = 1e-8;
// One that keeps less than this has lost digits, and is projected once more.
constexpr double CANCELLED = 0.7;

// Plain f32 matrices. cholesky.cu says what it keeps in the working memory.
struct OrthonormalizeJob {
    Tensor target;
    u64 rows, columns;
    double epsilon;
    // Working memory for the careful path: the matrices, column by column. It comes after the last
    // use of `parts`, and may be the same memory.
    double* wide;
    double *grams, *parts;
    u32 *zero_parts, *verdicts;
    // Blocks that share a Gram matrix each sum over this many rows.
    u64 span, part_count;
    // For the kernels in panels.cu.
    u64 panel;
    // That of the matrices' own bucket, since a launch serves several.
    Control* control;
};
static_assert(sizeof(OrthonormalizeJob) == 152, "as in orthonormalize.rs");

// What stands in for a zero or dependent column, before the others are taken out of it.
DEVICE float filler(u64 row, u64 column, u32 attempt) {
    return random_unit(random_bits(random_bits(column, attempt), row)) - 0.5f;
}

// Sums the first `count` values over the block. Warps without rows add zeros, so the result
// doesn't depend on the other matrices, which set the block's size.
template <u32 N>
DEVICE void sum_over_block(double (&values)[N], u32 count) {
    __shared__ double warp_sums[MOST_THREADS / WARP][N];
    EACH(i, N) {
        if (i >= count) continue;
        for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
            values[i] += __shfl_xor_sync(WHOLE_WARP, values[i], distance);
        }
        if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP][i] = values[i];
    }
    __syncthreads();
    EACH(i, N) values[i] = 0;
    for (u32 warp = 0; warp < blockDim.x / WARP; warp++) {
        EACH(i, N) values[i] += i < count ? warp_sums[warp][i] : 0;
    }
    __syncthreads();
}

#define EACH_OWN_ROW(row, rows) for (u64 row = threadIdx.x; row < (rows); row += blockDim.x)

// Sets each element to `value_at(row)`, and returns the norm.
template <class ValueAt>
DEVICE double fill_column(double* column, u64 rows, ValueAt value_at) {
    double squares[1] = {};
#pragma unroll 1
    EACH_OWN_ROW(row, rows) {
        double value = column[row] = value_at(row);
        squares[0] = fma(value, value, squares[0]);
    }
    sum_over_block(squares, 1);
    return sqrt(squares[0]);
}

// Takes the unit columns before `column` out of it, four at a time. Returns the norm that is left.
DEVICE double project_out(const double* basis, double* column, u64 rows, double norm) {
#pragma unroll 1
    for (; basis < column; basis += SIDE * rows) {
        u32 count = 0;
        EACH(i, SIDE) count += basis + i * rows < column;
        double overlaps[SIDE] = {};
#pragma unroll 2
        EACH_OWN_ROW(row, rows) {
            EACH(i, SIDE) {
                if (i < count) overlaps[i] = fma(basis[i * rows + row], column[row], overlaps[i]);
            }
        }
        sum_over_block(overlaps, count);
        norm = fill_column(column, rows, [&](u64 row) {
            double value = column[row];
            EACH(i, SIDE) {
                if (i < count) value = fma(basis[i * rows + row], -overlaps[i], value);
            }
            return value;
        });
    }
    return norm;
}

DEVICE void gram_schmidt(const OrthonormalizeJob& job, u32 matrix) {
    u64 rows = job.rows, first = matrix * rows * job.columns;
    double* basis = job.wide + first;
#pragma unroll 1
    for (u64 index = 0; index < job.columns; index++) {
        double* column = basis + index * rows;
        double norm;
        u32 attempt = 0;
        for (;; attempt++) {
            double whole = norm = fill_column(column, rows, [&](u64 row) {
                if (attempt == 0) return get(job.target, job.control, first + row * job.columns + index);
                return (double)filler(row, index, attempt);
            });
#pragma unroll 1
            for (u32 sweep = 0; sweep < 2; sweep++) {
                norm = project_out(basis, column, rows, norm);
                if (!(norm < CANCELLED * whole)) break;
            }
            // A non-finite column must stay so, for the overflow to be seen.
            if (norm > DEPENDENT * whole || !is_finite(norm)) break;
        }
        double factor = 1 / norm, length = attempt == 0 ? norm / (norm + job.epsilon) : 1;
#pragma unroll 1
        EACH_OWN_ROW(row, rows) {
            double unit = column[row] *= factor;
            set(job.target, job.control, first + row * job.columns + index, unit * length);
        }
    }
}
