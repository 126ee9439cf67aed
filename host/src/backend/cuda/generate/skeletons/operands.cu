// What a generated body and its skeleton share.
//
// A job sees its elements as a stack of matrices, and a block takes a window of one. Only the
// window's corner needs 64 bits. A thread takes QUADS runs of four neighbours in a row at a time,
// and issues all their loads before it uses the first. ROW_QUADS of them in a row share a row.

constexpr u32 LANES = 4 * QUADS;

// As in lower/generated/grid.rs.
struct Grid {
    u64 rows, columns, inner_matrices, row_blocks, column_blocks;
    // Threads along a row are 2 to this power.
    u64 width_bits;
    // How far a block goes along the axis that it loops over.
    u64 span;
    // The size of a product's third axis.
    u64 thin;
};

// In elements. The stack of matrices has two axes, and a loop in the body steps by `turn`.
// For an IRREGULAR operand, `across` points to `down` pairs of a size and a stride, innermost first.
struct Strides {
    u64 address, down, across, inner, outer, turn;
};

struct Job {
    Grid grid;
    Strides operands[OPERANDS];
    u64 numbers[NUMBERS];
};

// Where a block is in its job. AXES is 1 for a single row, 2 for a single matrix, and else 4.
struct Position {
    u32 matrix = 0, outer = 0, inner = 0, row_block = 0, column_block = 0;

    DEVICE Position(const Grid& grid, u32 block, bool takes_whole_rows = false) {
        if (!takes_whole_rows) {
            column_block = AXES == 1 ? block : block % (u32)grid.column_blocks;
            block = AXES == 1 ? 0 : block / (u32)grid.column_blocks;
        }
        row_block = AXES == 4 ? block % (u32)grid.row_blocks : block;
        if (AXES != 4) return;
        matrix = block / (u32)grid.row_blocks;
        outer = matrix / (u32)grid.inner_matrices;
        inner = matrix % (u32)grid.inner_matrices;
    }
};

// At most `height` x `width` elements from (`top`, `side`) on, in a matrix of `all_rows` x `pitch`.
struct Window {
    u32 outer, inner, rows, columns;
    u64 top, side, pitch, rows_above;

    DEVICE Window(Position at, u64 all_rows, u64 pitch, u64 top, u64 side, u32 height, u32 width)
        : outer(at.outer), inner(at.inner), rows(smaller<u64>(height, all_rows - top)),
          columns(smaller<u64>(width, pitch - side)), top(top), side(side), pitch(pitch),
          rows_above(at.matrix * all_rows + top) {}

    // How many of the four elements from here on it has. With IS_FULL, that is all or none.
    template <bool IS_FULL>
    DEVICE u32 count(u32 row, u32 column) const {
        if (row >= rows || column >= columns) return 0;
        return IS_FULL ? 4 : smaller(4u, columns - column);
    }
};

// A thread's quads in its window.
struct Quads {
    u32 row[QUADS], column[QUADS], count[QUADS];
    bool has_row[QUADS];

    DEVICE void place(u32 i, const Window& window, u32 its_row, u32 its_column) {
        row[i] = its_row, column[i] = its_column, has_row[i] = its_row < window.rows;
        count[i] = window.count<HAS_FULL_QUADS>(its_row, its_column);
    }

    DEVICE bool has(u32 lane) const { return (HAS_FULL_QUADS ? 0 : lane % 4) < count[lane / 4]; }
};

// VECTORS has aligned, full quads. STREAMED is the same, for memory that isn't needed again soon.
// BY_ROW has one element for each row. BY_COLUMN has one for each column, and a thread's rows all
// have their quads in the same columns. No strides describe an IRREGULAR operand.
enum Layout { VECTORS, STREAMED, STRIDED, BY_ROW, BY_COLUMN, IRREGULAR };

template <class Bits, Layout LAYOUT>
struct Matrix {
    static constexpr bool HAS_VECTORS = LAYOUT == VECTORS || LAYOUT == STREAMED;
    Bits* first;
    u64 down, across, turn, corner, pitch;

    DEVICE Matrix(const Strides& strides, const Window& window)
        : first((Bits*)strides.address), down(HAS_VECTORS ? (u32)strides.down : LAYOUT == BY_COLUMN ? 0 : strides.down),
          across(HAS_VECTORS ? 1 : LAYOUT == BY_ROW ? 0 : strides.across), turn(strides.turn),
          corner(window.rows_above * window.pitch + window.side), pitch(window.pitch) {
        if (LAYOUT == IRREGULAR) return;
        first += window.outer * strides.outer + window.inner * strides.inner;
        first += window.top * down + window.side * across;
        // Or the compiler adds the corner to each row again, in 64 bits.
        asm("" : "+l"(first));
    }

    DEVICE Bits* at(u32 row, u32 column) const {
        if constexpr (HAS_VECTORS) return (Bits*)((char*)(first + column) + (u64)row * (u32)(down * sizeof(Bits)));
        if constexpr (LAYOUT != IRREGULAR) return first + (row * down + column * across);
        return first + offset_among((const u64*)across, down, corner + row * pitch + column);
    }

    static __device__ __noinline__ u64 offset_among(const u64* axes, u32 count, u64 index) {
        u64 offset = 0;
        for (u32 axis = 0; axis < count; axis++) {
            u64 size = axes[2 * axis], outer = index / size;
            offset += (index - outer * size) * axes[2 * axis + 1];
            index = outer;
        }
        return offset;
    }

    // Zeros after the first `count`.
    DEVICE Four<Bits> load(u32 row, u32 column, u32 count) const {
        Four<Bits> quad = {};
        if constexpr (LAYOUT == STREAMED) {
            if (count == 0) return quad;
            uint4 words = __ldcs((const uint4*)at(row, column));
            quad = {{words.x, words.y, words.z, words.w}};
        } else if constexpr (LAYOUT == VECTORS) {
            if (count != 0) quad = *(const Four<Bits>*)at(row, column);
        } else {
            EACH(j, 4) if (j < count) quad.at[j] = *at(row, column + j);
        }
        return quad;
    }

    DEVICE Four<Bits> load(const Window& window, u32 row, u32 column) const {
        return load(row, column, window.count<HAS_VECTORS>(row, column));
    }

    DEVICE void load(const Quads& quads, Bits (&bits)[LANES]) const {
        EACH(i, QUADS) {
            if constexpr (LAYOUT == BY_ROW) {
                Bits one = i % ROW_QUADS ? bits[4 * (i - i % ROW_QUADS)] : quads.has_row[i] ? *at(quads.row[i], 0) : 0;
                EACH(j, 4) bits[4 * i + j] = one;
            } else if (LAYOUT == BY_COLUMN && i >= ROW_QUADS) {
                EACH(j, 4) bits[4 * i + j] = bits[4 * (i % ROW_QUADS) + j];
            } else {
                Four<Bits> quad = load(quads.row[i], quads.column[i], quads.count[i]);
                EACH(j, 4) bits[4 * i + j] = quad.at[j];
            }
        }
    }

    DEVICE void store(u32 row, u32 column, u32 count, const Bits* quad) const {
        if constexpr (LAYOUT == STREAMED) {
            if (count != 0) __stcs((uint4*)at(row, column), make_uint4(quad[0], quad[1], quad[2], quad[3]));
        } else if constexpr (LAYOUT == VECTORS) {
            if (count != 0) *(Four<Bits>*)at(row, column) = {{quad[0], quad[1], quad[2], quad[3]}};
        } else {
            EACH(j, 4) if (j < count) *at(row, column + j) = quad[j];
        }
    }

    DEVICE void store(const Quads& quads, const Bits (&bits)[LANES]) const {
        if constexpr (LAYOUT == BY_ROW) {
            EACH(row, QUADS / ROW_QUADS) {
                u32 i = row * ROW_QUADS;
                if (quads.has_row[i] && quads.column[i] == 0) *at(quads.row[i], 0) = bits[4 * i];
            }
        } else if constexpr (LAYOUT == BY_COLUMN) {
            EACH(i, ROW_QUADS) if (quads.row[i] == 0) store(0, quads.column[i], quads.count[i], bits + 4 * i);
        } else {
            EACH(i, QUADS) store(quads.row[i], quads.column[i], quads.count[i], bits + 4 * i);
        }
    }

    DEVICE Matrix after(u32 turns) const {
        Matrix later = *this;
        later.first += turns * turn;
        return later;
    }
};

// A number of ranks is usually a power of two, whose reciprocal gives the same bits sooner.
DEVICE void divide(const float (&values)[LANES], float divisor, float (&results)[LANES]) {
    u32 bits = __float_as_uint(divisor), exponent = bits >> 23;
    if (bits << 9 == 0 && exponent - 1 < 253) {
        EACH(e, LANES) results[e] = values[e] * __uint_as_float((254 - exponent) << 23);
    } else {
        EACH(e, LANES) results[e] = values[e] / divisor;
    }
}

// A running maximum of magnitudes, so that watching for non-finite values takes one test at the end.
struct Peak {
    float most = 0;

    static DEVICE float larger(float most, float value) {
#if __CUDA_ARCH__ >= 800
        asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(most), "f"(fabsf(value)));
        return most;
#else
        return __uint_as_float(max(__float_as_uint(most), magnitude(value)));
#endif
    }

    template <class T>
    DEVICE void see(const Quads& quads, const T (&values)[LANES]) {
        EACH(i, QUADS) {
            float with_quad = most;
            EACH(j, 4) if (HAS_FULL_QUADS || j < quads.count[i]) with_quad = larger(with_quad, values[4 * i + j]);
            if (quads.count[i] != 0) most = with_quad;
        }
    }

    // Lanes outside the window were loaded as zeros.
    DEVICE void clean(float (&values)[LANES]) {
        EACH(e, LANES) most = larger(most, values[e]);
        if (__builtin_expect(is_finite(most), 1)) return;
        // Or the compiler drops the branch, and every element pays for a test.
        asm volatile("");
        EACH(e, LANES) if (!is_finite(values[e])) values[e] = 0;
    }

    DEVICE void report(Control* control, u32 flag, u32 limit) const {
        if (magnitude(most) >= limit) raise_flag(control, flag);
    }
};
