//! PowerSGD whose factors travel in a few bits, which pays for a much higher rank.

use gradhook_sdk::*;

use crate::{claim_q, project};

/// A scale for each row of a factor takes 16 bits over the rank for each element. Below this rank
/// those bits do more as a higher rank.
const LEAST_RANK_FOR_TILES: usize = 16;

/// Claims the parameter's state and returns its Q, if its factors are smaller than it is.
pub fn claim_factors(parameter: &Parameter, rank: usize) -> Option<Tensor> {
    let shape = parameter.matrices_shape();
    let (stack, &[n, m]) = shape.split_last_chunk()?;
    (rank as u64 * (n as u64 + m as u64) < n as u64 * m as u64).then(|| {
        parameter.residual();
        let shape = [stack, &[m, rank]].concat();
        claim_q(parameter.state(), &shape, Key::new(parameter.name()), true)
    })
}

/// Averages each gradient that comes with a Q as two rounded factors, any other matrix as rounded
/// tiles, and vectors exactly.
pub fn average_rounded(
    gradients: impl Iterator<Item = (Gradient, Option<Tensor>)>,
    format: Format,
    block_size: usize,
) {
    let blocks = || QuantizedMean::new(format, block_size);
    let (mut layers, mut whole) = (Vec::new(), blocks().in_tiles());
    for (gradient, q) in gradients {
        match q {
            Some(q) => layers.push((gradient.as_matrices(), q)),
            None if gradient.shape().len() < 2 => gradient.average(),
            None => whole.by_chance(Key::new(gradient.name())).add_gradient(&gradient, false),
        }
    }
    whole.run();
    let (in_tiles, in_blocks): (Vec<_>, Vec<_>) = layers
        .into_iter()
        .partition(|(_, q)| q.shape().pop() >= Some(LEAST_RANK_FOR_TILES) || !format.has_zero());
    compress(&in_tiles, blocks().in_tiles(), blocks().in_tiles());
    compress(&in_blocks, blocks(), blocks());
}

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
