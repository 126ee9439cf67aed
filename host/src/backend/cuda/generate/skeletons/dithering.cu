// Random numbers that take no memory. `address` is their stream, and `turn` the job's first position.

struct Dithering {
    u64 stream;
    u32 corner, pitch;

    DEVICE Dithering(const Strides& strides, const Window& window)
        : stream(strides.address), corner(strides.turn + window.rows_above * window.pitch + window.side),
          pitch(window.pitch) {}

    template <bool ARE_SIGNS>
    DEVICE void draw(const Quads& quads, float (&values)[LANES]) const {
        EACH(e, LANES) {
            u32 position = corner + quads.row[e / 4] * pitch + quads.column[e / 4] + e % 4;
            values[e] = ARE_SIGNS ? random_sign(stream, position) : dither(stream, position);
        }
    }
};
