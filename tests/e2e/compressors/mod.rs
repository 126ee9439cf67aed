//! The hooks that round or select, against float64 references that share no code with them.

mod demo;
mod int8;
mod magnitudes;
mod quantize;
mod released_quantize;
mod signsgd;
mod sparseloco;
mod topk;
mod traffic;
mod zero_rows;

use crate::support::*;

const STEPS: u64 = 5;
/// For a few f32 operations on values below 10.
const TOLERANCE: f64 = 1e-5;

/// Holds a hook to error feedback around `compress`, which gives what a rank sends of a tensor.
fn assert_feeds_back(config: &Config, compress: impl Fn(&[f64]) -> Vec<f64>) {
    for ranks in 1..=4 {
        let mut group = Group::new(config, &model(MIXED), ranks);
        group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
        let mut residuals = group.residuals();
        for step in 0..STEPS {
            let inputs = group.gradients(step);
            let send = |(residual, input): (&mut Vec<f64>, &Vec<f32>)| {
                add(residual, input);
                let tensors = (0..MIXED.len()).map(|index| &residual[group.span(index)]);
                let sent: Vec<f64> = tensors.flat_map(&compress).collect();
                residual.iter_mut().zip(&sent).for_each(|(value, sent)| *value -= sent);
                sent
            };
            let sent: Vec<_> = residuals.iter_mut().zip(&inputs).map(send).collect();

            let case = format!("{ranks} ranks, step {step}");
            assert_close(&group.step(&inputs), &mean(&sent), TOLERANCE, &case);
            assert_close(&group.residuals().concat(), &residuals.concat(), TOLERANCE, &case);
        }
    }
}

/// The places of the `k` largest magnitudes, with ties to the lower one.
fn largest(values: &[f64], k: usize) -> Vec<usize> {
    let mut places = Vec::from_iter(0..values.len());
    places.sort_by(|&a, &b| values[b].abs().total_cmp(&values[a].abs()));
    places.truncate(k);
    places
}

#[test]
fn options_out_of_range_are_refused_by_name() {
    let cases = [
        ("topk", "compress_ratio", 0.0),
        ("topk", "compress_ratio", 1.5),
        ("int8", "block_size", 0.0),
        ("demo", "compression_decay", -0.1),
        ("demo", "compression_decay", 1.1),
        ("demo", "compression_topk", 0.0),
        ("demo", "compression_chunk", 0.0),
        ("demo", "compression_chunk", 257.0),
        ("quantize", "block_size", 0.0),
        ("sparseloco", "topk", 0.0),
        ("sparseloco", "chunk", 257.0),
        ("sparseloco", "error_decay", 1.1),
        ("powersgd-quantized", "matrix_approximation_rank", 0.0),
        ("powersgd-quantized", "block_size", 0.0),
        ("powersgd-adaptive", "max_rank", 0.0),
        ("powersgd-adaptive", "target_compression", 0.5),
        ("powersgd-adaptive", "period", 0.0),
    ];
    for (hook, option, value) in cases {
        let refusal = Group::refusal(&builtin(hook).option(option, value));
        assert_mentions(refusal, &[&format!("`{option}` must be")]);
    }
}
