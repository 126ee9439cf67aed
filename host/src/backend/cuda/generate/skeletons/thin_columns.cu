// Sums down the columns of the body's results, times operand 0, which has THIN columns. A block
// takes 128 columns of `span` rows, and leaves a part of the product in operand 1.

KERNEL(NAME, Job, THREADS, BLOCKS) {
    __shared__ Four<float> totals[WARPS][4][WARP];
    const Grid grid = job.grid;
    Position position(grid, block);
    u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, span = grid.span;
    u64 top = (u64)position.row_block * span, side = (u64)position.column_block * 4 * WARP;
    Window window(position, grid.rows, grid.columns, top, side, span, 4 * WARP);
    Window for_rows(position, grid.rows, THIN, top, 0, span, THIN);
    Operand0 factor(job.operands[0], for_rows);
    Body body(job, window, control);

    Four<float> sums[4] = {};
    float product[LANES] = {};
#pragma unroll 1
    for (u32 row = QUADS * warp; row < window.rows; row += QUADS * WARPS) {
        Quads quads;
        EACH(i, QUADS) quads.place(i, window, row + i, 4 * lane);
        Body::Fetched fetched;
        body.fetch(quads, fetched);
        Four<float> weights[QUADS];
        EACH(i, QUADS) weights[i] = factor.load(for_rows, row + i, 0);
        float values[LANES];
        body.finish(quads, fetched, product, values);
        // Sums for columns outside the window go nowhere.
        EACH(i, QUADS) EACH(j, 4) {
            float value = IS_ZERO_OUTSIDE || quads.has_row[i] ? values[4 * i + j] : 0;
            EACH(k, THIN) sums[j].at[k] = fmaf(value, weights[i].at[k], sums[j].at[k]);
        }
    }
    body.report(control);

    EACH(j, 4) totals[warp][j][lane] = sums[j];
    __syncthreads();
    if (warp >= 4 || 4 * lane + warp >= window.columns) return;
    Four<float> total = {};
    EACH(other, WARPS) EACH(k, THIN) total.at[k] += totals[other][warp][lane].at[k];
    Operand1 result(job.operands[1], Window(position, grid.columns, THIN, side, 0, 4 * WARP, THIN));
    result.after(position.row_block).store(4 * lane + warp, 0, THIN, total.at);
}
