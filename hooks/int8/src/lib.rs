//! An all-reduce in 8 bits. A bucket is cut into blocks that each have their own scale, and each
//! rank owns a shard of the blocks: it gets every rank's copy, sums them, and hands out the sum.

use gradhook_sdk::*;

hook! {
    Int8,
    struct Options {
        /// How many elements share a scale. Fewer is closer, and sends more scales.
        block_size: usize = 512 => 1..,
    }
}

struct Int8(Options);

impl Hook for Int8 {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self(options))
    }

    fn claims(&self) -> Claims {
        Claims::default().conserves(true).repeats(true).small_residual(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let mut mean = QuantizedMean::new(Format::Int8, self.0.block_size).with_f32_scales();
        bucket.iter().for_each(|gradient| mean.add_gradient(gradient, true));
        mean.run();
    }
}
