//! Each rank's residual stays small, and is handed over gently.

use crate::support::*;

const SIDE: usize = 32;

fn norm(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|value| value * value).sum::<f64>().sqrt()
}

/// One matrix of rank 1, which rank r has `1 + r * spread` times.
fn steady_gradients(ranks: usize, spread: f32) -> Vec<Vec<f32>> {
    let element = |at: usize| ((at / SIDE) as f32 + 1.0).sin() * ((at % SIDE) as f32 + 0.5).cos();
    let of_rank =
        |rank| (0..SIDE * SIDE).map(|at| element(at) * (1.0 + rank as f32 * spread)).collect();
    (0..ranks).map(of_rank).collect()
}

fn one_matrix(hook: &str, ranks: usize) -> Group {
    Group::new(&builtin(hook), &model(&[&[SIDE, SIDE]]), ranks)
}

#[test]
fn under_powersgd_it_stays_under_300_gradients_for_under_1_percent_of_dense_traffic() {
    const STEPS: u64 = 1100;
    for hook in ["powersgd", "powersgd-batched", "powersgd-adaptive"] {
        let inputs = steady_gradients(3, 1.0);
        let (mut group, gradient) =
            (one_matrix(hook, 3), norm(inputs[0].iter().map(|&x| x.into())));
        let mut alike = one_matrix(hook, 3);
        for step in 0..STEPS {
            assert_close(&group.step(&inputs), &mean(&inputs), 1e-3, hook);
            alike.step(&steady_gradients(3, 0.0));
            let largest = group.residuals().into_iter().map(norm).fold(0.0, f64::max);
            assert!(largest < 300.0 * gradient, "{hook} at step {step}: {}", largest / gradient);
        }
        if hook != "powersgd-adaptive" {
            let (grown, still) = (group.stats(), alike.stats());
            assert_eq!(still.sent_bytes, STEPS * 4 * 2 * 2 * SIDE as u64);
            assert!((1..grown.dense_bytes / 100).contains(&(grown.sent_bytes - still.sent_bytes)));
        }
        assert_eq!(group.logged(0, Level::Warning), [""; 0]);
    }
}

#[test]
fn another_hook_gets_the_mean_and_other_options_need_no_exchange() {
    let grown = || {
        let mut group = one_matrix("powersgd", 3);
        (0..50).for_each(|_| drop(group.step(&steady_gradients(3, 1.0))));
        group
    };
    let mut group = grown();
    let (residuals, sent) = (group.residuals(), group.stats().sent_bytes);
    assert!(norm(residuals[0].clone()) > 500.0);
    let rank = [("matrix_approximation_rank", 3.into())];
    group.each(|_, reducer| reducer.set_options(rank.clone()).unwrap());
    assert_eq!((group.residuals(), group.stats().sent_bytes), (residuals, sent));

    let mut loaded = one_matrix("topk", 3);
    let snapshots = grown().each(|_, reducer| reducer.snapshot().unwrap());
    loaded.each(|_, reducer| reducer.restore(&snapshots).unwrap());
    group.each(|_, reducer| reducer.swap(&builtin("topk")).unwrap());
    for residuals in [group.residuals(), loaded.residuals()] {
        assert!(residuals.iter().all(|own| *own == residuals[0] && norm(own.clone()) < 0.01));
    }
}

#[test]
fn a_payout_can_be_spread_in_equal_shares() {
    for spread_over in [1, 8] {
        let mut group =
            Group::new(&builtin("topk").option("compress_ratio", 0.01), &model(MIXED), 2);
        (0..40).for_each(|step| drop(group.seeded_step(step)));
        let [first, second] = &group.residuals()[..] else { unreachable!() };
        let owed: Vec<f64> = first.iter().zip(second).map(|(a, b)| (a + b) / 2.0).collect();
        group.each(|_, reducer| reducer.swap_spread_over(&builtin("dense"), spread_over).unwrap());
        for step in 0..10 {
            if step == 2 {
                group.each(|_, reducer| reducer.set_options([]).unwrap());
            }
            if step == 3 {
                let snapshots = group.each(|_, reducer| reducer.snapshot().unwrap());
                group.each(|_, reducer| reducer.restore(&snapshots).unwrap());
            }
            let inputs = group.gradients(step);
            let share = if step < spread_over { 1.0 / spread_over as f64 } else { 0.0 };
            let expected =
                mean(&inputs).into_iter().zip(&owed).map(|(mean, owed)| mean + share * owed);
            assert_close(&group.step(&inputs), &Vec::from_iter(expected), 1e-5, "a share");
        }
        assert_eq!(["residual", "<payout>"].map(|slot| group.state("p0", slot)), [None, None]);
        assert_eq!(group.logged(0, Level::Warning), [""; 0]);
    }
}

#[test]
fn a_spread_of_no_steps_or_that_differs_between_ranks_is_refused() {
    let mut group = one_matrix("topk", 2);
    for steps in [[0, 0], [2, 3]] {
        let swap = |rank: usize, reducer: &mut gradhook::Reducer| {
            reducer.swap_spread_over(&builtin("dense"), steps[rank])
        };
        assert_mentions(same_error(group.each(swap)), &["spread_over must be at least 1 step"]);
    }
    assert!(group.seeded_step(0).contains(&0.0));
}

#[test]
fn it_stays_small_for_a_parameter_that_is_used_in_turns_and_in_16_bits() {
    let parameters = [Parameter::new("p0", &[SIDE, SIDE], DType::BF16)];
    let (inputs, idle) = (steady_gradients(3, 1.0), vec![vec![0.0; SIDE * SIDE]; 3]);
    let gradient = norm(inputs[0].iter().map(|&x| x.into()));
    for period in [1, 2] {
        let mut group = Group::new(&builtin("powersgd"), &parameters, 3);
        for step in 0..900 {
            group.step(if step % period == 0 { &inputs } else { &idle });
            let largest = group.residuals().into_iter().map(norm).fold(0.0, f64::max);
            assert!(largest < 300.0 * gradient, "at step {step}: {}", largest / gradient);
        }
        let stats = group.stats();
        let levelling = stats.sent_bytes - stats.steps * 4 * 2 * 2 * SIDE as u64;
        assert!((1..stats.dense_bytes / 100).contains(&levelling));
    }
}

#[test]
fn a_build_that_is_no_longer_linear_gets_the_mean() {
    let mut grown = one_matrix("powersgd", 3);
    (0..50).for_each(|_| drop(grown.step(&steady_gradients(3, 1.0))));
    let as_if_of_topk = |_, reducer: &mut gradhook::Reducer| {
        let (header, tensors) = reducer.snapshot().unwrap().into_parts();
        let header = header.replace(r#""name":"powersgd""#, r#""name":"topk""#);
        gradhook::Snapshot::from_parts(&header, tensors).unwrap()
    };
    let (snapshots, mut loaded) = (grown.each(as_if_of_topk), one_matrix("topk", 3));
    loaded.each(|_, reducer| reducer.restore(&snapshots).unwrap());
    assert!(loaded.residuals().into_iter().all(|own| norm(own) < 0.01));
}
