//! PowerSGD on a whole bucket as one square matrix, with the options of PyTorch's
//! `batched_powerSGD_hook`.

#[path = "../../powersgd/src/rate.rs"]
mod rate;

use gradhook_sdk::*;
use rate::CompressionRate;

hook! {
    BatchedPowerSgd,
    struct Options {
        /// The rank of each bucket's approximation. More is closer, and sends more.
        matrix_approximation_rank: usize = 1,
        /// Steps before this one are averaged without compression.
        start_powerSGD_iter: u64 = 1000,
        /// Has no effect: every bucket is compressed.
        min_compression_rate: f64 = 2.0,
        /// Add what the approximation missed to the next gradient.
        use_error_feedback: bool = true,
        /// Start from the last step's Q, not from a random one.
        warm_start: bool = true,
        /// Added to each column's norm before dividing by it.
        orthogonalization_epsilon: f64 = 0.0,
        /// Seeds Q.
        random_seed: i64 = 0,
        /// Has no effect: a bucket is one matrix.
        batch_tensors_with_same_shape: bool = false,
        /// Log the compression rate every this many steps.
        compression_stats_logging_frequency: u64 = 10_000,
    }
}

struct BatchedPowerSgd {
    options: Options,
    rate: CompressionRate,
}

impl Hook for BatchedPowerSgd {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        ensure(
            options.matrix_approximation_rank >= 1,
            "matrix_approximation_rank",
            "must be at least 1",
        )?;
        ensure(
            options.min_compression_rate >= 0.0,
            "min_compression_rate",
            "must not be negative",
        )?;
        ensure(
            options.orthogonalization_epsilon >= 0.0,
            "orthogonalization_epsilon",
            "must not be negative",
        )?;
        let frequency = options.compression_stats_logging_frequency;
        ensure(frequency >= 1, "compression_stats_logging_frequency", "must be at least 1")?;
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
        let q = bucket.state().shared("q", DType::F32, &[side, rank]);
        if q.is_new || !self.options.warm_start {
            q.tensor.fill_normal(Key::new(bucket[0].name()).with(self.options.random_seed as u64));
        }
        let residual =
            |gradient: &Gradient| self.options.use_error_feedback.then(|| gradient.residual());
        let residuals: Vec<_> = bucket.iter().map(residual).collect();

        if step() < self.options.start_powerSGD_iter {
            for gradient in bucket {
                gradient.output.assign(gradient.input / world_size());
                gradient.output.all_reduce();
            }
            return;
        }

        let matrix = Tensor::zeros(DType::F32, &[side, side]);
        let parts = split(matrix.flatten(), bucket);
        for ((gradient, &residual), part) in bucket.iter().zip(&residuals).zip(&parts) {
            if let Some(mut residual) = residual {
                residual += gradient.input;
            }
            part.assign(residual.unwrap_or(gradient.input));
        }
        self.approximate(matrix, q.tensor);
        for ((gradient, residual), part) in bucket.iter().zip(residuals).zip(parts) {
            gradient.output.assign(part);
            if let Some(mut residual) = residual {
                residual -= gradient.output;
            }
        }
        self.rate.count(length as u64, (2 * side * rank) as u64);
    }
}

impl BatchedPowerSgd {
    /// Replaces `matrix` with a low-rank approximation of its mean over ranks.
    fn approximate(&self, matrix: Tensor, q: Tensor) {
        let epsilon = self.options.orthogonalization_epsilon;
        q.orthonormalize(epsilon);
        let p = matrix.matmul(q).eval();
        p.all_reduce();
        p.orthonormalize(epsilon);
        q.assign(matrix.t().matmul(p) / world_size());
        q.all_reduce();
        matrix.assign(p.matmul(q.t()));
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
