//! PowerSGD (Vogels, Karimireddy and Jaggi, NeurIPS 2019), layer by layer, with the options
//! of PyTorch's `powerSGD_hook`.

mod rate;

use gradhook_sdk::*;
use rate::CompressionRate;

hook! {
    PowerSgd,
    struct Options {
        /// The rank of each layer's approximation. More is closer, and sends more.
        matrix_approximation_rank: usize = 1,
        /// Steps before this one are averaged without compression.
        start_powerSGD_iter: u64 = 1000,
        /// A tensor is compressed only if that makes it this many times smaller.
        min_compression_rate: f64 = 2.0,
        /// Add what the approximation missed to the next gradient.
        use_error_feedback: bool = true,
        /// Start from the last step's Q, not from a random one.
        warm_start: bool = true,
        /// Added to each column's norm before dividing by it.
        orthogonalization_epsilon: f64 = 0.0,
        /// Seeds Q.
        random_seed: i64 = 0,
        /// Has no effect: the host always batches.
        batch_tensors_with_same_shape: bool = false,
        /// Log the compression rate every this many steps.
        compression_stats_logging_frequency: u64 = 10_000,
    }
}

struct PowerSgd {
    options: Options,
    rate: CompressionRate,
}

impl Hook for PowerSgd {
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
            ("matrix_approximation_rank", Value::Integer(2)),
        ]
    }

    fn begin_step(&mut self) {
        let frequency = self.options.compression_stats_logging_frequency;
        self.rate.begin_step(self.options.start_powerSGD_iter, frequency);
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let started = step() >= self.options.start_powerSGD_iter;
        let (mut before, mut after) = (0, 0);
        for gradient in bucket {
            // State is claimed from step 0, so that memory can't run out when compression starts.
            let layer = self.rank_for(gradient).map(|rank| self.claim(gradient, rank));
            before += gradient.numel() as u64;
            after += match layer {
                Some(layer) if started => self.compress(gradient, &layer),
                _ => average(gradient),
            } as u64;
        }
        if started {
            self.rate.count(before, after);
        }
    }
}

struct Layer {
    residual: Option<Tensor>,
    q: Tensor,
    rank: usize,
}

impl PowerSgd {
    /// The rank to compress at, if compressing is worth it.
    fn rank_for(&self, parameter: &Parameter) -> Option<usize> {
        let [n, m] = parameter.matrix_shape();
        let rank = self.options.matrix_approximation_rank.min(n).min(m);
        let (n, m, r) = (n as f64, m as f64, rank as f64);
        ((n + m) * r * self.options.min_compression_rate < n * m).then_some(rank)
    }

    fn claim(&self, parameter: &Parameter, rank: usize) -> Layer {
        let [n, m] = parameter.matrix_shape();
        let q = parameter.state().shared("q", DType::F32, &[m, rank]);
        if q.is_new || !self.options.warm_start {
            q.tensor.fill_normal(Key::new(parameter.name()).with(self.options.random_seed as u64));
        }
        let residual =
            self.options.use_error_feedback.then(|| parameter.residual().reshape(&[n, m]));
        Layer { residual, q: q.tensor, rank }
    }

    /// Returns how many elements it sends.
    fn compress(&self, gradient: &Gradient, &Layer { residual, q, rank }: &Layer) -> usize {
        let [n, m] = gradient.matrix_shape();
        let (input, output) = (gradient.input.reshape(&[n, m]), gradient.output.reshape(&[n, m]));
        let epsilon = self.options.orthogonalization_epsilon;

        let mut matrix = residual.unwrap_or(input);
        if residual.is_some() {
            matrix += input;
        }
        q.orthonormalize(epsilon);
        let p = matrix.matmul(q).eval();
        p.all_reduce();
        p.orthonormalize(epsilon);
        q.assign(matrix.t().matmul(p) / world_size());
        q.all_reduce();
        output.assign(p.matmul(q.t()));
        if residual.is_some() {
            matrix -= output;
        }
        (n + m) * rank
    }
}

/// Returns how many elements it sends.
fn average(gradient: &Gradient) -> usize {
    gradient.output.assign(gradient.input / world_size());
    gradient.output.all_reduce();
    gradient.numel()
}
