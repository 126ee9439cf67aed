// A product of two matrices, tiled through shared memory. Its plain multiply-adds give the same
// bits on every GPU.

// An operand's share of a tile: SIDE positions across, for DEPTH along the summed axis.
template <class T, u32 SIDE, u32 DEPTH>
struct Slab {
    static constexpr u32 QUADS = SIDE * DEPTH / 4 / THREADS;
    static_assert(QUADS * THREADS * 4 == SIDE * DEPTH, "as much for each thread");
    Four<T> cells[DEPTH][SIDE / 4];

    // The swizzle keeps a transposing store off the same banks.
    DEVICE Four<T>& at(u32 k, u32 quad) { return cells[k][quad ^ (k / 4 * (32 / DEPTH))]; }

    // Where this thread's i-th quad starts in the operand's matrix, for the slab at `start`.
    // ALONG_DEPTH says that the matrix's rows run along the summed axis.
    template <bool ALONG_DEPTH>
    static DEVICE void find(u32 i, u32 start, u32& row, u32& column) {
        constexpr u32 PER_ROW = (ALONG_DEPTH ? DEPTH : SIDE) / 4;
        u32 index = i * THREADS + threadIdx.x;
        row = index / PER_ROW + (ALONG_DEPTH ? 0 : start);
        column = index % PER_ROW * 4 + (ALONG_DEPTH ? start : 0);
    }

    template <bool ALONG_DEPTH, class From>
    DEVICE void put(u32 i, const From* quad) {
        u32 row, column;
        find<ALONG_DEPTH>(i, 0, row, column);
        if constexpr (ALONG_DEPTH) {
            EACH(j, 4) at(column + j, row / 4).at[row % 4] = quad[j];
        } else {
            at(row, column / 4) = {{quad[0], quad[1], quad[2], quad[3]}};
        }
    }
};

// An operand that is only loaded, by `load(row, column)`, which gives zeros outside the matrix.
template <class Share, bool ALONG_DEPTH, class Load>
struct Factor {
    Load load;
    decltype(load(0, 0)) next[Share::QUADS];

    DEVICE void fetch(u32 start) {
        EACH(i, Share::QUADS) {
            u32 row, column;
            Share::template find<ALONG_DEPTH>(i, start, row, column);
            next[i] = load(row, column);
        }
    }

    DEVICE void put(Share& slab, u32) {
        EACH(i, Share::QUADS) slab.template put<ALONG_DEPTH>(i, next[i].at);
    }
};

template <class Share, bool ALONG_DEPTH, class Load>
DEVICE Factor<Share, ALONG_DEPTH, Load> factor(Load load) {
    return {load};
}

// Calls `multiply` with each pair of slabs in shared memory. The next travel to registers meanwhile.
template <u32 DEPTH, class Shared, class A, class B, class Multiply>
DEVICE void for_each_slab(Shared& shared, A& a, B& b, u32 depth, Multiply multiply) {
    a.fetch(0);
    b.fetch(0);
#pragma unroll 1
    for (u32 start = 0; start < depth; start += DEPTH) {
        a.put(shared.left, start);
        b.put(shared.right, start);
        __syncthreads();
        if (start + DEPTH < depth) {
            a.fetch(start + DEPTH);
            b.fetch(start + DEPTH);
        }
        multiply();
        __syncthreads();
    }
}

// A block's HEIGHT x WIDTH sums. A thread has DOWN x ACROSS squares of 4 x 4.
template <class T, u32 HEIGHT, u32 WIDTH, u32 DEPTH, u32 DOWN, u32 ACROSS>
struct Tile {
    static constexpr u32 ROWS = HEIGHT, COLUMNS = WIDTH, QUADS = 4 * DOWN * ACROSS;
    static constexpr u32 X = WIDTH / 4 / ACROSS, Y = HEIGHT / 4 / DOWN;
    static constexpr bool USES_TENSOR_CORES = false;
    static_assert(X * Y == THREADS, "one place for each thread");
    typedef Slab<T, HEIGHT, DEPTH> Left;
    typedef Slab<T, WIDTH, DEPTH> Right;
    struct Shared {
        Left left;
        Right right;
    };
    T sums[4 * QUADS] = {};

    // Where this thread's quads of sums lie in the tile.
    static DEVICE u32 row(u32 quad) {
        return (quad / ACROSS / 4 * Y + threadIdx.x / X) * 4 + quad / ACROSS % 4;
    }
    static DEVICE u32 column(u32 quad) { return (quad % ACROSS * X + threadIdx.x % X) * 4; }

    template <class A, class B>
    DEVICE void multiply(Shared& shared, A& a, B& b, u32 depth) {
        for_each_slab<DEPTH>(shared, a, b, depth, [&] {
            EACH(k, DEPTH) {
                Four<T> left[DOWN], right[ACROSS];
                EACH(i, DOWN) left[i] = shared.left.at(k, i * Y + threadIdx.x / X);
                EACH(j, ACROSS) right[j] = shared.right.at(k, j * X + threadIdx.x % X);
                EACH(i, 4 * DOWN) EACH(j, ACROSS) EACH(l, 4) {
                    T& sum = sums[4 * (i * ACROSS + j) + l];
                    sum = fma(left[i / 4].at[i % 4], right[j].at[l], sum);
                }
            }
        });
    }
};
