//! PowerSGD whose factors travel in a few bits, which pays for a much higher rank.

use gradhook_sdk::*;
use power_iteration::{claim_q, project};

/// One step of power iteration for each gradient and its Q, with `first` and `second` to average
/// the Ps and the Qs. They get the factors transposed, so that blocks run along columns.
fn compress(layers: &[(Gradient, Tensor)], mut first: QuantizedMean, mut second: QuantizedMean) {
    let mut started = Vec::new();
    for (gradient, q) in layers {
        let matrix = gradient.add_to_residual();
        let p = by_columns(project(matrix, *q, 0.0));
        first.add(p.t(), p.t());
        started.push((matrix, p));
    }
    first.run();

    let mut factors = Vec::new();
    for (matrix, p) in started {
        let p = p.cast(DType::F32);
        let own = by_columns(project(matrix.t(), p, 0.0)).t();
        let mean = Tensor::zeros(DType::F32, &own.shape());
        second.add_and_round(own, mean);
        factors.push((matrix, p, own, mean));
    }
    second.run();

    for ((gradient, q), (mut matrix, p, own, mean)) in layers.iter().zip(factors) {
        // Rounding is not linear, so each rank's residual must stay small, and not only their mean.
        matrix -= p.matmul(own);
        gradient.output.assign(p.matmul(mean));
        q.assign(mean.t());
    }
}

/// Stores a factor with each column in one piece.
fn by_columns(factor: Expr) -> Tensor {
    let shape = factor.shape();
    let stored = Tensor::zeros(DType::F32, &[shape[1], shape[0]]).t();
    stored.assign(factor);
    stored
}

hook! {
    QuantizedPowerSgd,
    struct Options {
        /// The rank of each layer's approximation. More is closer, and sends more.
        matrix_approximation_rank: usize = 64 => 1..,
        /// How the factors are rounded: int8, int4, int3, int2, sign or fp8.
        format: Format = Format::Int4,
        /// How many elements of a factor's column share a scale.
        block_size: usize = 64 => 1..,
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
        let mean = || QuantizedMean::new(self.0.format, self.0.block_size);
        let (mut layers, mut first) = (Vec::new(), mean());
        for gradient in bucket {
            // State is claimed from step 0, so that memory can't run out when compression starts.
            let q = self.claim(gradient);
            match q {
                _ if step() < self.0.start_powerSGD_iter => gradient.average(),
                Some(q) => layers.push((gradient.as_matrix(), q)),
                None if gradient.shape().len() < 2 => gradient.average(),
                None => first.add_gradient(gradient, false),
            }
        }
        compress(&layers, first, mean());
    }
}

impl QuantizedPowerSgd {
    /// Claims the parameter's state and returns its Q, if its factors take fewer blocks than it does.
    fn claim(&self, parameter: &Parameter) -> Option<Tensor> {
        let [n, m] = parameter.matrix_shape();
        let rank = self.0.matrix_approximation_rank.min(n).min(m);
        let blocks = |length: usize| length.div_ceil(self.0.block_size) as u64;
        (rank as u64 * (blocks(n) + blocks(m)) < blocks(n * m)).then(|| {
            parameter.residual();
            claim_q(parameter.state(), [m, rank], Key::new(parameter.name()), true)
        })
    }
}
