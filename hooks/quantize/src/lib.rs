//! An all-reduce in 1 to 8 bits. Matrices are rounded in tiles, and vectors are averaged exactly.

use gradhook_sdk::*;

hook! {
    Quantize,
    struct Options {
        /// How elements are rounded: int8, int4, int3, int2, sign or fp8.
        format: Format = Format::Int4,
        /// The side of a tile, whose rows and columns each have a scale. Less sends more scales.
        block_size: usize = 128 => 1..,
        /// Add the rounding errors to the next gradient, at the cost of a residual.
        use_error_feedback: bool = false,
    }
}

struct Quantize(Options);

impl Hook for Quantize {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self(options))
    }

    fn claims(&self) -> Claims {
        Claims::default()
            .conserves(self.0.use_error_feedback)
            .small_residual(matches!(self.0.format, Format::Int8 | Format::Fp8))
            .repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let mut mean = QuantizedMean::new(self.0.format, self.0.block_size).in_tiles();
        for gradient in bucket {
            match gradient.shape() {
                [] | [_] => gradient.average(),
                _ => mean
                    .by_chance(Key::new(gradient.name()))
                    .add_gradient(gradient, self.0.use_error_feedback),
            }
        }
        mean.run();
    }
}
