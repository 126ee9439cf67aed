// The body starts from the product of operand 0 and the transpose of operand 1. What else it needs
// is on its way while that is summed, except on tensor cores, which leave no registers for it.

typedef TILE Sums;
static_assert(Sums::QUADS == QUADS, "the body takes a thread's sums");

KERNEL(NAME, Job, THREADS, BLOCKS) {
    __shared__ Sums::Shared shared;
    const Grid grid = job.grid;
    Position position(grid, block);
    u64 top = (u64)position.row_block * Sums::ROWS, side = (u64)position.column_block * Sums::COLUMNS;
    u32 depth = grid.thin;
    Window window(position, grid.rows, grid.columns, top, side, Sums::ROWS, Sums::COLUMNS);
    Body body(job, window, control);
    Quads quads;
    EACH(i, QUADS) quads.place(i, window, Sums::row(i), Sums::column(i));
    Body::Fetched fetched;
    if (!Sums::USES_TENSOR_CORES) body.fetch(quads, fetched);

    auto left = factor<Sums::Left, !IS_TRANSPOSED_0>(TileOf<Operand0, IS_TRANSPOSED_0>(
        job.operands[0], position, grid.rows, depth, top, 0, Sums::ROWS, depth));
    auto right = factor<Sums::Right, !IS_TRANSPOSED_1>(TileOf<Operand1, IS_TRANSPOSED_1>(
        job.operands[1], position, grid.columns, depth, side, 0, Sums::COLUMNS, depth));
    Sums tile;
    tile.multiply(shared, left, right, depth);
    if (Sums::USES_TENSOR_CORES) body.fetch(quads, fetched);
    Result results[LANES];
    body.finish(quads, fetched, tile.sums, results);
    body.report(control);
}
