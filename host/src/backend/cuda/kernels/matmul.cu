// Matrix products, a patch of the largest operand at a time.
//
// The other operands are factors: plain f32 tensors whose elements are their matrices. A factor's
// rows run along an axis of the patch, and its columns along the product's third, thin axis.

// The factor's rows for the patch's rows, from column `first` on.
DEVICE Window<float> for_rows(const Tensor& factor, u32 matrix, const Patch& patch, u64 first) {
    u64 down = factor.row_stride, across = factor.column_stride;
    float* corner = element<float>(factor, matrix) + patch.row * down + first * across;
    return {corner, down * patch.row_step, across, patch.mask & FIRST_COLUMN};
}

// The factor's rows for the patch's columns.
DEVICE Window<float> for_columns(const Tensor& factor, u32 matrix, const Patch& patch, u64 first) {
    u64 down = factor.row_stride, across = factor.column_stride;
    float* corner = element<float>(factor, matrix) + patch.column * down + first * across;
    return {corner, down, across, FIRST_COLUMN >> SIDE * (SIDE - __popc(patch.mask & 0xf))};
}

// Loads the next four of the `count` columns that those rows have left, and moves past them.
DEVICE void take_columns(Window<float>& rows, u64 count, float (&values)[LANES]) {
    u32 mask = rows.mask * ((1u << (u32)smaller<u64>(SIDE, count)) - 1);
    // Or the compiler keeps what it derives from these across a loop, and spills it.
    asm("" : "+l"(rows.down), "+l"(rows.across), "+r"(rows.mask));
    Window<float>{rows.first, rows.down, rows.across, mask}.load(values);
    rows.first += SIDE * rows.across;
}

// A product whose result is the largest operand.
struct Factors {
    Tensor for_rows, for_columns;
    u64 depth;
};
static_assert(sizeof(Factors) == 120, "as in matmul.rs");

template <class T>
DEVICE void multiply(const Factors& factors, u32 matrix, const Patch& patch, T (&values)[LANES]) {
    float sums[LANES] = {};
    Window<float> left = for_rows(factors.for_rows, matrix, patch, 0);
    Window<float> right = for_columns(factors.for_columns, matrix, patch, 0);
#pragma unroll 1
    for (i64 depth = factors.depth; depth > 0; depth -= SIDE) {
        float a[LANES], b[LANES];
        take_columns(left, depth, a);
        take_columns(right, depth, b);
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
    Window<float> rows = along_rows ? for_columns(factor, matrix, patch, first)
                                    : for_rows(factor, matrix, patch, first);
    take_columns(rows, count - first, weights);
    if (along_rows) {
        EACH(i, SIDE) EACH(j, SIDE) {
            float value = patch.mask >> (SIDE * i + j) & 1 ? values[SIDE * i + j] : 0;
            EACH(k, SIDE) sums[SIDE * i + k] = fmaf(value, weights[SIDE * j + k], sums[SIDE * i + k]);
        }
    } else {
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
static_assert(sizeof(Parts) == 72, "as in matmul.rs");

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
