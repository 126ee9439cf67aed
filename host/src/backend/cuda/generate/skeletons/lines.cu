// A reduction along short rows, and the ops that use its result, in one walk. A run of threads
// keeps its row in registers.

KERNEL(NAME, Job, THREADS, BLOCKS) {
    const Grid grid = job.grid;
    Position position(grid, block, true);
    u32 width_bits = grid.width_bits, height = THREADS >> width_bits;
    u32 x = threadIdx.x & ((1u << width_bits) - 1);
    Window window(position, grid.rows, grid.columns, (u64)position.row_block * height, 0, height, LANES * THREADS);
    Body body(job, window, control);
    Quads quads;
    EACH(i, QUADS) quads.place(i, window, threadIdx.x >> width_bits, 4 * ((i << width_bits) + x));
    Body::Fetched fetched;
    body.fetch(quads, fetched);
    float product[LANES] = {};
    Result results[LANES];
    body.finish(quads, fetched, product, results);
    body.report(control);
}
