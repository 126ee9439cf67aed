//! PowerSGD whose factors travel in a few bits, which pays for a much higher rank.

use gradhook_sdk::*;
use power_iteration::{claim_q, project};

/// A scale for each row of a factor takes 16 bits over the rank for each element. Below this rank
/// those bits do more as a higher rank.
const LEAST_RANK_FOR_TILES: usize = 16;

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
    for ((gradient, _), (matrix, p)) in layers.iter().zip(started) {
        let p = orthonormal(p);
        let own = by_columns(matrix.t().matmul(p)).t();
        let mean = Tensor::zeros(DType::F32, &own.shape());
        // Of the four roundings, only that of Q's mean is not made up for by the residual.
        second.by_chance(Key::new(gradient.name())).add_and_round(own, mean);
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

/// A copy with orthonormal columns. One that replaces a dependent column stays out of the rows
/// that have no gradient, such as an embedding's padding.
fn orthonormal(factor: Tensor) -> Tensor {
    let mut copy = factor.cast(DType::F32);
    let largest = copy.abs().max_along(copy.shape().len() - 1).eval();
    copy.orthonormalize(0.0);
    copy *= largest.sign();
    copy
}

/// Stores a factor with each column in one piece.
fn by_columns(factor: Expr) -> Tensor {
    let mut shape = factor.shape();
    let rows = shape.len() - 2;
    shape.swap(rows, rows + 1);
    let stored = Tensor::zeros(DType::F32, &shape).t();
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
        let blocks = || QuantizedMean::new(format, block_size);
        let (mut layers, mut whole) = (Vec::new(), blocks().in_tiles());
        for gradient in bucket {
            // State is claimed from step 0, so that memory can't run out when compression starts.
            let q = self.claim(gradient);
            match q {
                _ if step() < self.0.start_powerSGD_iter => gradient.average(),
                Some(q) => layers.push((gradient.as_matrices(), q)),
                None if gradient.shape().len() < 2 => gradient.average(),
                None => whole.by_chance(Key::new(gradient.name())).add_gradient(gradient, false),
            }
        }
        whole.run();
        let has_tiles = rank >= LEAST_RANK_FOR_TILES || !format.has_zero();
        let mean = || if has_tiles { blocks().in_tiles() } else { blocks() };
        compress(&layers, mean(), mean());
    }
}

impl QuantizedPowerSgd {
    /// Claims the parameter's state and returns its Q, if its factors are smaller than it is.
    fn claim(&self, parameter: &Parameter) -> Option<Tensor> {
        let (shape, rank) = (parameter.matrices_shape(), self.0.matrix_approximation_rank);
        let (stack, &[n, m]) = shape.split_last_chunk()?;
        (rank as u64 * (n as u64 + m as u64) < n as u64 * m as u64).then(|| {
            parameter.residual();
            let shape = [stack, &[m, rank]].concat();
            claim_q(parameter.state(), &shape, Key::new(parameter.name()), true)
        })
    }
}
