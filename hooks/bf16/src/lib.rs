//! Averaging in bfloat16.

use gradhook_sdk::*;

hook!(Bf16, struct Options {});

struct Bf16;

impl Hook for Bf16 {
    type Options = Options;

    fn new(_: Options) -> Result<Self, OptionError> {
        Ok(Self)
    }

    fn claims(&self) -> Claims {
        Claims::default().repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket {
            let wire = Tensor::zeros(DType::BF16, gradient.shape());
            wire.assign_mean(gradient.input);
            gradient.output.assign(wire);
        }
    }
}
