// Matrix products, a patch of the largest operand at a time.
//
// The other operands are factors: plain f32 tensors whose elements are their matrices. A factor's
// rows run along an axis of the patch, and its columns along the product's third, thin axis.

// The mask of the lanes in the rows of `rows` and in the first `columns` columns.
DEVICE u32 rectangle(u32 rows, u64 columns) {
    return rows * ((1u << (u32)smaller<u64>(SIDE, columns)) - 1);
}

// The factor's rows for the patch's rows, from column `first` of `count`.
DEVICE void load_for_rows(const Tensor& factor, u32 matrix, const Patch& patch, u64 first, u64 count,
                          float (&values)[LANES]) {
    u64 down = factor.row_stride, across = factor.column_stride;
    float* corner = element<float>(factor, matrix) + patch.row * down + first * across;
    u32 mask = rectangle(patch.mask & FIRST_COLUMN, count - first);
    Window<float>{corner, down * patch.row_step, across, mask}.load(values);
}

// The factor's rows for the patch's columns.
DEVICE void load_for_columns(const Tensor& factor, u32 matrix, const Patch& patch, u64 first,
                             u64 count, float (&values)[LANES]) {
    u64 down = factor.row_stride, across = factor.column_stride;
    float* corner = element<float>(factor, matrix) + patch.column * down + first * across;
    u32 rows = FIRST_COLUMN >> SIDE * (SIDE - __popc(patch.mask & 0xf));
    Window<float>{corner, down, across, rectangle(rows, count - first)}.load(values);
}

// A product whose result is the largest operand.
struct Factors {
    Tensor for_rows, for_columns;
    u64 depth;
};
static_assert(sizeof(Factors) == 104, "as in matmul.rs");

template <class T>
DEVICE void multiply(const Factors& factors, u32 matrix, const Patch& patch, T (&values)[LANES]) {
    float sums[LANES] = {};
#pragma unroll 1
    for (u64 first = 0; first < factors.depth; first += SIDE) {
        float a[LANES], b[LANES];
        load_for_rows(factors.for_rows, matrix, patch, first, factors.depth, a);
        load_for_columns(factors.for_columns, matrix, patch, first, factors.depth, b);
        EACH(i, SIDE) EACH(j, SIDE) EACH(k, SIDE) {
            sums[SIDE * i + j] = fmaf(a[SIDE * i + k], b[SIDE * j + k], sums[SIDE * i + j]);
        }
    }
    EACH(lane, LANES) values[lane] = sums[lane];
}

// Adds the patch's terms to `sums`, which has four of the thin axis for each row of the patch,
// or for each of its columns.
DEVICE void add_terms(const Tensor& factor, bool along_rows, u32 matrix, const Patch& patch,
                      u64 first, u64 count, const float (&values)[LANES], float (&sums)[LANES]) {
    float weights[LANES];
    if (along_rows) {
        load_for_columns(factor, matrix, patch, first, count, weights);
        EACH(i, SIDE) EACH(j, SIDE) {
            float value = patch.mask >> (SIDE * i + j) & 1 ? values[SIDE * i + j] : 0;
            EACH(k, SIDE) sums[SIDE * i + k] = fmaf(value, weights[SIDE * j + k], sums[SIDE * i + k]);
        }
    } else {
        load_for_rows(factor, matrix, patch, first, count, weights);
        EACH(i, SIDE) EACH(j, SIDE) {
            float value = patch.mask >> (SIDE * i + j) & 1 ? values[SIDE * i + j] : 0;
            EACH(k, SIDE) sums[SIDE * j + k] = fmaf(value, weights[SIDE * i + k], sums[SIDE * j + k]);
        }
    }
}

// The sums that an earlier launch's blocks left of a product, one part after another.
struct Parts {
    Tensor first;
    u64 count, len;
};
static_assert(sizeof(Parts) == 64, "as in matmul.rs");

template <class T>
DEVICE void add_parts(const Parts& parts, const Patch& patch, T (&values)[LANES]) {
    float sums[LANES] = {};
    Window<float> part = window<float>(parts.first, patch);
#pragma unroll 1
    for (u64 done = 0; done < parts.count; done++, part.first += parts.len) {
        float terms[LANES];
        part.load(terms);
        EACH(lane, LANES) sums[lane] += terms[lane];
    }
    EACH(lane, LANES) values[lane] = sums[lane];
}
