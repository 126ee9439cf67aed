// Reductions along the rows and the columns of a tile of up to 128 x 128, and the ops that use
// their results, in one walk. A block keeps its tile in registers.
//
// Eight threads share a row. A thread has ROW_QUADS quads in each of its rows, 32 apart both ways.

KERNEL(NAME, Job, THREADS, BLOCKS) {
    const Grid grid = job.grid;
    Position position(grid, block, true);
    Window window(position, grid.rows, grid.columns, 0, 0, TILE_SIDE, TILE_SIDE);
    Body body(job, window, control);
    Quads quads;
    EACH(i, QUADS) {
        u32 row = threadIdx.x / ROW_THREADS + i / ROW_QUADS * (THREADS / ROW_THREADS);
        quads.place(i, window, row, 4 * (i % ROW_QUADS * ROW_THREADS + threadIdx.x % ROW_THREADS));
    }
    Body::Fetched fetched;
    body.fetch(quads, fetched);
    float product[LANES] = {};
    Result results[LANES];
    body.finish(quads, fetched, product, results);
    body.report(control);
}
