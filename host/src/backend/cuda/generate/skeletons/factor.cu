// A product's smaller operand, for one tile: `height` x `width` from (`top`, `side`) on. If it
// IS_TRANSPOSED, the job describes its transpose, whose rows run along memory.

template <class Operand, bool IS_TRANSPOSED>
struct TileOf {
    Window window;
    Operand operand;

    DEVICE TileOf(const Strides& strides, Position at, u64 rows, u64 columns, u64 top, u64 side, u32 height, u32 width)
        : window(IS_TRANSPOSED ? Window(at, columns, rows, side, top, width, height)
                               : Window(at, rows, columns, top, side, height, width)),
          operand(strides, window) {}

    DEVICE Four<float> operator()(u32 row, u32 column) const { return operand.load(window, row, column); }
};
