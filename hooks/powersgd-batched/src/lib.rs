//! PowerSGD on a whole bucket as one square matrix, with the options of PyTorch's
//! `batched_powerSGD_hook`.

use gradhook_sdk::*;
use power_iteration::{CompressionRate, approximate, claim_q};

fn compress(bucket: &Bucket, q: Tensor, side: usize, options: &Options) {
    let matrix = Tensor::zeros(DType::F32, &[side, side]);
    let parts = split(matrix.flatten(), bucket);
    let feeds_back = options.use_error_feedback;
    for (gradient, part) in bucket.iter().zip(&parts) {
        part.assign(if feeds_back { gradient.add_to_residual() } else { gradient.input });
    }
    matrix.assign(approximate(matrix, q, options.orthogonalization_epsilon));
    for (gradient, part) in bucket.iter().zip(parts) {
        gradient.output.assign(part);
        if feeds_back {
            let mut residual = gradient.residual();
            residual -= gradient.output;
        }
    }
}

hook! {
    BatchedPowerSgd,
    struct Options {
        /// The rank of each bucket's approximation. More is closer, and sends more.
        matrix_approximation_rank: usize = 1 => 1..,
        /// Steps before this one are averaged without compression.
        start_powerSGD_iter: u64 = 1000,
        /// Has no effect: every bucket is compressed.
        min_compression_rate: f64 = 2.0 => 0..,
        /// Add what the approximation missed to the next gradient.
        use_error_feedback: bool = true,
        /// Start from the last step's Q, not from a random one.
        warm_start: bool = true,
        /// Added to each column's norm before dividing by it.
        orthogonalization_epsilon: f64 = 0.0 => 0..,
        /// Seeds Q.
        random_seed: i64 = 0,
        /// Has no effect: a bucket is one matrix.
        batch_tensors_with_same_shape: bool = false,
        /// Log the compression rate every this many steps.
        compression_stats_logging_frequency: u64 = 10_000 => 1..,
    }
}

struct BatchedPowerSgd {
    options: Options,
    rate: CompressionRate,
}

impl Hook for BatchedPowerSgd {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self { options, rate: CompressionRate::default() })
    }

    fn claims(&self) -> Claims {
        Claims::default()
            .conserves(self.options.use_error_feedback)
            .first_compressed_step(self.options.start_powerSGD_iter)
            .repeats(true)
            .linear(true)
    }

    fn trial_options() -> Vec<(&'static str, Value)> {
        vec![
            ("start_powerSGD_iter", Value::Integer(0)),
            ("matrix_approximation_rank", Value::Integer(4)),
        ]
    }

    fn begin_step(&mut self) {
        let frequency = self.options.compression_stats_logging_frequency;
        self.rate.begin_step(self.options.start_powerSGD_iter, frequency);
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let length: usize = bucket.iter().map(|gradient| gradient.numel()).sum();
        let side = (length as f64).sqrt().ceil() as usize;
        let rank = self.options.matrix_approximation_rank.min(side);

        // State is claimed from step 0, so that memory can't run out when compression starts.
        let key = Key::new(bucket[0].name()).with(self.options.random_seed as u64);
        let q = claim_q(bucket.state(), &[side, rank], key, self.options.warm_start);
        for gradient in bucket.iter().filter(|_| self.options.use_error_feedback) {
            gradient.residual();
        }

        if step() < self.options.start_powerSGD_iter {
            return bucket.iter().for_each(Gradient::average);
        }
        compress(bucket, q, side, &self.options);
        self.rate.count(length as u64, (2 * side * rank) as u64);
    }
}

/// Each gradient's part of `flat`.
fn split(flat: Tensor, bucket: &Bucket) -> Vec<Tensor> {
    let mut end = 0;
    let next_part = |gradient: &Gradient| {
        let start = end;
        end += gradient.numel();
        flat.slice(0, start..end).reshape(gradient.shape())
    };
    bucket.iter().map(next_part).collect()
}
