//! A step that the trainer doesn't apply leaves no harm, and costs no residual that is sound.

use crate::support::*;

const RANKS: usize = 2;
const WITH_STATE: [&str; 8] =
    ["powersgd", "powersgd-batched", "powersgd-adaptive", "dgc", "topk", "signsgd", "int8", "demo"];

fn after(steps: u64, hook: &str) -> Group {
    let mut group = Group::new(&builtin(hook), &model(MIXED), RANKS);
    group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
    (0..steps).for_each(|step| drop(group.seeded_step(step)));
    group
}

fn spike(group: &Group) -> Vec<Vec<f32>> {
    let mut inputs = group.gradients(99);
    inputs[1].iter_mut().for_each(|value| *value *= 1e4);
    inputs
}

/// The largest state of the two matrices that lie in different buckets, on any rank.
fn largest_state(group: &mut Group) -> f64 {
    largest_states(group).into_iter().fold(0.0, f64::max)
}

/// The spike was on rank 1, and rank 0 keeps what it had.
fn has_lost_the_spike(group: &mut Group) -> bool {
    let largest = largest_states(group);
    largest[1] < 2.0 && largest[0] < 100.0
}

fn largest_states(group: &mut Group) -> Vec<f64> {
    let slots = ["p0", "p5"].into_iter().flat_map(|name| [(name, "residual"), (name, "momentum")]);
    let of_rank = |_, reducer: &mut gradhook::Reducer| {
        let values = slots.clone().filter_map(|(name, slot)| reducer.state(name, slot)).flatten();
        values.fold(0.0, |largest: f64, value| largest.max(value.abs()))
    };
    group.each(of_rank)
}

#[track_caller]
fn assert_recovers(group: &mut Group, twin: &mut Group, case: &str) {
    let largest = |values: Vec<f32>| values.into_iter().fold(0.0, |a: f32, b| a.max(b.abs()));
    let [found, usual] = [&mut *group, twin]
        .map(|group| (100..105).map(|step| largest(group.seeded_step(step))).fold(0.0, f32::max));
    assert!(found > 0.0 && found < 4.0 * usual, "{case}: {found} against {usual}");
    assert!(largest_state(group) < 4.0 * largest_state(twin), "{case}");
    let said = |rank| {
        Vec::from_iter(
            group.logged(rank, Level::Warning).into_iter().filter(|line| line.contains("spike")),
        )
    };
    assert_eq!((said(0).len(), said(0)), (1, said(1)), "{case}");
}

#[test]
fn the_finite_part_of_an_overflowing_spike_is_gone_from_every_bucket() {
    for hook in WITH_STATE {
        for steps in [3, 20, 40] {
            let [mut group, mut twin] = [(); 2].map(|()| after(steps, hook));
            let mut inputs = spike(&group);
            inputs[1][0] = f32::INFINITY;
            group.step(&inputs);
            assert_recovers(&mut group, &mut twin, &format!("{hook} after {steps} steps"));
        }
    }
}

#[test]
fn a_discarded_spike_is_gone_too() {
    for hook in WITH_STATE {
        let [mut group, mut twin] = [(); 2].map(|()| after(12, hook));
        group.step(&spike(&group));
        group.each(|_, reducer| reducer.discard_step().unwrap());
        assert_recovers(&mut group, &mut twin, hook);
    }
}

#[test]
fn a_snapshot_straight_after_a_spike_resumes_as_the_job_goes_on() {
    let [mut group, mut resumed] = [12, 0].map(|steps| after(steps, "topk"));
    let mut inputs = spike(&group);
    inputs[0][3] = f32::NAN;
    group.step(&inputs);
    let snapshots = group.each(|_, reducer| reducer.snapshot().unwrap());
    resumed.each(|_, reducer| reducer.restore(&snapshots).unwrap());
    assert_eq!(resumed.seeded_step(0), group.seeded_step(0));
    assert!(has_lost_the_spike(&mut resumed));
}

/// As on GPUs, where one rank's may have finished the last step and another's not.
#[test]
fn if_only_one_rank_knows_of_a_spike_in_time_all_clear_it_a_step_later() {
    for hook in ["topk", "dgc"] {
        let mut group = after(12, hook);
        let mut inputs = spike(&group);
        inputs[0][3] = f32::NAN;
        group.step(&inputs);
        group.each(|rank, reducer| {
            let (header, tensors) = reducer.snapshot().unwrap().into_parts();
            assert!(header.contains(r#""is_suspect":true"#));
            let header =
                header.replace(r#""is_suspect":true"#, &format!(r#""is_suspect":{}"#, rank == 1));
            reducer.restore(&[gradhook::Snapshot::from_parts(&header, tensors).unwrap()]).unwrap()
        });
        group.seeded_step(0);
        assert!(largest_state(&mut group) > 100.0, "{hook}");
        group.seeded_step(1);
        // `dgc`'s residual keeps what it had before the spike, on rank 1 too.
        let largest = largest_states(&mut group);
        assert!(has_lost_the_spike(&mut group) || hook == "dgc", "{hook}: {largest:?}");
        assert!(largest.iter().all(|&each| each < 100.0), "{hook}: {largest:?}");
    }
}

#[test]
fn a_routine_overflow_keeps_the_state() {
    for hook in WITH_STATE {
        for steps in [1, 2, 7, 31, 63] {
            let mut group = after(steps, hook);
            let mut inputs = group.gradients(99);
            inputs[1][0] = f32::INFINITY;
            group.step(&inputs);
            let before = (group.residuals(), largest_state(&mut group));
            group.each(|_, reducer| reducer.synchronize().unwrap());
            assert!(before.1 > 0.0);
            assert!((group.residuals(), largest_state(&mut group)) == before, "{hook}, {steps}");
            assert!(!group.logged(0, Level::Warning).concat().contains("spike"), "{hook}, {steps}");
        }
    }
}

#[test]
fn it_also_keeps_state_that_is_regrowing_or_that_is_seldom_rewritten() {
    let adaptive = builtin("powersgd-adaptive").option("period", 50);
    for (config, has_spike) in
        [(builtin("topk").option("compress_ratio", 0.01), true), (adaptive, false)]
    {
        let mut group = Group::new(&config, &model(MIXED), RANKS);
        let mut inputs = group.gradients(0);
        for step in 0..60 {
            if step == 31 && has_spike {
                group.step(&spike(&group));
                group.each(|_, reducer| reducer.discard_step().unwrap());
            }
            group.step(&inputs);
        }
        inputs[1][0] = f32::INFINITY;
        group.step(&inputs);
        let before = group.residuals();
        group.each(|_, reducer| reducer.synchronize().unwrap());
        assert!(group.residuals() == before, "with a spike: {has_spike}");
    }
}

#[test]
fn all_ranks_hear_of_an_overflow_in_one_ranks_state_after_its_last_collective() {
    let config = misbehaving("late_overflow").option("rank", 1).option("step", 2);
    let mut group = Group::new(&config, &model(MIXED), 3);
    (0..3).for_each(|step| assert!(group.seeded_step(step).iter().all(|value| value.is_finite())));
    group.each(|_, reducer| reducer.synchronize().unwrap());
    for rank in 0..3 {
        let [warning] = &group.logged(rank, Level::Warning)[..] else { panic!("not one warning") };
        assert_mentions(warning, &["overflowed after its last collective on rank 1"]);
    }
}

#[test]
fn a_loss_scale_that_has_underflowed_skips_steps_and_spoils_no_state() {
    for hook in BUILTINS {
        for scale in [1e-40, 0.0] {
            let mut group = after(2, hook);
            group.loss_scale = Some(scale);
            let mut inputs = scaled(&group.gradients(0), scale);
            inputs[0][0] = f32::NAN;
            assert!(group.step(&inputs)[0].is_nan(), "{hook}");
            group.loss_scale = None;
            assert!(group.seeded_step(1).iter().all(|value| value.abs() < 20.0), "{hook}");
        }
    }
}

#[test]
fn a_routine_overflow_keeps_the_state_of_a_parameter_that_has_only_just_come_into_use() {
    let config = builtin("topk").option("compress_ratio", 0.01);
    let mut group = Group::new(&config, &model(MIXED), RANKS);
    let mut inputs = group.gradients(0);
    for step in 0..90 {
        let mut inputs = inputs.clone();
        inputs.iter_mut().filter(|_| step < 63).for_each(|own| own[group.span(0)].fill(0.0));
        group.step(&inputs);
    }
    inputs[1][0] = f32::INFINITY;
    group.step(&inputs);
    let before = group.residuals();
    group.each(|_, reducer| reducer.synchronize().unwrap());
    assert!(group.residuals() == before);
}

#[test]
fn all_ranks_hear_of_an_overflow_that_zeroes_the_state_before_the_last_collective() {
    let mut group = after(2, "dgc");
    let huge = vec![vec![3e38; group.span(MIXED.len() - 1).end]; RANKS];
    (0..2).for_each(|_| drop(group.step(&huge)));
    group.each(|_, reducer| reducer.synchronize().unwrap());
    for rank in 0..RANKS {
        let said = group.logged(rank, Level::Warning).concat();
        assert_mentions(said, &["dgc overflowed, which zeroed the state"]);
    }
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|x| x * x).sum::<f64>().sqrt();
    norm(&mut a.iter().zip(b).map(|(a, b)| a - b)) / norm(&mut b.iter().copied())
}

#[test]
fn a_skipped_spike_spares_other_ranks_residuals_and_what_momentum_sets_apart() {
    for hook in ["topk", "dgc"] {
        let config = builtin(hook).option("compress_ratio", 0.01);
        let [mut group, mut twin] = [(); 2].map(|()| Group::new(&config, &model(MIXED), RANKS));
        (0..40).for_each(|step| drop([&mut group, &mut twin].map(|it| it.seeded_step(step))));
        let residuals =
            |group: &mut Group| group.each(|_, reducer| reducer.state("p0", "residual").unwrap());
        let before = residuals(&mut group);
        group.step(&spike(&group));
        group.each(|_, reducer| reducer.discard_step().unwrap());
        twin.seeded_step(99);
        let (after, unspiked) = (residuals(&mut group), residuals(&mut twin));
        assert_eq!(after[0], unspiked[0], "{hook}");
        // Clearing it would give 1.
        let change = distance(&after[1], &before[1]);
        assert!(change < 0.2 || hook == "topk", "{hook}: {change}");
        assert!(largest_state(&mut group) <= largest_state(&mut twin) * 2.0, "{hook}");
    }
}

#[test]
fn a_clipped_spike_keeps_the_share_that_the_trainer_applied() {
    for hook in ["topk", "powersgd"] {
        let mut group = after(12, hook);
        group.each(|_, reducer| reducer.note_clipping(1.0).unwrap());
        group.step(&spike(&group));
        let spiked = group.each(|_, reducer| reducer.state("p0", "residual").unwrap());
        group.each(|_, reducer| {
            reducer.note_clipping(1.0 / 1024.0).unwrap();
            reducer.synchronize().unwrap()
        });
        let left = group.each(|_, reducer| reducer.state("p0", "residual").unwrap());
        assert_eq!(left[1], Vec::from_iter(spiked[1].iter().map(|value| value / 1024.0)), "{hook}");
        group.each(|_, reducer| {
            assert_mentions(reducer.note_clipping(1.5).unwrap_err().to_string(), &["from 0 to 1"])
        });
    }
}
