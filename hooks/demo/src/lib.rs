//! DeMo: Decoupled Momentum Optimization (Peng, Quesnelle and Kingma, 2024). Each rank keeps its
//! own momentum, and gives up only the strongest frequencies of each chunk of it.

use std::collections::BTreeMap;
use std::f64::consts::PI;

use gradhook_sdk::*;

hook! {
    Demo,
    struct Options {
        /// The share of the momentum that lasts to the next step.
        compression_decay: f64 = 0.999 => 0..=1,
        /// How many coefficients of each chunk to send.
        compression_topk: usize = 32 => 1..,
        /// The longest side of a chunk, up to 256.
        compression_chunk: usize = 64 => 1..=256,
    }
}

struct Demo {
    options: Options,
    /// DCT matrices by size, kept only to save computing them again.
    bases: BTreeMap<usize, Vec<f64>>,
}

impl Hook for Demo {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self { options, bases: BTreeMap::new() })
    }

    fn claims(&self) -> Claims {
        let has_momentum = self.options.compression_decay > 0.0;
        // Every output is -1, 0 or 1, and an optimizer's momentum would make it ten times that.
        let learning_rate = if has_momentum { 0.003 } else { 0.0003 };
        Claims::default()
            .applies_momentum(has_momentum)
            .rescales(true)
            .learning_rate(learning_rate)
            .repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let (mut uploaded, lr) = (BTreeMap::new(), trainer_value("lr"));
        for gradient in bucket.iter().filter(|gradient| gradient.numel() > 0) {
            let [n, m] = gradient.matrix_shape();
            let [a, b] = [n, m].map(|side| largest_divisor(side, self.options.compression_chunk));
            let [left, right] =
                [a, b].map(|side| *uploaded.entry(side).or_insert_with(|| self.basis(side)));
            let chunks = |all: Tensor| all.reshape(&[n / a, a, m / b, b]).permute(&[0, 2, 1, 3]);

            let mut delta = chunks(self.accumulate(gradient, lr));

            let spectra = product(left, delta, right.t()).eval();
            let count = n / a * (m / b);
            let rows = spectra.reshape(&[count, a * b]);
            let inverse = || product(left.t(), spectra, right);
            let k = self.options.compression_topk.min(a * b);
            let (values, indices) = rows.top_k(k);
            rows.assign(0);
            rows.scatter(indices, values);
            delta -= inverse();

            let indices = indices.all_gather_indices(a * b);
            average_into(rows, indices, values.all_gather().join_rows());
            chunks(gradient.output).assign(inverse().sign());
        }
    }
}

impl Demo {
    /// Gradients enter the momentum times the learning rate, if the trainer gives one.
    fn accumulate(&self, gradient: &Gradient, lr: Option<f64>) -> Tensor {
        let delta = gradient.state().per_rank("momentum", DType::F32, gradient.shape()).tensor;
        let weight = lr.unwrap_or(1.0);
        let mut decay = self.options.compression_decay;
        // Momentum from before there was a rate, as in an old checkpoint, gets the first one.
        if lr.is_some() && gradient.state().shared("has_lr", DType::U8, &[]).is_new {
            decay *= weight;
        }
        delta.assign(decay * delta + weight * gradient.input);
        delta
    }

    /// The orthonormal DCT-II, with a row for each frequency.
    fn basis(&mut self, size: usize) -> Tensor {
        let element = |at: usize| {
            let (frequency, position, size) = ((at / size) as f64, (at % size) as f64, size as f64);
            let weight = if frequency == 0.0 { 1.0 } else { 2.0 };
            (weight / size).sqrt() * (PI * frequency * (position + 0.5) / size).cos()
        };
        let basis =
            self.bases.entry(size).or_insert_with(|| (0..size * size).map(element).collect());
        Tensor::from_values(DType::F32, &[size, size], basis)
    }
}

/// A vector's chunks have one column, and the basis of that size is 1.
fn product(left: Tensor, chunks: Tensor, right: Tensor) -> Expr {
    if right.numel() == 1 { left.matmul(chunks) } else { left.matmul(chunks.matmul(right)) }
}

/// Sets each coefficient to its mean over the ranks that sent it. The others must be 0 already.
fn average_into(rows: Tensor, indices: Tensor, values: Tensor) {
    rows.scatter(indices, 0);
    rows.scatter_add(indices, 1);
    let senders = rows.gather(indices);
    rows.scatter(indices, 0);
    rows.scatter_add(indices, values / senders);
}

fn largest_divisor(side: usize, limit: usize) -> usize {
    (1..=limit).rfind(|&divisor| side.is_multiple_of(divisor)).unwrap_or(1)
}
