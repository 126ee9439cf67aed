// Sums along the rows of the body's results, times operand 0, which has THIN columns. A thread
// has four rows. Each run of `span` columns leaves a part of the product in operand 1.

KERNEL(NAME, Job, THREADS, BLOCKS) {
    __shared__ float totals[WARPS][16];
    const Grid grid = job.grid;
    Position position(grid, block);
    u32 width_bits = grid.width_bits, width = 1u << width_bits, rows = 4 * THREADS >> width_bits, span = grid.span;
    u64 top = (u64)position.row_block * rows, side = (u64)position.column_block * span;
    Window window(position, grid.rows, grid.columns, top, side, rows, span);
    Window for_columns(position, grid.columns, THIN, side, 0, span, THIN);
    Operand0 factor(job.operands[0], for_columns);
    Body body(job, window, control);

    float sums[16] = {}, product[LANES] = {};
#pragma unroll 1
    for (u32 column = 4 * (threadIdx.x & (width - 1)); column < window.columns; column += 4 * width) {
        Quads quads;
        EACH(i, 4) quads.place(i, window, 4 * (threadIdx.x >> width_bits) + i, column);
        Body::Fetched fetched;
        body.fetch(quads, fetched);
        Four<float> weights[4];
        EACH(j, 4) weights[j] = factor.load(column + j, 0, HAS_FULL_QUADS || column + j < window.columns ? THIN : 0);
        float values[LANES];
        body.finish(quads, fetched, product, values);
        // Sums for rows outside the window go nowhere.
        EACH(i, 4) EACH(j, 4) {
            float value = HAS_FULL_QUADS || quads.has(4 * i + j) ? values[4 * i + j] : 0;
            EACH(k, THIN) sums[4 * i + k] = fmaf(value, weights[j].at[k], sums[4 * i + k]);
        }
    }
    body.report(control);

    float total = warp_totals(sums);
    if (threadIdx.x % WARP < 16) totals[threadIdx.x / WARP][threadIdx.x % WARP] = total;
    __syncthreads();
    u32 row = threadIdx.x / 4, k = threadIdx.x % 4, warps = width / WARP;
    if (row >= window.rows || k >= THIN) return;
    total = 0;
#pragma unroll 1
    for (u32 warp = 0; warp < warps; warp++) total += totals[row / 4 * warps + warp][threadIdx.x % 16];
    Operand1 result(job.operands[1], Window(position, grid.rows, THIN, top, 0, rows, THIN));
    *result.after(position.column_block).at(row, k) = total;
}
