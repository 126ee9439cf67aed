//! PowerSGD whose factors travel in a few bits, which pays for a much higher rank.

use gradhook_sdk::*;
use power_iteration::{average_rounded, claim_factors};

hook! {
    QuantizedPowerSgd,
    struct Options {
        /// The rank of each layer's approximation. More is closer, and sends more.
        matrix_approximation_rank: usize = 64 => 1..,
        /// How the factors are rounded: int8, int4, int3, int2, sign or fp8.
        format: Format = Format::Int4,
        /// How many elements of a factor's column share a scale.
        block_size: usize = 128 => 1..,
        /// Steps before this one are averaged without compression.
        start_powerSGD_iter: u64 = 0,
    }
}

struct QuantizedPowerSgd(Options);

impl Hook for QuantizedPowerSgd {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self(options))
    }

    fn claims(&self) -> Claims {
        Claims::default().first_compressed_step(self.0.start_powerSGD_iter).repeats(true)
    }

    fn trial_options() -> Vec<(&'static str, Value)> {
        vec![("matrix_approximation_rank", Value::Integer(4))]
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let Options { matrix_approximation_rank: rank, format, block_size, .. } = self.0;
        let compressed = bucket.iter().filter_map(|gradient| {
            // State is claimed from step 0, so that memory can't run out when compression starts.
            let q = claim_factors(gradient, rank);
            if step() < self.0.start_powerSGD_iter {
                gradient.average();
                return None;
            }
            Some((*gradient, q))
        });
        average_rounded(compressed, format, block_size);
    }
}
