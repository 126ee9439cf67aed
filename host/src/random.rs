//! Counter-based random numbers: any element of any stream can be computed on its own, so
//! the values don't depend on threads or devices.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// Element `index` of a stream. This is SplitMix64's output function.
pub fn bits(stream: u64, index: u64) -> u64 {
    let mut z = stream.wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN_GAMMA));
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// The stream for a hook's key. Without a rank, it is alike on all ranks.
pub fn stream(seed: u64, step: u64, key: u64, rank: Option<usize>) -> u64 {
    let rank = rank.map_or(0, |rank| rank as u64 + 1);
    [seed, step, key, rank].into_iter().fold(0, bits)
}

/// A multiple of 2^-24 in [0, 1), from the top bits.
pub fn unit(bits: u64) -> f32 {
    (bits >> 40) as f32 / (1 << 24) as f32
}

/// A hash in 32-bit steps that vectorise, whose high bits are the better ones. The multipliers are
/// from Chris Wellons's search for integer hashes.
#[inline(always)]
fn short_hash(stream: u64, position: u32) -> u32 {
    let mut x = position.wrapping_mul(0x9e37_79b1).wrapping_add(stream as u32);
    x = (x ^ (x >> 16)).wrapping_mul(0x21f0_aaad).wrapping_add((stream >> 32) as u32);
    (x ^ (x >> 15)).wrapping_mul(0x735a_2d97)
}

/// A multiple of 2^-24 in [0, 1).
#[inline(always)]
pub fn dither(stream: u64, position: u32) -> f32 {
    (short_hash(stream, position) >> 8) as i32 as f32 / (1 << 24) as f32
}

/// -1 or 1. Each 32 positions share a hash.
#[inline(always)]
pub fn sign(stream: u64, position: u32) -> f32 {
    if sign_word(stream, position / u32::BITS) >> (position % u32::BITS) & 1 == 0 {
        1.0
    } else {
        -1.0
    }
}

/// A set bit stands for -1.
#[inline(always)]
pub fn sign_word(stream: u64, index: u32) -> u32 {
    let hash = short_hash(stream, index);
    hash ^ (hash >> 15)
}

/// Box-Muller, on `libm` because the system's logarithm differs between machines.
pub fn normal(bits: u64) -> f32 {
    let radius = (-2.0 * libm::logf(1.0 - unit(bits))).sqrt();
    radius * libm::cosf(std::f32::consts::TAU * unit(bits << 24))
}

pub fn below(bits: u64, bound: u64) -> u64 {
    ((u128::from(bits) * u128::from(bound)) >> 64) as u64
}
