// Rows of BITS-bit fields, lowest bit first. A quad of them starts on a byte or in the middle of one.
// As VECTORS they have 4 or 8 bits, and a quad is one aligned word.

template <u32 BITS, Layout LAYOUT>
struct Fields {
    static constexpr u32 LARGEST = (1u << BITS) - 1, BYTES = (BITS + 1) / 2;
    Matrix<u8, LAYOUT> bytes;
    u32 row_bytes;

    static DEVICE Window in_bytes(Window window) {
        window.side = window.side / 8 * BITS;
        window.pitch = (window.pitch * BITS + 7) / 8;
        return window;
    }

    DEVICE Fields(const Strides& strides, const Window& window)
        : bytes(strides, in_bytes(window)), row_bytes((window.columns * BITS + 7) / 8) {}

    DEVICE void unpack(const Quads& quads, float (&values)[LANES]) const {
        EACH(i, QUADS) {
            u32 bit = quads.column[i] * BITS;
            u64 word = 0;
            if constexpr (LAYOUT == VECTORS) {
                const u8* first = bytes.at(quads.row[i], bit / 8);
                if (quads.count[i] != 0) word = BITS == 4 ? *(const u16*)first : *(const u32*)first;
            } else {
                EACH(b, BYTES) {
                    if (quads.has_row[i] && bit / 8 + b < row_bytes) word |= (u64)*bytes.at(quads.row[i], bit / 8 + b) << 8 * b;
                }
                word >>= bit & 4;
            }
            EACH(j, 4) values[4 * i + j] = (u32)(word >> j * BITS) & LARGEST;
        }
    }

    // Neighbouring lanes have neighbouring quads. Where two share a byte, the first stores it.
    DEVICE void pack(const Quads& quads, const float (&values)[LANES]) const {
        EACH(i, QUADS) {
            u32 bit = quads.column[i] * BITS, count = BYTES;
            u64 word = 0;
            EACH(j, 4) {
                u64 field = saturate<i32>(values[4 * i + j], 0, (i32)LARGEST);
                if ((HAS_FULL_QUADS && BITS % 2 == 0) || quads.has(4 * i + j)) word |= field << j * BITS;
            }
            if constexpr (LAYOUT == VECTORS) {
                u8* first = bytes.at(quads.row[i], bit / 8);
                if (quads.count[i] != 0 && BITS == 4) *(u16*)first = word;
                if (quads.count[i] != 0 && BITS == 8) *(u32*)first = word;
                continue;
            }
            if constexpr (BITS % 2 == 1) {
                u64 half = __shfl_xor_sync(WHOLE_WARP, (u32)word & 0xf, 1);
                word = bit & 4 ? word >> 4 : word | half << 4 * BITS;
                count -= (bit & 4) != 0;
            }
            EACH(b, BYTES) {
                u32 column = (bit + 4) / 8 + b;
                if (quads.has_row[i] && b < count && column < row_bytes) *bytes.at(quads.row[i], column) = word >> 8 * b;
            }
        }
    }
};
