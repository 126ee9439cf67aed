// Sums ALONG_ROWS of the body's results, or down their columns, times operand 0. A block takes as
// much of the thin axis as its tile is wide. Each run of `span` along the summed axis leaves a
// part of the product in operand 1.

typedef TILE Sums;
static_assert(Sums::Left::QUADS == QUADS, "the body fills the left slab");

// The body as a product's left operand.
struct Walked {
    Window window;
    Body body;
    Body::Fetched fetched;

    DEVICE Quads quads_at(u32 start) const {
        Quads quads;
        EACH(i, QUADS) {
            u32 row, column;
            Sums::Left::find<ALONG_ROWS>(i, start, row, column);
            quads.place(i, window, row, column);
        }
        return quads;
    }

    DEVICE void fetch(u32 start) { body.fetch(quads_at(start), fetched); }

    DEVICE void put(Sums::Left& slab, u32 start) {
        Quads quads = quads_at(start);
        float values[LANES], product[LANES] = {};
        body.finish(quads, fetched, product, values);
        EACH(e, LANES) if (!IS_ZERO_OUTSIDE && !quads.has(e)) values[e] = 0;
        EACH(i, QUADS) slab.put<ALONG_ROWS>(i, values + 4 * i);
    }
};

// What a block sums: a tile's worth of lines, over one part of their depth.
struct Share {
    Position position;
    u32 part, first_thin;
    u64 lines, depth, line;

    DEVICE Share(const Grid& grid, u32 block)
        : position(grid, block / thin_blocks(grid)), part(ALONG_ROWS ? position.column_block : position.row_block),
          first_thin(block % thin_blocks(grid) * Sums::COLUMNS), lines(ALONG_ROWS ? grid.rows : grid.columns),
          depth(ALONG_ROWS ? grid.columns : grid.rows),
          line((u64)(ALONG_ROWS ? position.row_block : position.column_block) * Sums::ROWS) {}

    static DEVICE u32 thin_blocks(const Grid& grid) {
        return HAS_THIN_BLOCKS ? (grid.thin + Sums::COLUMNS - 1) / Sums::COLUMNS : 1;
    }
};

DEVICE void store_sums(const Job* job, u32 block, const Sums& tile) {
    // Or the compiler keeps what it needs here from before the product, and spills it.
    asm volatile("" : "+l"(job), "+r"(block));
    Share own(job->grid, block);
    Window window(own.position, own.lines, job->grid.thin, own.line, own.first_thin, Sums::ROWS, Sums::COLUMNS);
    Operand1 result = Operand1(job->operands[1], window).after(own.part);
    EACH(quad, Sums::QUADS) {
        u32 row = tile.row(quad), column = tile.column(quad);
        result.store(row, column, window.count<Operand1::HAS_VECTORS>(row, column), tile.sums + 4 * quad);
    }
}

KERNEL(NAME, Job, THREADS, BLOCKS) {
    __shared__ Sums::Shared shared;
    Share own(job.grid, block);
    u32 span = job.grid.span;
    u64 first = (u64)own.part * span;
    Window window = ALONG_ROWS ? Window(own.position, own.lines, own.depth, own.line, first, Sums::ROWS, span)
                               : Window(own.position, own.depth, own.lines, first, own.line, span, Sums::ROWS);
    Walked walked = {window, Body(job, window, control)};
    auto right = factor<Sums::Right, IS_TRANSPOSED_0>(TileOf<Operand0, IS_TRANSPOSED_0>(
        job.operands[0], own.position, own.depth, job.grid.thin, first, own.first_thin, span, Sums::COLUMNS));
    Sums tile;
    tile.multiply(shared, walked, right, ALONG_ROWS ? window.columns : window.rows);
    walked.body.report(control);
    store_sums(&job, block, tile);
}
