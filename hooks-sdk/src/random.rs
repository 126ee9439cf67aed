use crate::Tensor;
use crate::host::{context, ops};

/// Names a stream of random numbers.
///
/// The numbers are a pure function of the job's seed, the step and the key, and are alike on
/// all ranks unless the key is [`per_rank`](Self::per_rank). Using a key twice in one step
/// gives the same numbers twice.
#[derive(Clone, Copy, Debug)]
pub struct Key {
    hash: u64,
    per_rank: bool,
}

impl Key {
    /// The stream called `name`, which is often a parameter's.
    pub fn new(name: &str) -> Self {
        const FNV_OFFSET: u64 = 0xcbf2_9ce4_8422_2325;
        Self { hash: FNV_OFFSET, per_rank: false }.mix(name.as_bytes())
    }

    /// Another stream for each `number`.
    pub fn with(self, number: u64) -> Self {
        self.mix(&number.to_le_bytes())
    }

    /// Another stream on each rank.
    pub fn per_rank(self) -> Self {
        Self { per_rank: true, ..self }
    }

    /// A number below `bound`, for the hook's own use. It costs no read.
    pub fn below(self, bound: usize) -> usize {
        let bits = context::random_bits(self.hash, self.per_rank);
        ((u128::from(bits) * bound as u128) >> 64) as usize
    }

    fn mix(self, bytes: &[u8]) -> Self {
        const FNV_PRIME: u64 = 0x100_0000_01b3;
        let absorb = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME);
        Self { hash: bytes.iter().fold(self.hash, absorb), ..self }
    }
}

impl Tensor {
    /// Fills it with uniform numbers from `low` up to `high`.
    pub fn fill_uniform(self, key: Key, low: f64, high: f64) {
        ops::random(self.0, 0, low, high, key.hash, key.per_rank);
    }

    /// Fills an f32 tensor with uniform numbers from 0 up to 1, for rounding by chance: as in
    /// `(x + dither).floor()`. They are a stream's from `position` on, and repeat after 2^32.
    ///
    /// They cost far less than those of [`fill_uniform`](Self::fill_uniform). If only one op
    /// uses them, they are made inside its pass, and take no memory.
    pub fn fill_dither(self, key: Key, position: usize) {
        ops::random(self.0, 3, position as f64, 0.0, key.hash, key.per_rank);
    }

    /// Fills an f32 tensor with -1 and 1, which take no memory just as a [dither](Self::fill_dither)
    /// does. So to undo them, fill another tensor with the same key and position.
    pub fn fill_signs(self, key: Key, position: usize) {
        ops::random(self.0, 4, position as f64, 0.0, key.hash, key.per_rank);
    }

    /// Fills it with standard normal numbers.
    pub fn fill_normal(self, key: Key) {
        ops::random(self.0, 1, 0.0, 1.0, key.hash, key.per_rank);
    }

    /// Fills it with whole numbers below `bound`, drawn with replacement.
    pub fn fill_integers(self, key: Key, bound: usize) {
        ops::random(self.0, 2, 0.0, bound as f64, key.hash, key.per_rank);
    }
}
