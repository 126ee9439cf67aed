// As `dither` and `sign` in host/src/random.rs. Embedded and generated kernels share them.

DEVICE u32 short_hash(u64 stream, u32 position) {
    u32 x = position * 0x9e3779b1u + (u32)stream;
    x = (x ^ x >> 16) * 0x21f0aaadu + (u32)(stream >> 32);
    return (x ^ x >> 15) * 0x735a2d97u;
}

DEVICE float dither(u64 stream, u32 position) {
    return (float)(short_hash(stream, position) >> 8) * 0x1p-24f;
}

DEVICE float random_sign(u64 stream, u32 position) {
    u32 hash = short_hash(stream, position / 32);
    return (hash ^ hash >> 15) >> position % 32 & 1 ? -1.0f : 1.0f;
}
