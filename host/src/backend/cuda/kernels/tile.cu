// Moves a thread's share of a tile between memory and registers.
//
// A job sees its elements as a stack of matrices. A thread takes four neighbours from each of
// four rows, and the next thread the four after those, so a warp's loads are coalesced, and each
// thread has four in flight.

constexpr u32 SIDE = 4;
constexpr u32 LANES = SIDE * SIDE;
// In a mask of lanes, the first of each row.
constexpr u32 FIRST_COLUMN = 0x1111;

struct Patch {
    // The index of the matrix's first element.
    u64 matrix_start;
    u64 columns;
    u64 row, column;
    u32 row_step;
    // Bit 4 i + j says that the matrix has an element in the patch's row i and column j.
    u32 mask;

    // The last row of a matrix may be short: it ends with element `len`.
    DEVICE void clip(u64 len) {
        u64 width = column < columns ? smaller<u64>(SIDE, columns - column) : 0;
        mask = 0;
        EACH(i, SIDE) {
            u64 start = (row + i * row_step) * columns + column;
            u32 count = start < len ? (u32)smaller(width, len - start) : 0;
            mask |= ((1u << count) - 1) << SIDE * i;
        }
    }

    DEVICE u64 index(u32 lane) const {
        return matrix_start + (row + lane / SIDE * row_step) * columns + column + lane % SIDE;
    }
};

// Four rows of four elements in memory.
template <class Bits>
struct Window {
    Bits* first;
    u64 down, across;
    u32 mask;

    DEVICE bool has_vectors() const {
        bool is_aligned = ((u64)first | down * sizeof(Bits)) % alignof(Four<Bits>) == 0;
        return across == 1 && is_aligned && (mask & FIRST_COLUMN) * 0xf == mask;
    }

    template <class Visit>
    DEVICE void each_element(Visit visit) const {
        Bits* at = first;
        u64 to_next_row = down - (SIDE - 1) * across;
        EACH(lane, LANES) {
            visit(lane, at);
            at += lane % SIDE == SIDE - 1 ? to_next_row : across;
            // Or the compiler works out all addresses ahead of a loop, and spills them.
            asm("" : "+l"(at));
        }
    }

    // Lanes outside the mask get zeros.
    DEVICE void load(Bits (&bits)[LANES]) const {
        if (has_vectors()) {
            EACH(i, SIDE) {
                Four<Bits> vector = {};
                if (mask >> SIDE * i & 1) vector = *(const Four<Bits>*)(first + i * down);
                EACH(j, SIDE) bits[SIDE * i + j] = vector.at[j];
            }
        } else {
            each_element([&](u32 lane, Bits* at) { bits[lane] = mask >> lane & 1 ? *at : 0; });
        }
    }

    DEVICE void store(const Bits (&bits)[LANES]) const {
        if (has_vectors()) {
            EACH(i, SIDE) {
                Four<Bits> vector;
                EACH(j, SIDE) vector.at[j] = bits[SIDE * i + j];
                if (mask >> SIDE * i & 1) *(Four<Bits>*)(first + i * down) = vector;
            }
        } else {
            each_element([&](u32 lane, Bits* at) {
                if (mask >> lane & 1) *at = bits[lane];
            });
        }
    }
};

template <class Bits>
DEVICE Window<Bits> window(const Tensor& tensor, const Patch& patch) {
    Bits* matrix = element<Bits>(tensor, patch.matrix_start);
    u64 down = tensor.row_stride, across = tensor.column_stride;
    return {matrix + patch.row * down + patch.column * across, down * patch.row_step, across, patch.mask};
}

// Views that no two strides describe go an element at a time. Those loops stay rolled, and pick
// their lane by comparison, because indexing would move the whole array out of registers.

template <class T>
DEVICE void load(const Tensor& tensor, Control* control, const Patch& patch, T (&values)[LANES]) {
    with_bits<T>(tensor.format, [&](auto zero) {
        typedef decltype(zero) Bits;
        Bits bits[LANES] = {};
        if (tensor.is_tiled) {
            window<Bits>(tensor, patch).load(bits);
        } else {
#pragma unroll 1
            for (u32 lane = 0; lane < LANES; lane++) {
                if (!(patch.mask >> lane & 1)) continue;
                Bits one = *element<Bits>(tensor, patch.index(lane));
                EACH(i, LANES) bits[i] = i == lane ? one : bits[i];
            }
        }
        decode(tensor.format, bits, values);
    });
    after_load(tensor, control, values);
}

// Leaves `values` multiplied by the loss scale, if the tensor has it.
template <class T>
DEVICE void store(const Tensor& tensor, Control* control, const Patch& patch, T (&values)[LANES]) {
    before_store(tensor, control, patch.mask, values);
    with_bits<T>(tensor.format, [&](auto zero) {
        typedef decltype(zero) Bits;
        Bits bits[LANES];
        encode(tensor.format, values, bits);
        if (tensor.is_tiled) return window<Bits>(tensor, patch).store(bits);
#pragma unroll 1
        for (u32 lane = 0; lane < LANES; lane++) {
            if (!(patch.mask >> lane & 1)) continue;
            Bits one = 0;
            EACH(i, LANES) one = i == lane ? bits[i] : one;
            *element<Bits>(tensor, patch.index(lane)) = one;
        }
    });
}
