use std::f64::consts::PI;

use super::*;

const SHAPES: &[&[usize]] = &[&[128, 96], &[37, 53], &[67], &[96], &[16, 3, 3, 3], &[], &[130, 7]];

#[derive(Clone, Copy)]
struct Demo {
    decay: f64,
    topk: usize,
    chunk: usize,
}

impl Demo {
    /// Updates one tensor's momentum on all ranks. The output is the sign of what it returns.
    fn step(self, shape: &[usize], momenta: &mut [Vec<f64>], inputs: &[&[f32]]) -> Vec<f64> {
        for (momentum, input) in momenta.iter_mut().zip(inputs) {
            momentum.iter_mut().for_each(|value| *value *= self.decay);
            add(momentum, input);
        }
        let n = shape.first().copied().unwrap_or(1);
        let m = inputs[0].len() / n;
        let side = |size: usize| (1..=self.chunk).filter(|&side| size.is_multiple_of(side)).max();
        let (a, b) = (side(n).unwrap(), side(m).unwrap());

        let mut update = vec![0.0; n * m];
        for corner in
            (0..n * m).filter(|at| (at / m).is_multiple_of(a) && (at % m).is_multiple_of(b))
        {
            let places: Vec<usize> = (0..a * b).map(|at| corner + at / b * m + at % b).collect();
            let mut received = vec![Vec::new(); a * b];
            for momentum in &mut *momenta {
                let chunk: Vec<f64> = places.iter().map(|&place| momentum[place]).collect();
                let (spectrum, mut sent) = (transform(&chunk, a, b, cosine), vec![0.0; a * b]);
                for frequency in largest(&spectrum, self.topk) {
                    sent[frequency] = spectrum[frequency];
                    received[frequency].push(spectrum[frequency]);
                }
                let sent = transform(&sent, a, b, inverse_cosine);
                places.iter().zip(sent).for_each(|(&place, value)| momentum[place] -= value);
            }
            let average = |sent: &Vec<f64>| sent.iter().sum::<f64>() / sent.len().max(1) as f64;
            let spectrum: Vec<f64> = received.iter().map(average).collect();
            let chunk = transform(&spectrum, a, b, inverse_cosine);
            places.iter().zip(chunk).for_each(|(&place, value)| update[place] = value);
        }
        update
    }
}

type Kernel = fn(usize, usize, usize) -> f64;

fn cosine(size: usize, frequency: usize, position: usize) -> f64 {
    let angle = PI * (frequency * (2 * position + 1)) as f64 / (2 * size) as f64;
    angle.cos() * (frequency.min(1) as f64 + 1.0).sqrt() / (size as f64).sqrt()
}

fn inverse_cosine(size: usize, position: usize, frequency: usize) -> f64 {
    cosine(size, frequency, position)
}

/// Applies a one-dimensional transform along both sides of an `a` x `b` matrix.
fn transform(matrix: &[f64], a: usize, b: usize, kernel: Kernel) -> Vec<f64> {
    let rows_into_columns = |matrix: &[f64], size: usize| {
        let mut result = Vec::new();
        for to in 0..size {
            let weights: Vec<f64> = (0..size).map(|from| kernel(size, to, from)).collect();
            let dot = |row: &[f64]| row.iter().zip(&weights).map(|(x, w)| x * w).sum::<f64>();
            result.extend(matrix.chunks(size).map(dot));
        }
        result
    };
    rows_into_columns(&rows_into_columns(matrix, b), a)
}

#[test]
fn matches_the_float64_reference() {
    let defaults = Demo { decay: 0.999, topk: 32, chunk: 64 };
    let small = Demo { decay: 0.5, topk: 3, chunk: 5 };
    let whole = Demo { decay: 0.0, topk: 100, chunk: 256 };
    for (ranks, demo) in [(1, defaults), (3, defaults), (4, small), (2, whole)] {
        let config = builtin("demo")
            .option("compression_decay", demo.decay)
            .option("compression_topk", demo.topk as i64)
            .option("compression_chunk", demo.chunk as i64);
        let mut group = Group::new(&config, &model(SHAPES), ranks);
        let zeros = |parameter: &Parameter| vec![vec![0.0; parameter.numel()]; ranks];
        let mut momenta: Vec<_> = group.parameters.iter().map(zeros).collect();

        for step in 0..STEPS {
            let inputs = group.gradients(step);
            let output = group.step(&inputs);
            for (index, momenta) in momenta.iter_mut().enumerate() {
                let case = format!("{ranks} ranks, chunk {}, step {step}, p{index}", demo.chunk);
                let own: Vec<_> = inputs.iter().map(|all| &all[group.span(index)]).collect();
                let update = demo.step(SHAPES[index], momenta, &own);
                for (&sign, value) in output[group.span(index)].iter().zip(update) {
                    let is_right = f64::from(sign) == value.signum() || value.abs() < TOLERANCE;
                    assert!(is_right, "{case}: {sign} is not the sign of {value}");
                }
                for (reducer, expected) in group.ranks.iter_mut().zip(momenta) {
                    let found = reducer.state(&format!("p{index}"), "momentum").unwrap();
                    assert_close(&found, expected, TOLERANCE, &case);
                }
            }
        }
    }
}

#[test]
fn an_index_takes_only_the_bits_that_its_chunk_needs() {
    let mut group = Group::new(&builtin("demo"), &model(&[&[128, 64]]), 2);
    group.seeded_step(0);
    assert_eq!(group.stats().sent_bytes, 2 * 32 * (32 + 12) / 8);
}
