use super::*;

const MATRIX: &[&[usize]] = &[&[30, 41]];
const BOTH: [&str; 2] = ["powersgd", "powersgd-batched"];

#[test]
fn without_error_feedback_nothing_is_carried_over() {
    let config = powersgd(2).option("start_powerSGD_iter", 1).option("use_error_feedback", false);
    let mut group = Group::new(&config, &model(MATRIX), 2);
    let mut reference = start_reference(&mut group);
    for step in 1..4 {
        let inputs = group.gradients(step);
        reference.residuals.clear();
        assert_close(&group.step(&inputs), &reference.step(&inputs), TOLERANCE, "output");
    }
    assert_eq!(group.state("p0", "residual"), None);
    assert!(!group.ranks[0].claims().conserves);
}

#[test]
fn without_warm_start_each_step_draws_a_new_q() {
    let config = powersgd(2).option("warm_start", false);
    let mut group = Group::new(&config, &model(MATRIX), 2);
    let mut only_draws = Group::new(&config.option("start_powerSGD_iter", 99), &model(MATRIX), 1);
    let (mut residuals, mut last_q) = (Vec::new(), Vec::new());
    for step in 0..4 {
        let mut reference = Layer { residuals, ..start_reference(&mut only_draws) };
        assert_ne!(reference.q.values, last_q);
        last_q = reference.q.values.clone();
        let inputs = group.gradients(step);
        assert_close(&group.step(&inputs), &reference.step(&inputs), TOLERANCE, "output");
        residuals = reference.residuals;
    }
}

#[test]
fn epsilon_is_added_to_each_norm() {
    let config =
        powersgd(2).option("start_powerSGD_iter", 1).option("orthogonalization_epsilon", 1);
    let mut group = Group::new(&config, &model(MATRIX), 3);
    let mut reference = Layer { epsilon: 1.0, ..start_reference(&mut group) };
    for step in 1..4 {
        let inputs = group.gradients(step);
        assert_close(&group.step(&inputs), &reference.step(&inputs), TOLERANCE, "output");
    }
}

/// On one square matrix the two hooks are the same algorithm.
#[test]
fn batched_treats_each_option_as_layerwise_does() {
    let options = [
        ("use_error_feedback", "false"),
        ("warm_start", "false"),
        ("orthogonalization_epsilon", "1"),
        ("random_seed", "7"),
        ("start_powerSGD_iter", "2"),
    ];
    for (name, value) in options {
        let mut groups = BOTH
            .map(|hook| Group::new(&builtin(hook).option(name, value), &model(&[&[30, 30]]), 2));
        for step in 0..4 {
            let [layerwise, batched] = groups.each_mut().map(|group| group.seeded_step(step));
            assert_close(&batched, &wide(&layerwise), TOLERANCE, name);
        }
    }
}

#[test]
fn q_is_standard_normal_and_follows_the_seed() {
    let q = |seed: i64| {
        let config = powersgd(4).option("start_powerSGD_iter", 1).option("random_seed", seed);
        let mut group = Group::new(&config, &model(&[&[20, 2000]]), 2);
        group.seeded_step(0);
        assert_eq!(group.ranks[1].state("p0", "q"), group.state("p0", "q"));
        group.state("p0", "q").unwrap()
    };
    assert_eq!(q(1), q(1));
    assert_ne!(q(1), q(2));
    let moment = |power| q(0).iter().map(|value| value.powi(power)).sum::<f64>() / 8000.0;
    assert_close(&[moment(1), moment(2), moment(4) / 3.0], &[0.0, 1.0, 1.0], 0.1, "moments");
}

#[test]
fn a_tensor_is_compressed_only_past_the_min_compression_rate() {
    // At rank 1, 8 x 8 shrinks exactly 4 times, and a vector grows.
    for (rate, elements) in [(4.0, 64 + 10), (3.99, 16 + 10), (0.5, 16 + 11)] {
        let config = powersgd(1).option("min_compression_rate", rate);
        let mut group = Group::new(&config, &model(&[&[8, 8], &[10]]), 2);
        group.seeded_step(0);
        assert_eq!(group.stats().sent_bytes, 4 * elements, "rate {rate}");
    }
}

#[test]
fn steps_before_the_start_are_dense_but_claim_the_state() {
    for hook in BOTH {
        let config = builtin(hook).option("start_powerSGD_iter", 3);
        let mut group = Group::new(&config, &model(&[&[30, 30]]), 2);
        assert_eq!(group.ranks[0].claims().first_compressed_step, 3);
        for step in 0..3 {
            let inputs = group.gradients(step);
            assert_close(&group.step(&inputs), &mean(&inputs), 1e-7, hook);
            assert_eq!(group.state("p0", "residual"), Some(vec![0.0; 900]));
        }
        assert_eq!(group.stats().sent_bytes, 4 * 3 * 900);
        group.seeded_step(3);
        assert_eq!(group.stats().sent_bytes, 4 * (3 * 900 + 120));
    }
}

#[test]
fn batching_tensors_of_the_same_shape_changes_nothing() {
    let [plain, batched] = [false, true].map(|batch| {
        let config = powersgd(2).option("batch_tensors_with_same_shape", batch);
        Group::new(&config, &model(&[&[20, 20], &[20, 20]]), 2).seeded_step(0)
    });
    assert_eq!(plain, batched);
}

#[test]
fn statistics_count_from_the_start_and_are_logged_at_their_frequency() {
    for hook in BOTH {
        let config = builtin(hook)
            .option("start_powerSGD_iter", 2)
            .option("compression_stats_logging_frequency", 3);
        let mut group = Group::new(&config, &model(&[&[30, 30]]), 2);
        for step in 0..7 {
            group.seeded_step(step);
        }
        let metrics = group.stats().metrics;
        assert_eq!(metrics["elements_before_compression"], 5.0 * 900.0);
        assert_eq!(metrics["elements_after_compression"], 5.0 * 120.0);
        assert_eq!(metrics["compression_rate"], 7.5);
        let expected = [
            format!("{hook}: sent 120 of 900 elements, 7.5 times fewer"),
            format!("{hook}: sent 480 of 3600 elements, 7.5 times fewer"),
        ];
        assert_eq!(group.logged(0, Level::Info), expected);
    }
}

#[test]
fn bad_options_are_refused_by_name() {
    let cases = [
        ("matrix_approximation_rank", "0", "at least 1"),
        ("matrix_approximation_rank", "1.5", "a whole number"),
        ("start_powerSGD_iter", "-1", "negative"),
        ("min_compression_rate", "-1", "negative"),
        ("orthogonalization_epsilon", "-1", "negative"),
        ("compression_stats_logging_frequency", "0", "at least 1"),
        ("warm_strat", "true", "did you mean `warm_start`?"),
    ];
    for (hook, (name, value, fix)) in BOTH.iter().flat_map(|hook| cases.map(|case| (hook, case))) {
        let error = Group::refusal(&builtin(hook).option(name, value));
        assert!(matches!(error, Error::Config(_)), "{error:?}");
        assert_mentions(error, &[name, fix]);
    }
}
