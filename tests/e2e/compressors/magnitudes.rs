//! Huge and tiny gradients give what ordinary ones do, up to scale.

use super::*;

/// 2^120 is 1.3e36, and 2^-120 is 7.5e-37. A power of two changes no rounding.
const HUGE: i32 = 120;
const SHAPES: &[&[usize]] = &[&[130, 520], &[3000], &[2, 32, 40], &[3, 4], &[]];

fn configs() -> Vec<(String, Config)> {
    // Half precision has no such numbers.
    let names = BUILTINS.into_iter().filter(|&name| name != "fp16");
    let mut all = Vec::from_iter(names.map(|name| (name.to_owned(), builtin(name))));
    for format in FORMATS {
        let [whole, factors] =
            ["quantize", "powersgd-quantized"].map(|name| builtin(name).option("format", format));
        let tiled_factors =
            factors.clone().option("matrix_approximation_rank", 16).option("block_size", 128);
        all.extend([
            (format!("quantize {format}"), whole.clone()),
            (format!("quantize {format}, fed back"), whole.option("use_error_feedback", true)),
            (format!("factors in {format}"), factors),
            (format!("tiled factors in {format}"), tiled_factors),
        ]);
    }
    all
}

/// The results of some steps on gradients of `offset` plus noise, times 2^`exponent`, with that
/// divided out again. Also their distance from the exact means, as a share of those.
fn run(config: &Config, ranks: usize, offset: f32, exponent: i32, steps: u64) -> (Vec<f64>, f64) {
    let mut group = Group::new(config, &model(SHAPES), ranks);
    let (factor, mut results, mut exact) = (2f32.powi(exponent), Vec::new(), Vec::new());
    let unit = if group.ranks[0].claims().rescales { 1.0 } else { f64::from(factor) };
    for step in 0..steps {
        let mut inputs = group.gradients(step);
        inputs.iter_mut().flatten().for_each(|value| *value = offset + (1.0 - offset) * *value);
        exact.extend(mean(&inputs));
        results.extend(wide(&group.step(&scaled(&inputs, factor))).iter().map(|x| x / unit));
    }
    let error = distance(&results, &exact);
    (results, error)
}

/// NaN if any of `found` is not finite.
fn distance(found: &[f64], expected: &[f64]) -> f64 {
    let squares = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2) + 0.0 * a);
    (squares.sum::<f64>() / expected.iter().map(|b| b * b).sum::<f64>()).sqrt()
}

#[test]
fn every_hook_and_format_scales_to_1e36_and_to_1e_minus_36() {
    for (name, config) in configs() {
        let has_tiled_factors =
            ["tiled", "in int2", "in sign"].iter().any(|part| name.contains(part));
        for (ranks, offset) in [(1, 0.0), (2, 0.875), (3, 0.0)] {
            let (usual, usual_error) = run(&config, ranks, offset, 0, 4);
            for exponent in [HUGE, -HUGE] {
                let (found, error) = run(&config, ranks, offset, exponent, 4);
                let case = format!("{name} on {ranks} ranks at 2^{exponent}");
                // No scale is below 2^-126, which leaves int8 steps of 1/64 of the largest element.
                let coarseness =
                    if exponent < 0 && name.contains("int8") { 2.0 / 64.0 } else { 1e-4 };
                // Here a scale can meet the edge of f32's range, and elements get other codes.
                if exponent < 0 || has_tiled_factors {
                    assert!(
                        error < 1.1 * usual_error + coarseness,
                        "{case}: {error}, {usual_error}"
                    );
                } else {
                    assert!(found == usual, "{case}: {}", distance(&found, &usual));
                }
            }
        }
    }
}

/// Those whose results and state stay about as large as a gradient.
#[test]
fn hooks_that_round_each_element_reach_8e37() {
    let rounds_each = |name: &str| {
        ["dense", "bf16", "int8", "signsgd"].contains(&name) || name.starts_with("quantize")
    };
    for (name, config) in configs().into_iter().filter(|(name, _)| rounds_each(name)) {
        for ranks in [1, 5] {
            let [usual, huge] = [0, 126].map(|exponent| run(&config, ranks, 0.875, exponent, 2).1);
            assert!(huge < 1.1 * usual + 1e-6, "{name} on {ranks} ranks: {huge}, not {usual}");
        }
    }
}

#[test]
fn powersgds_sum_over_many_ranks_does_not_overflow() {
    for name in ["powersgd", "powersgd-batched", "powersgd-adaptive"] {
        let [usual, huge] = [0, HUGE].map(|power| run(&builtin(name), 18, 0.875, power, 2).0);
        assert!(huge == usual, "{name}: {}", distance(&huge, &usual));
    }
}

#[test]
fn dgc_clips_a_gradient_whose_norm_is_too_large_for_f32() {
    let config = without_momentum("dgc").option("compress_ratio", 1).option("clip_norm", 0.01);
    let [usual, huge] = [20, HUGE].map(|exponent| run(&config, 2, 0.875, exponent, 1).0);
    assert!(distance(&huge, &usual) < 1e-3, "{}", distance(&huge, &usual));
}
