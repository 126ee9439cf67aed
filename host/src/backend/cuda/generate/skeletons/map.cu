// Elementwise work. If it GOES_ACROSS, a thread's quads lie along one row, and else down one column.
//
// It may start from a product of depth THIN, of operands 0 and 1. Or it may leave something of
// the body's results in operand 0: the block's part of a FOLD, or top-k's count of FIRST_DIGITS.

KERNEL(NAME, Job, THREADS, BLOCKS) {
    const Grid grid = job.grid;
    Position position(grid, block);
    u32 width_bits = AXES == 1 ? 8 : grid.width_bits, height = THREADS >> width_bits, span = grid.span;
    u32 x = threadIdx.x & ((1u << width_bits) - 1), y = AXES == 1 ? 0 : threadIdx.x >> width_bits;
    u32 rows = GOES_ACROSS ? height : span, columns = GOES_ACROSS ? span : 4u << width_bits;
    Window window(position, grid.rows, grid.columns, (u64)position.row_block * rows,
                  (u64)position.column_block * columns, rows, columns);
    Body body(job, window, control);
    float product[LANES] = {};
    Result results[LANES];
#ifdef FOLD
    Result total = identity<FOLD, Result>();
#endif
#ifdef FIRST_DIGITS
    __shared__ Bins bins;
    bins.clear();
#endif

    u32 start = 0;
#if defined(FOLD) || defined(FIRST_DIGITS)
#pragma unroll 1
    for (; start < (GOES_ACROSS ? window.columns : window.rows); start += GOES_ACROSS ? LANES << width_bits : QUADS * height)
#endif
    {
        Quads quads;
        EACH(i, QUADS) {
            if (GOES_ACROSS) quads.place(i, window, y, start + 4 * ((i << width_bits) + x));
            if (!GOES_ACROSS) quads.place(i, window, start + i * height + y, 4 * x);
        }
        Body::Fetched fetched;
        body.fetch(quads, fetched);
#ifdef THIN
        Window for_rows(position, grid.rows, THIN, window.top, 0, rows, THIN);
        Window for_columns(position, grid.columns, THIN, window.side, 0, columns, THIN);
        Operand0 left(job.operands[0], for_rows);
        Operand1 right(job.operands[1], for_columns);
        Four<float> a[QUADS], b[4];
        EACH(i, QUADS) a[i] = left.load(for_rows, quads.row[i], 0);
        EACH(j, 4) b[j] = right.load(for_columns, 4 * x + j, 0);
        EACH(e, LANES) EACH(k, THIN) product[e] = fmaf(a[e / 4].at[k], b[e % 4].at[k], product[e]);
#endif
        body.finish(quads, fetched, product, results);
#ifdef FOLD
        total = merge_lanes<FOLD>(quads, results, total);
#endif
#ifdef FIRST_DIGITS
        EACH(e, LANES) if (quads.has(e)) bins.count(rank_of(results[e]) >> digit_shift(0));
#endif
    }
    body.report(control);

#ifdef FOLD
    total = merge_threads<FOLD, true>(total, THREADS);
    if (threadIdx.x == 0) ((double*)job.operands[0].address)[block] = total;
#endif
#ifdef FIRST_DIGITS
    bins.add_to((u64*)job.operands[0].address + position.matrix * job.operands[0].inner);
#endif
}
