// As `dither` in host/src/random.rs. Embedded and generated kernels share it.

DEVICE float dither(u64 stream, u32 position) {
    u32 x = position * 0x9e3779b1u + (u32)stream;
    x = (x ^ x >> 16) * 0x21f0aaadu + (u32)(stream >> 32);
    x = (x ^ x >> 15) * 0x735a2d97u;
    return (float)(x >> 8) * 0x1p-24f;
}
