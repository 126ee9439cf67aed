use super::*;

/// A matrix, of which one element is sent, and a vector.
fn tiny(config: Config, ranks: usize) -> Group {
    Group::new(&config.option("compress_ratio", 0.25), &model(&[&[2, 2], &[2]]), ranks)
}

/// What is selected from one gradient, over several draws of the sample.
fn selections(config: Config, input: &[f32]) -> Vec<Vec<usize>> {
    let config = config.option("use_error_feedback", false);
    let mut group = Group::new(&config, &model(&[&[1, input.len()]]), 1);
    (0..20).map(|_| non_zero_indices(&group.step(&[input.to_vec()]))).collect()
}

fn noise() -> Vec<f32> {
    gradients(&model(&[&[20_000]]), 1, 0).remove(0)
}

#[test]
fn random_sampling_selects_the_largest_with_other_thresholds() {
    let input = noise();
    let config = dgc(0.01).option("strided_sample", false);
    let random = selections(config, &input);
    assert_ne!(random, selections(dgc(0.01), &input));
    for selected in random {
        assert!((160..=200).contains(&selected.len()), "{} were selected", selected.len());
        assert!(selected.iter().all(|&index| input[index].abs() > 0.98));
    }
}

#[test]
fn adaptation_follows_its_bounds_and_its_number_of_rounds() {
    let input = noise();
    let fewest = |config| selections(config, &input).iter().map(Vec::len).min().unwrap();
    assert!(fewest(dgc(0.01).option("max_adaptation_iters", 0)) < 160);
    assert!((160..200).contains(&fewest(dgc(0.01))));
    let exact = dgc(0.01).option("compress_lower_bound", 0.999).option("compress_upper_bound", 1);
    let exact = selections(exact.option("max_adaptation_iters", 100), &input);
    assert_eq!(exact, selections(dgc(0.01).option("sample_ratio", 1), &input));
}

#[test]
fn the_wire_types_set_the_bytes_and_the_rounding() {
    for (fp16_values, int32_indices, bytes) in
        [(false, false, 12 + 8), (false, true, 8 + 8), (true, false, 10 + 4), (true, true, 6 + 4)]
    {
        let config =
            dgc(0.25).option("fp16_values", fp16_values).option("int32_indices", int32_indices);
        let mut group = tiny(config, 2);
        let output = group.step(&vec![vec![0.0, 0.0, 0.3, 0.1, 0.3, 0.0]; 2]);
        let sent = rounded(0.3, if fp16_values { DType::F16 } else { DType::F32 });
        assert_eq!(output, [0.0, 0.0, sent, 0.0, sent, 0.0]);
        assert_eq!(group.stats().sent_bytes, bytes);
        assert_eq!(group.ranks[0].claims().conserves, !fp16_values);
    }
}

#[test]
fn clipping_applies_to_each_local_tensor() {
    let inputs = [vec![0.0, 6.0, 0.0, -8.0, 0.5, 0.0], vec![1.0, 0.0, 0.0, 0.0, 0.0, 0.0]];
    let mut by_norm = tiny(dgc(0.25).option("clip_norm", 5), 2);
    assert_eq!(by_norm.step(&inputs), [0.5, 0.0, 0.0, -2.0, 0.25, 0.0]);
    assert_eq!(by_norm.state("p0", "residual").unwrap(), [0.0, 3.0, 0.0, 0.0]);

    let mut by_value = tiny(dgc(0.25).option("clip_value", 0.25), 2);
    assert_eq!(by_value.step(&inputs), [0.125, 0.125, 0.0, 0.0, 0.125, 0.0]);
    assert_eq!(by_value.state("p0", "residual").unwrap(), [0.0, 0.0, 0.0, -0.25]);
    assert!(!by_norm.ranks[0].claims().conserves && !by_value.ranks[0].claims().conserves);
}

#[test]
fn without_average_the_ranks_are_summed() {
    let mut group = tiny(dgc(0.25).option("average", false), 3);
    let output = group.step(&vec![vec![1.0, 2.0, 0.0, 0.0, 3.0, 4.0]; 3]);
    assert_eq!(output, [0.0, 6.0, 0.0, 0.0, 9.0, 12.0]);
}

#[test]
fn without_error_feedback_there_is_no_state_and_no_momentum() {
    let mut group = tiny(builtin("dgc").option("use_error_feedback", false), 1);
    for _ in 0..3 {
        assert_eq!(
            group.step(&[vec![3.0, 4.0, 0.0, 0.0, 1.0, 2.0]]),
            [0.0, 4.0, 0.0, 0.0, 1.0, 2.0]
        );
    }
    assert_eq!([group.state("p0", "residual"), group.state("p0", "momentum")], [None, None]);
    assert!(!group.ranks[0].claims().applies_momentum);
    assert!(tiny(builtin("dgc"), 1).ranks[0].claims().applies_momentum);
}

#[test]
fn zeros_never_crowd_out_a_sparse_gradient() {
    let mut input = vec![0.0; 20_000];
    input[19_990..].fill(0.5);
    for (sample_ratio, resample) in [(0.01, true), (0.01, false), (1.0, true)] {
        let config = dgc(0.01).option("sample_ratio", sample_ratio).option("resample", resample);
        for selected in selections(config, &input) {
            assert_eq!(selected, Vec::from_iter(19_990..20_000));
        }
    }
}

#[test]
fn padding_does_not_clear_the_first_element() {
    let mut input = vec![0.0; 20_000];
    input[0] = 1e-3;
    input.iter_mut().skip(1).step_by(111).for_each(|value| *value = 1.0);
    let config = dgc(0.01).option("compress_lower_bound", 0.5);
    let mut group = Group::new(&config, &model(&[&[100, 200]]), 1);
    let mut sent = 0.0;
    for step in 1..=20 {
        sent += f64::from(group.step(&[input.clone()])[0]);
        let held = group.state("p0", "residual").unwrap()[0];
        assert_close(&[sent + held], &[1e-3 * f64::from(step)], 1e-8, "the first element");
    }
}

#[test]
fn adapting_a_threshold_needs_no_agreement() {
    let mut group = Group::new(&dgc(0.01), &model(&[&[100, 200], &[300, 50], &[9]]), 3);
    // The first step also compares the ranks' results.
    group.seeded_step(0);
    let before = group.stats();
    group.seeded_step(1);
    let after = group.stats();
    assert_eq!((after.agreements - before.agreements, after.messages - before.messages), (1, 2));
}

#[test]
fn bad_options_are_refused_by_name() {
    let cases = [
        ("compress_ratio", "0"),
        ("sample_ratio", "-1"),
        ("compress_upper_bound", "0.9"),
        ("compress_lower_bound", "1.1"),
        ("momentum", "1"),
        ("clip_norm", "0"),
        ("clip_value", "-1"),
        ("warmup_coeff", "1.5"),
        ("warmup_coeff", "[0.5]"),
    ];
    for (name, value) in cases {
        let error = Group::refusal(&dgc(0.01).option("warmup_epochs", 2).option(name, value));
        assert_mentions(error, &[&format!("the option `{name}` must")]);
    }
}

#[test]
fn back_at_ratio_one_the_residual_is_sent_and_momentum_goes_on_from_its_mean() {
    const MOMENTUM: f64 = 0.5;
    for nesterov in [false, true] {
        let config = dgc(0.25).option("momentum", MOMENTUM).option("nesterov", nesterov);
        let config = config.option("warmup_epochs", 2).option("warmup_coeff", vec![0.25, 1.0]);
        let mut group = Group::new(&config, &model(&[&[8, 8]]), 2);
        (0..3).for_each(|step| drop(group.seeded_step(step)));
        let [mut u, mut v] = ["momentum", "residual"].map(|slot| {
            let each = group.each(|_, reducer| reducer.state("p0", slot).unwrap());
            each[0].iter().zip(&each[1]).map(|(a, b)| (a + b) / 2.0).collect::<Vec<_>>()
        });
        group.set_epoch(1);
        for step in 3..6 {
            let inputs = group.gradients(step);
            let mut expected = mean(&inputs);
            for ((g, u), v) in expected.iter_mut().zip(&mut u).zip(&mut v) {
                *u = if nesterov { MOMENTUM * (*u + *g) } else { MOMENTUM * *u + *g };
                *g = *u + if nesterov { *g } else { 0.0 } + std::mem::take(v);
            }
            assert_close(&group.step(&inputs), &expected, 1e-6, "output");
        }
    }
}
