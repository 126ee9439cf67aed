// Sums, extremes and norms. They accumulate in f64, so counts are exact and squares can't
// overflow or underflow.

enum Reduction : u8 { SUM, LEAST, GREATEST };

DEVICE double identity(Reduction reduction) {
    double infinity = __uint_as_float(INFINITE_BITS);
    return reduction == SUM ? 0 : reduction == LEAST ? infinity : -infinity;
}

DEVICE double merge(Reduction reduction, double total, double part) {
    if (reduction == SUM) return total + part;
    return reduction == LEAST ? minimum(part, total) : maximum(part, total);
}

// Folds the patch into a total for each of its rows, or for each of its columns.
template <class T>
DEVICE void absorb(Reduction reduction, bool squares, bool along_rows, u32 mask,
                   const T (&values)[LANES], double (&totals)[SIDE]) {
    EACH(line, SIDE) EACH(at, SIDE) {
        u32 in_row = SIDE * line + at, in_column = SIDE * at + line;
        double value = along_rows ? values[in_row] : values[in_column];
        if (mask >> (along_rows ? in_row : in_column) & 1) {
            totals[line] = merge(reduction, totals[line], squares ? value * value : value);
        }
    }
}
