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
        bucket.iter().for_each(|gradient| gradient.average_in(DType::BF16));
    }
}
