// Sums and extremes along the rows and the columns of the tile that tiles.cu lays out.

constexpr u32 ROW_THREADS = 8, TILE_SIDE = 4 * ROW_QUADS * ROW_THREADS;

// Each element gets its row's total.
template <Merge MERGE, class T>
DEVICE void fold_tile_rows(const Quads& quads, const T (&values)[LANES], T (&totals)[LANES]) {
    constexpr u32 ROW_LANES = 4 * ROW_QUADS;
    EACH(row, QUADS / ROW_QUADS) {
        T total = identity<MERGE, T>();
        EACH(i, ROW_QUADS) total = merge_quad<MERGE>(quads, row * ROW_QUADS + i, values, total);
        total = merge_threads<MERGE, false>(total, ROW_THREADS);
        EACH(e, ROW_LANES) totals[row * ROW_LANES + e] = total;
    }
}

// Each element gets its column's total. One thread finishes each, so a root is taken only once.
template <Merge MERGE, bool TAKES_ROOT, class T>
DEVICE void fold_tile_columns(const Quads& quads, const T (&values)[LANES], T (&totals)[LANES]) {
    __shared__ T parts[WARPS][TILE_SIDE];
    EACH(e, 4 * ROW_QUADS) {
        T total = identity<MERGE, T>();
        // A column past the window's side has no use for its total.
        EACH(row, QUADS / ROW_QUADS) {
            if (quads.has_row[row * ROW_QUADS]) total = merge<MERGE>(total, values[4 * row * ROW_QUADS + e]);
        }
        EACH(step, 2) total = merge<MERGE>(total, __shfl_xor_sync(WHOLE_WARP, total, ROW_THREADS << step));
        if (threadIdx.x % WARP < ROW_THREADS) parts[threadIdx.x / WARP][quads.column[e / 4] + e % 4] = total;
    }
    __syncthreads();
    if (threadIdx.x < TILE_SIDE) {
        T total = parts[0][threadIdx.x];
        EACH(warp, WARPS - 1) total = merge<MERGE>(total, parts[warp + 1][threadIdx.x]);
        parts[0][threadIdx.x] = TAKES_ROOT ? root(total) : total;
    }
    __syncthreads();
    EACH(e, LANES) totals[e] = e < 4 * ROW_QUADS ? parts[0][quads.column[e / 4] + e % 4] : totals[e % (4 * ROW_QUADS)];
    __syncthreads();
}
