// Orthonormalisation as Cholesky QR in f64: G = A^T A = R^T R, and then A R^-1. That is
// Gram-Schmidt's result, in two walks over A. Zeros give what the careful path would, since a
// matrix of them is replaced by its filler columns.

// Rounding errors in G reach a result's column times the squared norm of its column of R^-1, with
// A's columns scaled to unit length. Below this, they stay under f32's own. Any other matrix takes
// the careful path, and so does a non-finite one.
constexpr double DOUBTFUL = 1e8;

enum Verdict : u32 { ORDINARY, ALL_ZEROS, DONE_CAREFULLY };

// Some rows of one matrix.
struct Rows {
    float* first;
    u64 down, across, top, rows;
    u32 columns;
    bool is_filler;

    DEVICE Rows(const OrthonormalizeJob& job, u32 matrix, u64 top, u64 most)
        : down(job.target.row_stride), across(job.target.column_stride), top(top),
          rows(smaller(most, job.rows - top)), columns(job.columns), is_filler(false) {
        first = element<float>(job.target, matrix * job.rows * job.columns) + top * down;
    }

    DEVICE bool has_vectors() const {
        return across == 1 && ((u64)first / sizeof(float) | down | columns) % 4 == 0;
    }

    // Zeros outside.
    DEVICE Four<float> load(u64 row, u32 column) const {
        Four<float> quad = {};
        if (row >= rows || column >= columns) return quad;
        const float* at = first + row * down + column * across;
        if (!is_filler && has_vectors()) return *(const Four<float>*)at;
        EACH(j, 4) {
            if (column + j >= columns) continue;
            quad.at[j] = is_filler ? filler(top + row, column + j, 1) : at[j * across];
        }
        return quad;
    }

    DEVICE void store(u64 row, u32 column, Four<float> quad) const {
        if (row >= rows || column >= columns) return;
        float* at = first + row * down + column * across;
        if (has_vectors()) return (void)(*(Four<float>*)at = quad);
        EACH(j, 4) if (column + j < columns) at[j * across] = quad.at[j];
    }
};

// What epsilon shortens a column to, given what is left of its squared norm.
DEVICE double length_of(const OrthonormalizeJob& job, double pivot, bool is_filler) {
    return is_filler ? 1 : sqrt(pivot) / (sqrt(pivot) + job.epsilon);
}

// Up to four columns take one block, and one launch.

constexpr u32 THIN_THREADS = 512;
constexpr u32 ROWS_IN_FLIGHT = 4;

DEVICE void sum_thin_gram(const Rows& matrix, double (&gram)[16]) {
    __shared__ double warp_sums[THIN_THREADS / WARP][16];
    double sums[16] = {};
#pragma unroll 1
    for (u64 row = threadIdx.x; row < matrix.rows; row += ROWS_IN_FLIGHT * THIN_THREADS) {
        Four<float> x[ROWS_IN_FLIGHT];
        EACH(n, ROWS_IN_FLIGHT) x[n] = matrix.load(row + n * THIN_THREADS, 0);
        EACH(n, ROWS_IN_FLIGHT) EACH(i, 4) EACH(j, 4) {
            if (i <= j) sums[4 * i + j] = fma((double)x[n].at[i], (double)x[n].at[j], sums[4 * i + j]);
        }
    }
    double total = warp_totals(sums);
    if (threadIdx.x % WARP < 16) warp_sums[threadIdx.x / WARP][threadIdx.x % WARP] = total;
    __syncthreads();
    if (threadIdx.x < 16) {
        total = 0;
        for (u32 warp = 0; warp < blockDim.x / WARP; warp++) total += warp_sums[warp][threadIdx.x];
        gram[threadIdx.x] = total;
    }
    __syncthreads();
}

// The block has THIN_THREADS, or else a thread for each row.
KERNEL(orthonormalize_thin, OrthonormalizeJob, THIN_THREADS) {
    __shared__ double gram[16];
    Rows matrix(job, block, 0, job.rows);
#pragma unroll 1
    for (;; matrix.is_filler = true) {
        sum_thin_gram(matrix, gram);
        if (matrix.is_filler || gram[0] + gram[5] + gram[10] + gram[15] != 0) break;
    }

    // R has reciprocals on its diagonal. Columns that the matrix lacks are the identity's.
    double r[4][4], inverse[4][4], lengths[4];
    bool is_safe = true;
    EACH(i, 4) EACH(j, 4) {
        if (j < i) continue;
        double left = j == i && j >= matrix.columns ? 1 : gram[4 * i + j];
        EACH(k, 4) if (k < i) left = fma(-r[k][i], r[k][j], left);
        if (j == i) lengths[j] = length_of(job, left, matrix.is_filler);
        r[i][j] = j == i ? 1 / sqrt(left) : left * r[i][i];
    }
    EACH(j, 4) {
        double growth = 0;
        EACH(i, 4) {
            if (i > j) continue;
            double sum = i == j;
            EACH(k, 4) if (i <= k && k < j) sum = fma(-inverse[i][k], r[k][j], sum);
            inverse[i][j] = sum * r[j][j];
            growth += gram[5 * i] * inverse[i][j] * inverse[i][j];
        }
        is_safe &= growth < DOUBTFUL;
    }
    if (!is_safe) return gram_schmidt(job, block);

#pragma unroll 1
    for (u64 row = threadIdx.x; row < matrix.rows; row += ROWS_IN_FLIGHT * THIN_THREADS) {
        Four<float> x[ROWS_IN_FLIGHT];
        EACH(n, ROWS_IN_FLIGHT) x[n] = matrix.load(row + n * THIN_THREADS, 0);
        EACH(n, ROWS_IN_FLIGHT) {
            Four<float> y;
            EACH(j, 4) {
                double sum = 0;
                EACH(i, 4) if (i <= j) sum = fma((double)x[n].at[i], inverse[i][j], sum);
                y.at[j] = sum * lengths[j];
            }
            matrix.store(row + n * THIN_THREADS, 0, y);
        }
    }
}

// Wider matrices take four launches: parts of G, their sum, the inverse, and the product. The widest
// take those of panels.cu before the inverse. After each matrix in `grams` comes a copy of its diagonal.

typedef Tile<double, 64, 64, 16, 1, 1> Square;

DEVICE double* gram_of(const OrthonormalizeJob& job, u32 matrix) {
    return job.grams + matrix * (job.columns + 1) * job.columns;
}

// It stops at the first value that isn't zero, which is usually among the first few.
DEVICE bool is_all_zeros(const Rows& part) {
    u32 row_quads = (part.columns + 3) / 4;
#pragma unroll 1
    for (u64 first = 0; first < part.rows * row_quads; first += THREADS) {
        Four<float> x = part.load((first + threadIdx.x) / row_quads, (first + threadIdx.x) % row_quads * 4);
        if (__syncthreads_or(x.at[0] != 0 || x.at[1] != 0 || x.at[2] != 0 || x.at[3] != 0)) return false;
    }
    return true;
}

// A block takes one tile of G's upper triangle, over one part of the rows. For a part of zeros it
// sums the filler's, in case all other parts are zeros too.
KERNEL(gram_parts, OrthonormalizeJob, THREADS, 2) {
    __shared__ Square::Shared shared;
    u32 columns = job.columns, tiles = (columns + Square::ROWS - 1) / Square::ROWS;
    u32 top = block / tiles % tiles * Square::ROWS, side = block % tiles * Square::ROWS;
    u32 part = block / (tiles * tiles), count = job.part_count;
    if (top > side) return;
    Rows rows(job, part / count, part % count * job.span, job.span);
    rows.is_filler = is_all_zeros(rows);
    if (side == 0 && threadIdx.x == 0) job.zero_parts[part] = rows.is_filler;

    auto left = factor<Square::Left, false>([&](u32 row, u32 column) { return rows.load(row, top + column); });
    auto right = factor<Square::Right, false>([&](u32 row, u32 column) { return rows.load(row, side + column); });
    Square tile;
    tile.multiply(shared, left, right, rows.rows);
    double* result = job.parts + (u64)part * columns * columns;
    EACH(quad, Square::QUADS) EACH(j, 4) {
        u32 row = top + tile.row(quad), column = side + tile.column(quad) + j;
        if (row < columns && column < columns) result[(u64)row * columns + column] = tile.sums[4 * quad + j];
    }
}

KERNEL(gram_sum, OrthonormalizeJob, THREADS) {
    u64 columns = job.columns, len = columns * columns;
    u32 blocks = (len + THREADS - 1) / THREADS, matrix = block / blocks, count = job.part_count;
    u64 at = (u64)(block % blocks) * THREADS + threadIdx.x;
    if (at >= len) return;
    u64 row = at / columns, column = at - row * columns;
    const double* terms = job.parts + (u64)matrix * count * len + (row <= column ? at : column * columns + row);
    const u32* zero_parts = job.zero_parts + (u64)matrix * count;
    double sum = 0, filler_sum = 0;
    bool is_zero = true;
#pragma unroll 8
    for (u32 part = 0; part < count; part++) {
        double term = terms[part * len];
        bool is_filler = zero_parts[part];
        sum += is_filler ? 0 : term;
        filler_sum += term;
        is_zero &= is_filler;
    }
    double* gram = gram_of(job, matrix);
    gram[at] = is_zero ? filler_sum : sum;
    if (row == column) gram[len + row] = is_zero ? filler_sum : sum;
    if (at == 0) job.verdicts[matrix] = is_zero ? ALL_ZEROS : ORDINARY;
}

// Eliminates with one barrier for each column, and a warp for each row. It leaves the pivots on the
// diagonal, and to their left R^-T with its rows scaled to a unit diagonal.
template <u32 CELLS>
DEVICE void eliminate_in_registers(double* gram, u32 size, u32 pitch) {
    __shared__ double lines[2][CELLS * WARP];
    u32 x = threadIdx.x % WARP, y = threadIdx.x / WARP;
    double cells[CELLS][CELLS];
    EACH(i, CELLS) EACH(j, CELLS) {
        u32 row = i * WARP + y, column = j * WARP + x;
        cells[i][j] = row < size && column < size ? gram[row * pitch + column] : 0;
    }
    EACH(group, CELLS) {
#pragma unroll 1
        for (u32 k = group * WARP; k < smaller(size, (group + 1) * WARP); k++) {
            double* line = lines[k % 2];
            if (y == k % WARP) EACH(j, CELLS) line[j * WARP + x] = cells[group][j];
            if (y == k % WARP && x == y) line[k] = 1 / cells[group][group];
            __syncthreads();
            EACH(i, CELLS) {
                if (i < group || i * WARP + y <= k) continue;
                double factor = -line[i * WARP + y] * line[k];
                EACH(j, CELLS) {
                    cells[i][j] = j * WARP + x == k ? factor : fma(factor, line[j * WARP + x], cells[i][j]);
                }
            }
        }
    }
    // Or the compiler keeps the addresses from the loads, and spills them.
    asm volatile("" : "+l"(gram), "+r"(size), "+r"(pitch), "+r"(x), "+r"(y));
    EACH(i, CELLS) EACH(j, CELLS) {
        u32 row = i * WARP + y, column = j * WARP + x;
        if (row < size && column <= row) gram[row * pitch + column] = cells[i][j];
    }
    __syncthreads();
}

// Replaces G's lower triangle by R^-T, or else does the whole matrix carefully. One that is too
// wide for registers has been eliminated in panels.
KERNEL(invert_gram, OrthonormalizeJob, MOST_THREADS) {
    double* gram = gram_of(job, block);
    u64 size = job.columns;
    if (size <= WARP) {
        eliminate_in_registers<1>(gram, size, size);
    } else if (size <= 2 * WARP) {
        eliminate_in_registers<2>(gram, size, size);
    } else if (size <= 4 * WARP) {
        eliminate_in_registers<4>(gram, size, size);
    }
    bool is_safe = true, is_filler = job.verdicts[block] == ALL_ZEROS;
#pragma unroll 1
    for (u64 row = threadIdx.x / WARP; row < size; row += MOST_THREADS / WARP) {
        double *cells = gram + row * size, pivot = cells[row], growth[1] = {};
        double scale = 1 / sqrt(pivot), length = length_of(job, pivot, is_filler);
        __syncwarp();
#pragma unroll 1
        for (u64 first = threadIdx.x % WARP; first <= row; first += 4 * WARP) {
            // The loads come first, or each would wait for the store before it.
            double values[4];
            EACH(n, 4) {
                u64 column = first + n * WARP;
                values[n] = column < row ? cells[column] * scale : scale;
                if (column <= row) growth[0] += gram[size * size + column] * values[n] * values[n];
            }
            EACH(n, 4) if (first + n * WARP <= row) cells[first + n * WARP] = values[n] * length;
        }
        is_safe &= warp_totals(growth) < DOUBTFUL;
    }
    if (__syncthreads_and(is_safe)) return;
    if (threadIdx.x == 0) job.verdicts[block] = DONE_CAREFULLY;
    gram_schmidt(job, block);
}

// A = A R^-1 in place. A block takes whole rows from right to left, since no column of the
// result needs those to its right.
KERNEL(apply_inverse, OrthonormalizeJob, THREADS, 2) {
    __shared__ Square::Shared shared;
    u32 blocks = (job.rows + Square::ROWS - 1) / Square::ROWS, matrix = block / blocks;
    if (job.verdicts[matrix] == DONE_CAREFULLY) return;
    Rows rows(job, matrix, (u64)(block % blocks) * Square::ROWS, Square::ROWS);
    rows.is_filler = job.verdicts[matrix] == ALL_ZEROS;
    const double* inverse = gram_of(job, matrix);
    u32 columns = rows.columns;
#pragma unroll 1
    for (u32 end = columns, side; end > 0; end = side) {
        side = (end - 1) / Square::COLUMNS * Square::COLUMNS;
        auto left = factor<Square::Left, true>([&](u32 row, u32 k) { return rows.load(row, k); });
        auto right = factor<Square::Right, true>([&](u32 row, u32 k) {
            Four<double> quad = {};
            row += side;
            EACH(j, 4) if (row < columns && k + j <= row) quad.at[j] = inverse[(u64)row * columns + k + j];
            return quad;
        });
        Square tile;
        tile.multiply(shared, left, right, end);
        EACH(quad, Square::QUADS) {
            Four<float> values;
            EACH(j, 4) values.at[j] = tile.sums[4 * quad + j];
            rows.store(tile.row(quad), side + tile.column(quad), values);
        }
    }
}
