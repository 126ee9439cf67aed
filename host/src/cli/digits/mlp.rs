//! A multi-layer perceptron with ReLU and a softmax cross-entropy loss.

use std::ops::Range;

use rand::Rng;

use super::data::{CLASSES, Image, PIXELS};
use crate::{DType, Parameter};

const WIDTHS: [usize; 4] = [PIXELS, 256, 256, CLASSES];
const LAYERS: usize = WIDTHS.len() - 1;

/// Each layer's weight, `[outputs, inputs]`, and then its bias.
pub struct Mlp {
    pub weights: Vec<f32>,
}

pub struct Score {
    pub loss: f64,
    pub accuracy: f64,
}

pub fn parameters() -> Vec<Parameter> {
    let of_layer = |layer: usize| {
        let (inputs, outputs) = (WIDTHS[layer], WIDTHS[layer + 1]);
        [
            Parameter::new(format!("fc{}.weight", layer + 1), &[outputs, inputs], DType::F32),
            Parameter::new(format!("fc{}.bias", layer + 1), &[outputs], DType::F32),
        ]
    };
    (0..LAYERS).flat_map(of_layer).collect()
}

/// Each layer's parameters, by their indices.
pub fn layers() -> Vec<Range<usize>> {
    (0..LAYERS).map(|layer| 2 * layer..2 * layer + 2).collect()
}

fn range_of(layer: usize) -> Range<usize> {
    let size = |layer: usize| (WIDTHS[layer] + 1) * WIDTHS[layer + 1];
    let start = (0..layer).map(size).sum();
    start..start + size(layer)
}

impl Mlp {
    /// He's uniform initialisation.
    pub fn new(random: &mut impl Rng) -> Self {
        let mut weights = Vec::new();
        for layer in 0..LAYERS {
            let bound = (6.0 / WIDTHS[layer] as f32).sqrt();
            weights.extend(
                (0..WIDTHS[layer] * WIDTHS[layer + 1]).map(|_| random.random_range(-bound..bound)),
            );
            weights.resize(range_of(layer).end, 0.0);
        }
        Self { weights }
    }

    pub fn score(&self, images: &[Image]) -> Score {
        let images: Vec<&Image> = images.iter().collect();
        let mut logits = self.forward(&images).swap_remove(LAYERS);
        let is_right = |(logits, image): &(&[f32], &&Image)| {
            (0..CLASSES).all(|class| class == image.label || logits[class] < logits[image.label])
        };
        let right = logits.chunks(CLASSES).zip(&images).filter(is_right).count();
        Score {
            loss: cross_entropy(&mut logits, &images),
            accuracy: right as f64 / images.len() as f64,
        }
    }

    /// Computes the gradient of the mean loss, and returns that loss.
    pub fn backward(&self, images: &[&Image], gradient: &mut [f32]) -> f64 {
        let mut activations = self.forward(images);
        let mut delta = activations.swap_remove(LAYERS);
        let loss = cross_entropy(&mut delta, images);
        for layer in (0..LAYERS).rev() {
            let (inputs, outputs, count) = (WIDTHS[layer], WIDTHS[layer + 1], images.len());
            let gradient = &mut gradient[range_of(layer)];
            gradient.fill(0.0);
            let (of_weight, of_bias) = gradient.split_at_mut(inputs * outputs);
            add_product(
                [outputs, count, inputs],
                Matrix::Transposed(&delta),
                Matrix::Plain(&activations[layer]),
                of_weight,
            );
            for row in delta.chunks(outputs) {
                of_bias.iter_mut().zip(row).for_each(|(sum, term)| *sum += term);
            }

            if layer > 0 {
                let mut earlier = vec![0.0; count * inputs];
                add_product(
                    [count, outputs, inputs],
                    Matrix::Plain(&delta),
                    Matrix::Plain(self.layer(layer).0),
                    &mut earlier,
                );
                earlier
                    .iter_mut()
                    .zip(&activations[layer])
                    .for_each(|(delta, &input)| *delta *= f32::from(input > 0.0));
                delta = earlier;
            }
        }
        loss
    }

    fn layer(&self, layer: usize) -> (&[f32], &[f32]) {
        self.weights[range_of(layer)].split_at(WIDTHS[layer] * WIDTHS[layer + 1])
    }

    /// Each layer's input, and then the logits.
    fn forward(&self, images: &[&Image]) -> Vec<Vec<f32>> {
        let mut activations =
            vec![images.iter().flat_map(|image| image.pixels).collect::<Vec<_>>()];
        for layer in 0..LAYERS {
            let (weight, bias) = self.layer(layer);
            let mut output = bias.repeat(images.len());
            let sizes = [images.len(), WIDTHS[layer], WIDTHS[layer + 1]];
            add_product(
                sizes,
                Matrix::Plain(&activations[layer]),
                Matrix::Transposed(weight),
                &mut output,
            );
            if layer + 1 < LAYERS {
                // `max` would turn NaN into 0, and hide that training has diverged.
                output
                    .iter_mut()
                    .for_each(|value| *value = if *value < 0.0 { 0.0 } else { *value });
            }
            activations.push(output);
        }
        activations
    }
}

/// Returns the mean loss, and replaces the logits with its gradient.
fn cross_entropy(logits: &mut [f32], images: &[&Image]) -> f64 {
    let mut total = 0.0;
    for (logits, image) in logits.chunks_mut(CLASSES).zip(images) {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let log_sum =
            largest + logits.iter().map(|logit| (logit - largest).exp()).sum::<f32>().ln();
        total += f64::from(log_sum - logits[image.label]);
        for (class, logit) in logits.iter_mut().enumerate() {
            *logit =
                ((*logit - log_sum).exp() - f32::from(class == image.label)) / images.len() as f32;
        }
    }
    total / images.len() as f64
}

/// Row-major memory, used as it is or as its transpose.
enum Matrix<'a> {
    Plain(&'a [f32]),
    Transposed(&'a [f32]),
}

/// `c += a b`, for an n x k matrix and a k x m one.
fn add_product([n, k, m]: [usize; 3], a: Matrix, b: Matrix, c: &mut [f32]) {
    fn strided(matrix: Matrix<'_>, rows: usize, columns: usize) -> (&[f32], isize, isize) {
        match matrix {
            Matrix::Plain(values) => (&values[..rows * columns], columns as isize, 1),
            Matrix::Transposed(values) => (&values[..rows * columns], 1, rows as isize),
        }
    }
    let ((a, a_row, a_column), (b, b_row, b_column), c) =
        (strided(a, n, k), strided(b, k, m), &mut c[..n * m]);
    // SAFETY: each slice was just cut to the size of its matrix.
    unsafe {
        matrixmultiply::sgemm(
            n,
            k,
            m,
            1.0,
            a.as_ptr(),
            a_row,
            a_column,
            b.as_ptr(),
            b_row,
            b_column,
            1.0,
            c.as_mut_ptr(),
            m as isize,
            1,
        );
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::super::data::Digits;
    use super::*;

    #[test]
    fn the_gradient_matches_finite_differences() {
        let images = &Digits::load(0).unwrap().training[..8];
        let mut model = Mlp::new(&mut rand_chacha::ChaCha8Rng::seed_from_u64(0));
        let mut gradient = vec![0.0; model.weights.len()];
        model.backward(&images.iter().collect::<Vec<_>>(), &mut gradient);

        let mut start = 0;
        for parameter in parameters() {
            let range = start..start + parameter.numel();
            start = range.end;
            let index =
                range.max_by(|&a, &b| gradient[a].abs().total_cmp(&gradient[b].abs())).unwrap();
            let (weight, nudge) = (model.weights[index], 1e-3);
            let [above, below] = [nudge, -nudge].map(|nudge| {
                model.weights[index] = weight + nudge;
                model.score(images).loss
            });
            model.weights[index] = weight;
            let slope = (above - below) as f32 / (2.0 * nudge);
            assert!(
                (slope / gradient[index] - 1.0).abs() < 0.02,
                "{}: {slope} and {}",
                parameter.name(),
                gradient[index]
            );
        }
    }
}
