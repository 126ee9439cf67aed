//! PowerSGD (Vogels, Karimireddy and Jaggi, NeurIPS 2019), layer by layer, with the options
//! of PyTorch's `powerSGD_hook`.

use gradhook_sdk::*;
use power_iteration::{CompressionRate, approximate, claim_q};

fn compress(gradient: &Gradient, q: Tensor, options: &Options) {
    let (gradient, epsilon) = (gradient.as_matrix(), options.orthogonalization_epsilon);
    if !options.use_error_feedback {
        return gradient.output.assign(approximate(gradient.input, q, epsilon));
    }
    let mut matrix = gradient.add_to_residual();
    gradient.output.assign(approximate(matrix, q, epsilon));
    matrix -= gradient.output;
}

hook! {
    PowerSgd,
    struct Options {
        /// The rank of each layer's approximation. More is closer, and sends more.
        matrix_approximation_rank: usize = 1 => 1..,
        /// Steps before this one are averaged without compression.
        start_powerSGD_iter: u64 = 1000,
        /// A tensor is compressed only if that makes it this many times smaller.
        min_compression_rate: f64 = 2.0 => 0..,
        /// Add what the approximation missed to the next gradient.
        use_error_feedback: bool = true,
        /// Start from the last step's Q, not from a random one.
        warm_start: bool = true,
        /// Added to each column's norm before dividing by it.
        orthogonalization_epsilon: f64 = 0.0 => 0..,
        /// Seeds Q.
        random_seed: i64 = 0,
        /// Has no effect: the host always batches.
        batch_tensors_with_same_shape: bool = false,
        /// Log the compression rate every this many steps.
        compression_stats_logging_frequency: u64 = 10_000 => 1..,
    }
}

struct PowerSgd {
    options: Options,
    rate: CompressionRate,
}

impl Hook for PowerSgd {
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
            let q = self.rank_for(gradient).map(|rank| (self.claim(gradient, rank), rank));
            let sent = match q {
                Some((q, rank)) if started => {
                    compress(gradient, q, &self.options);
                    gradient.matrix_shape().iter().sum::<usize>() * rank
                }
                _ => {
                    gradient.average();
                    gradient.numel()
                }
            };
            (before, after) = (before + gradient.numel() as u64, after + sent as u64);
        }
        if started {
            self.rate.count(before, after);
        }
    }
}

impl PowerSgd {
    /// The rank to compress at, if compressing is worth it.
    fn rank_for(&self, parameter: &Parameter) -> Option<usize> {
        let [n, m] = parameter.matrix_shape();
        let rank = self.options.matrix_approximation_rank.min(n).min(m);
        let (n, m, r) = (n as f64, m as f64, rank as f64);
        ((n + m) * r * self.options.min_compression_rate < n * m).then_some(rank)
    }

    /// Claims the parameter's state, and returns its Q.
    fn claim(&self, parameter: &Parameter, rank: usize) -> Tensor {
        let key = Key::new(parameter.name()).with(self.options.random_seed as u64);
        let shape = [parameter.matrix_shape()[1], rank];
        let q = claim_q(parameter.state(), &shape, key, self.options.warm_start);
        if self.options.use_error_feedback {
            parameter.residual();
        }
        q
    }
}
