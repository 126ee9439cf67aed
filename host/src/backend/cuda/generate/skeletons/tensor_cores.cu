// A `Tile` on tensor cores, whose last bits depend on the GPU's model.
//
// TF32 has 11 significant bits. So each f32 is split in two TF32 values, and three products of those
// keep about as many bits as a multiply-add does. That pays only on the GPUs whose tensor cores are
// many times faster than their multiply-adds: those like the A100, the H100 and the B200.

#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10

// Tensor cores ignore an operand's last 13 bits.
struct Split {
    u32 high, low;

    // Rounding the high part could overflow, so it is cut off, and the low part is rounded.
    static DEVICE Split of(float value) {
        u32 high = __float_as_uint(value) & 0xffffe000u;
        return {high, __float_as_uint(value - __uint_as_float(high)) + 0x1000};
    }
};

// A warp adds 16 x 8 times 8 x 8 to `sums`. Lane 4 g + t has rows g and g + 8 of the left factor and
// of the sums, column g of the right factor, terms t and t + 4, and columns 2 t and 2 t + 1 of the sums.
DEVICE void add_product(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// A warp has PATCHES patches of 32 x 32 sums, side by side, and a lane 4 rows of 2 quads in each.
// Rows, columns and terms go to the instruction in whatever order makes a lane's loads whole quads,
// and keeps eight lanes in a row on different banks.
template <u32 HEIGHT, u32 WIDTH, u32 DEPTH, u32 DOWN, u32 ACROSS>
struct TensorTile {
    typedef Tile<float, HEIGHT, WIDTH, DEPTH, DOWN, ACROSS> Plain;
    typedef typename Plain::Left Left;
    typedef typename Plain::Right Right;
    typedef typename Plain::Shared Shared;
    static constexpr u32 ROWS = HEIGHT, COLUMNS = WIDTH, QUADS = Plain::QUADS;
    static constexpr u32 PATCHES = QUADS / 8, X = WIDTH / 32 / PATCHES;
    static constexpr bool USES_TENSOR_CORES = true;
    static_assert(DEPTH == 16 && X * (HEIGHT / 32) == WARPS, "one place for each warp");
    float sums[4 * QUADS] = {};

    // The quad of the tile's rows that this lane loads, and has sums for.
    static DEVICE u32 row_quad() { return threadIdx.x / WARP / X * 8 + threadIdx.x % WARP / 4; }
    // The quad of the tile's columns that stands for a column of the instruction.
    static DEVICE u32 column_quad(u32 patch, u32 column) {
        return (threadIdx.x / WARP % X * PATCHES + patch) * 8 + (column / 2 ^ column % 2 * 7);
    }

    static DEVICE u32 row(u32 quad) { return 4 * row_quad() + quad / 2 % 4; }
    static DEVICE u32 column(u32 quad) { return 4 * column_quad(quad / 8, threadIdx.x % 4 * 2 + quad % 2); }

    template <class A, class B>
    DEVICE void multiply(Shared& shared, A& a, B& b, u32 depth) {
        for_each_slab<DEPTH>(shared, a, b, depth, [&] {
#pragma unroll 1
            for (u32 half = 0; half < 2; half++) add_eight_terms(shared, threadIdx.x % 4 * 4 + 2 * half);
        });
    }

    // This lane brings terms k and k + 1.
    DEVICE void add_eight_terms(Shared& shared, u32 k) {
        Split left[2][4];
        EACH(term, 2) {
            Four<float> quad = shared.left.at(k + term, row_quad());
            EACH(i, 4) left[term][i] = Split::of(quad.at[i]);
        }
        EACH(patch, PATCHES) {
            Four<float> right[2];
            EACH(term, 2) right[term] = shared.right.at(k + term, column_quad(patch, threadIdx.x % WARP / 4));
            EACH(j, 4) EACH(pair, 2) {
                Split a0 = left[0][2 * pair], a1 = left[0][2 * pair + 1], b0 = Split::of(right[0].at[j]);
                Split a2 = left[1][2 * pair], a3 = left[1][2 * pair + 1], b1 = Split::of(right[1].at[j]);
                // Tensor cores round their sums toward zero, which would shrink a long one. So they
                // start from zero, and a plain addition takes over.
                float terms[4] = {};
                add_product(terms, a0.low, a1.low, a2.low, a3.low, b0.high, b1.high);
                add_product(terms, a0.high, a1.high, a2.high, a3.high, b0.low, b1.low);
                add_product(terms, a0.high, a1.high, a2.high, a3.high, b0.high, b1.high);
                EACH(n, 4) sums[4 * (8 * patch + 4 * pair + n) + j] += terms[n];
            }
        }
    }
};

#else

template <u32 HEIGHT, u32 WIDTH, u32 DEPTH, u32 DOWN, u32 ACROSS>
using TensorTile = Tile<float, HEIGHT, WIDTH, DEPTH, DOWN, ACROSS>;

#endif
