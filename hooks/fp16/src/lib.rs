//! Averaging in half precision.

use gradhook_sdk::*;

hook!(Fp16, struct Options {});

struct Fp16;

impl Hook for Fp16 {
    type Options = Options;

    fn new(_: Options) -> Result<Self, OptionError> {
        Ok(Self)
    }

    fn claims(&self) -> Claims {
        Claims::default().repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        // The loss scale stays on the wire, so that small gradients don't underflow.
        let scale = loss_scale();
        for gradient in bucket {
            let wire = Tensor::zeros(DType::F16, gradient.shape());
            wire.assign(gradient.input / world_size() * scale);
            wire.all_reduce();
            gradient.output.assign(wire / scale);
        }
    }
}
