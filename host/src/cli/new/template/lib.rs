//! Each step sends every `stride`-th element of a gradient, and keeps the others for their turn.

use gradhook_sdk::*;

hook! {
    Policy,
    struct Options {
        /// Send one in this many elements each step.
        stride: usize = 4 => 1..,
    }
}

struct Policy(Options);

impl Hook for Policy {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self(options))
    }

    // `gradhook check` holds the hook to what it claims.
    fn claims(&self) -> Claims {
        Claims::default().conserves(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let stride = self.0.stride;
        let first = (step() % stride as u64) as usize;
        let turn = |all: Tensor| all.flatten().stride(0, first..all.numel(), stride);

        for gradient in bucket {
            if gradient.numel() < stride {
                gradient.average();
                continue;
            }
            let unsent = gradient.add_to_residual();

            let message = (turn(unsent) / world_size()).eval();
            turn(unsent).assign(0);
            message.all_reduce();
            turn(gradient.output).assign(message);
        }
    }
}
