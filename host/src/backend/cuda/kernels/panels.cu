// Elimination for a Gram matrix that is too wide for one block's registers. It leaves what
// `eliminate_in_registers` would.
//
// A panel is PANEL rows, and takes three launches. Right of the diagonal its rows then hold R, and
// left of it R^-T, both scaled so that the panel's own square of R^-T has a unit diagonal.

constexpr u32 PANEL = Square::ROWS;

// One panel of one matrix, in squares of PANEL x PANEL.
struct Panel {
    double *gram, *first;
    u32 size, top, rows;

    DEVICE Panel(const OrthonormalizeJob& job, u32 matrix)
        : gram(gram_of(job, matrix)), size(job.columns), top(job.panel * PANEL),
          rows(smaller(PANEL, size - top)) {
        first = gram + (u64)top * size;
    }

    static DEVICE u32 count(const OrthonormalizeJob& job) { return (job.columns + PANEL - 1) / PANEL; }

    DEVICE double pivot(u32 row) const { return first[(u64)row * size + top + row]; }

    // From its square that starts at column `side`, with zeros outside the matrix. The square on the
    // diagonal is its triangle of R^-T.
    DEVICE Four<double> load(u32 side, u32 row, u32 column) const {
        Four<double> quad = {};
        EACH(j, 4) {
            if (row >= rows || side + column + j >= size) continue;
            bool is_stored = side != top || column + j < row;
            quad.at[j] = is_stored ? first[(u64)row * size + side + column + j] : column + j == row;
        }
        return quad;
    }

    // Replaces the square at (`corner`, `side`) by a tile's sums, or adds them to it.
    DEVICE void store(u32 corner, u32 side, const Square& tile, bool adds) const {
        EACH(quad, Square::QUADS) {
            u32 row = corner + tile.row(quad), column = side + tile.column(quad);
            double *cells = gram + (u64)row * size + column, before[4];
            EACH(j, 4) before[j] = adds && row < size && column + j < size ? cells[j] : 0;
            EACH(j, 4) if (row < size && column + j < size) cells[j] = before[j] + tile.sums[4 * quad + j];
        }
    }
};

// The square on the diagonal.
KERNEL(eliminate_panel, OrthonormalizeJob, MOST_THREADS) {
    Panel panel(job, block);
    eliminate_in_registers<PANEL / WARP>(panel.first + panel.top, panel.rows, panel.size);
}

// A block does to one of the panel's other squares what that did to the rows of its own.
KERNEL(solve_panel, OrthonormalizeJob, THREADS, 2) {
    __shared__ Square::Shared shared;
    u32 others = Panel::count(job) - 1, side = block % others * PANEL;
    Panel panel(job, block / others);
    if (side >= panel.top) side += PANEL;
    auto left = factor<Square::Left, true>([&](u32 row, u32 k) { return panel.load(panel.top, row, k); });
    auto right = factor<Square::Right, false>([&](u32 k, u32 column) { return panel.load(side, k, column); });
    Square tile;
    tile.multiply(shared, left, right, panel.rows);
    panel.store(panel.top, side, tile, false);
}

// A block takes the panel's rows out of one square below it.
KERNEL(update_below_panel, OrthonormalizeJob, THREADS, 2) {
    __shared__ Square::Shared shared;
    u32 across = Panel::count(job), down = across - 1 - job.panel;
    Panel panel(job, block / (down * across));
    u32 corner = panel.top + (1 + block / across % down) * PANEL, side = block % across * PANEL;
    // What is left of G is symmetric, and only its upper triangle is used.
    if (panel.top < side && side < corner) return;
    auto left = factor<Square::Left, false>([&](u32 k, u32 row) {
        Four<double> quad = panel.load(corner, k, row);
        double scale = -1 / panel.pivot(k);
        EACH(j, 4) quad.at[j] *= scale;
        return quad;
    });
    auto right = factor<Square::Right, false>([&](u32 k, u32 column) { return panel.load(side, k, column); });
    Square tile;
    tile.multiply(shared, left, right, PANEL);
    panel.store(corner, side, tile, side != panel.top);
}
