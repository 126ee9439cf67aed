//! Kept plans, and the promise to repeat.

use crate::support::*;

const RANKS: usize = 2;

fn flawed(flaw: &str) -> Config {
    Config::new(test_hook("flawed")).unwrap().option("flaw", flaw)
}

/// Every step's result and metrics, through all that can end a promise, and the count of replays.
fn eventful_run(name: &str, check_every: u64) -> (Vec<Vec<u32>>, Vec<f64>, u64) {
    let config = |name: &str| {
        let config = builtin(name).check_every(check_every).hold_bytes(2000);
        match name {
            "powersgd" => config.option("start_powerSGD_iter", 4).option("warm_start", false),
            "powersgd-batched" => config.option("start_powerSGD_iter", 4),
            "powersgd-adaptive" => config.option("start_powerSGD_iter", 4).option("period", 6),
            _ => config,
        }
    };
    let start = || Group::new(&config(name), &model(MIXED), RANKS);
    let (mut group, folder) = (start(), tempfile::tempdir().unwrap());
    let mut layout = vec![vec![5, 4, 3], vec![2], vec![1, 0]];
    let mut results = Vec::new();
    for step in 0..40 {
        let mut inputs = group.gradients(step);
        match step {
            9 => group.set_epoch(1),
            13 => layout = vec![vec![0, 2], vec![1, 3, 4, 5]],
            17 => inputs[1][0] = f32::INFINITY,
            20 => group.loss_scale = Some(8.0),
            24 | 28 => {
                let next = config(if step == 24 { "signsgd" } else { name });
                group.each(|_, reducer| reducer.swap(&next).unwrap());
            }
            34 => {
                group.each(|_, reducer| reducer.save(&folder).unwrap());
                group = start();
                group.each(|_, reducer| reducer.load(&folder).unwrap());
            }
            _ => {}
        }
        group.buckets = layout.clone();
        results.push(bits(&group.step(&inputs)).to_vec());
    }
    let stats = group.stats();
    (results, stats.metrics.into_values().collect(), stats.replays)
}

#[test]
fn replays_give_the_bits_that_recording_every_step_gives() {
    for name in BUILTINS {
        let (recorded, recorded_metrics, none) = eventful_run(name, 1);
        let (replayed, metrics, replays) = eventful_run(name, 0);
        let first_difference = recorded.iter().zip(&replayed).position(|(a, b)| a != b);
        assert_eq!(first_difference, None, "{name}");
        assert_eq!(metrics, recorded_metrics, "{name}");
        assert_eq!(none, 0, "{name}");
        // `dgc` samples in all of these buckets, and `signsgd` has four steps in every run.
        assert_eq!(replays > 20, name != "dgc", "{name} replayed {replays} buckets");
    }
}

#[test]
fn a_hook_that_makes_no_promise_is_called_but_not_planned_in_a_steady_step() {
    let mut group = Group::new(&flawed("counts_in_guest_memory"), &model(MIXED), RANKS);
    for step in 0..6 {
        let inputs = group.gradients(step);
        let gain = if step % 2 == 0 { 2.0 } else { 1.0 };
        assert_close(&group.step(&inputs), &mean(&scaled(&inputs, gain)), 4e-7, "the step");
    }
    assert_eq!((group.stats().plans, group.stats().replays), (2, 0));
}

#[test]
fn a_plan_is_kept_while_it_is_in_use_and_no_longer() {
    // A measurement has plans of its own.
    let config = flawed("counts_in_guest_memory").measure_every(0);
    let mut group = Group::new(&config, &model(&[&[4], &[5]]), RANKS);
    let mut plans_after = |order: [usize; 2], steps| {
        group.buckets = vec![order.into()];
        (0..steps).for_each(|step| drop(group.seeded_step(step)));
        group.stats().plans
    };
    assert_eq!([plans_after([0, 1], 100), plans_after([1, 0], 10)], [2, 4]);
    assert_eq!([plans_after([0, 1], 100), plans_after([1, 0], 10)], [4, 6]);
}

#[test]
fn a_broken_promise_fails_all_ranks_at_the_next_comparison() {
    let config = flawed("breaks_promise_on_rank_2").check_every(5);
    let run_until_it_is_seen = |on_failure| {
        let mut group = Group::new(&config.clone().on_failure(on_failure), &model(MIXED), 3);
        (0..5).for_each(|step| drop(group.seeded_step(step)));
        group
    };
    let cause = ["on rank 2 at step 5", "promised to repeat", "other constants", "calls_change"];
    assert_mentions(run_until_it_is_seen(OnFailure::Raise).failing_step(5), &cause);

    let mut group = run_until_it_is_seen(OnFailure::Dense);
    let inputs = group.gradients(5);
    assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "the step");
    assert_mentions(&group.logged(0, Level::Warning)[0], &cause);
}

#[test]
fn a_new_value_ends_the_promise_only_of_a_hook_that_reads_values() {
    for (flaw, gain, replays) in [("promises_by_value", 3.0, 3), ("none", 1.0, 5)] {
        let mut group = Group::new(&flawed(flaw), &model(MIXED), RANKS);
        for step in 0..6 {
            group.each(|_, reducer| reducer.set_value("gain", if step < 3 { 1.0 } else { 3.0 }));
            let (inputs, gain) = (group.gradients(step), if step < 3 { 1.0 } else { gain });
            assert_close(&group.step(&inputs), &mean(&scaled(&inputs, gain)), 6e-7, flaw);
        }
        assert_eq!(group.stats().replays, replays, "{flaw}");
    }
}
