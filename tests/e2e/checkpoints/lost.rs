//! Checkpoints of which some ranks' states are missing, or out of some ranks' reach.

use std::path::PathBuf;

use super::{load, mean_residual, run, save, snapshots};
use crate::support::*;

/// Three ranks after some steps, each of which has saved to a disk of its own.
struct Saved {
    group: Group,
    root: tempfile::TempDir,
}

impl Saved {
    fn new(config: &Config, steps: u64) -> Self {
        let mut saved = Self {
            group: Group::new(config, &model(MIXED), 3),
            root: tempfile::tempdir().unwrap(),
        };
        run(&mut saved.group, 0..steps);
        let disks = [0, 1, 2].map(|disk| saved.disk(disk));
        saved.group.each(|rank, reducer| reducer.save(&disks[rank]).unwrap());
        saved
    }

    fn disk(&self, number: usize) -> PathBuf {
        self.root.path().join(format!("disk {number}"))
    }

    /// A new job, whose ranks have these disks. From 3 on they are new ones.
    fn resume(&self, config: &Config, disks: &[usize]) -> Group {
        let mut group = Group::new(config, &model(MIXED), disks.len());
        let disks = Vec::from_iter(disks.iter().map(|&disk| self.disk(disk)));
        group.each(|rank, reducer| reducer.load(&disks[rank]).unwrap());
        group
    }
}

#[track_caller]
fn assert_all_warned(group: &Group, words: &[&str]) {
    for rank in 0..group.ranks.len() {
        assert_mentions(group.logged(rank, Level::Warning).concat(), words);
    }
}

#[test]
fn a_hook_with_no_per_rank_state_goes_on_bit_for_bit_from_any_one_rank() {
    let only_q = builtin("powersgd").option("use_error_feedback", false);
    for config in [builtin("quantize"), only_q] {
        let mut saved = Saved::new(&config, 3);
        let first = [snapshots(&mut saved.group).remove(0)];
        let mut resumed =
            Vec::from([[0, 3, 4], [0, 0, 0], [3, 4, 1]].map(|disks| saved.resume(&config, &disks)));
        for givers in [1, 3] {
            let mut group = Group::new(&config, &model(MIXED), 3);
            group.each(|rank, reducer| {
                reducer.restore(&first[..usize::from(rank < givers)]).unwrap()
            });
            resumed.push(group);
        }
        let expected = run(&mut saved.group, 3..6);
        for group in &mut resumed {
            assert!(run(group, 3..6) == expected);
            assert!((0..3).all(|rank| group.logged(rank, Level::Warning).is_empty()));
        }

        let [mut whole, mut partial] =
            [[0, 1, 2, 3], [3, 0, 4, 5]].map(|disks| saved.resume(&config, &disks));
        assert!(run(&mut partial, 3..6) == run(&mut whole, 3..6));
        assert_eq!(partial.stats().steps, 6);
    }
}

#[test]
fn machines_may_come_back_in_any_order_and_number() {
    let config = builtin("dgc");
    let mut saved = Saved::new(&config, 3);
    let mut grown = saved.resume(&config, &[3, 2, 0, 1]);
    assert_close(&mean_residual(&mut grown), &mean_residual(&mut saved.group), 1e-6, "residual");
    let mut shuffled = saved.resume(&config, &[2, 0, 1]);
    assert!(run(&mut shuffled, 3..6) == run(&mut saved.group, 3..6));
    assert_eq!([&grown, &shuffled].map(|group| group.logged(0, Level::Warning).len()), [0, 0]);
}

#[test]
fn a_lost_machine_costs_its_own_residual_and_no_more() {
    for hook in ["topk", "dgc", "powersgd-quantized", "int8", "signsgd", "sparseloco"] {
        let config = builtin(hook);
        let mut saved = Saved::new(&config, 3);
        let mut left = saved.group.residuals();
        assert!(left[0].iter().any(|&value| value != 0.0), "{hook}");
        left[0].fill(0.0);

        let mut replaced = saved.resume(&config, &[3, 1, 2]);
        assert!(replaced.residuals() == left, "{hook}");
        assert_eq!(replaced.state("p0", "q"), saved.group.state("p0", "q"), "{hook}");
        let mut shrunk = saved.resume(&config, &[1, 2]);
        assert_close(&mean_residual(&mut shrunk), &mean(&left), 1e-6, hook);
        for group in [&mut replaced, &mut shrunk] {
            assert_all_warned(group, &["lacks the state of rank 0 of 3", "saved there is lost"]);
        }
    }
}

#[test]
fn a_lost_ranks_momentum_is_not_taken_for_zero() {
    let config = builtin("dgc");
    let mut saved = Saved::new(&config, 3);
    // All ranks have the same for a tensor that is sent whole.
    let expected = saved.group.state("p1", "momentum").unwrap();
    for disks in [&[3, 1, 2][..], &[1, 2]] {
        let found = saved.resume(&config, disks).state("p1", "momentum").unwrap();
        assert_close(&found, &expected, 1e-6, "momentum");
    }
}

#[test]
fn per_rank_integers_start_anew_on_all_if_one_ranks_are_lost() {
    let mut group = Saved::new(&builtin("dgc"), 1).group;
    let (header, mut tensors) = snapshots(&mut group).remove(0).into_parts();
    tensors.get_mut("p0/momentum").unwrap().dtype = DType::I32;
    let first = [gradhook::Snapshot::from_parts(&header, tensors).unwrap()];
    group.each(|_, reducer| reducer.restore(&first).unwrap());
    assert_eq!(group.each(|_, reducer| reducer.state("p0", "momentum")), [None, None, None]);
    assert_all_warned(&group, &["dropped state", "`momentum`"]);
}

#[test]
fn every_built_in_goes_on_with_equal_replicas() {
    for hook in BUILTINS {
        let config = builtin(hook);
        let saved = Saved::new(&config, 3);
        for disks in [&[0, 3, 4][..], &[2, 3]] {
            let mut group = saved.resume(&config, disks);
            run(&mut group, 3..7);
            assert!(group.ranks.iter().all(|rank| rank.stats().steps == 7), "{hook}");
        }
    }
}

#[test]
fn the_survivors_of_a_linear_hook_leave_no_huge_mean() {
    let linear = Rule::matching(["p0"]).hook("powersgd").option("start_powerSGD_iter", 0);
    for (config, keeps_others) in
        [(builtin("powersgd"), false), (builtin("topk").rule(linear), true)]
    {
        let mut saved = Saved::new(&config, 0);
        // The ranks' gradients cancel, so their residuals grow while the mean stays small.
        let mut inputs = saved.group.gradients(0);
        inputs[2] = inputs[0].iter().zip(&inputs[1]).map(|(a, b)| -(a + b)).collect();
        (0..40).for_each(|_| drop(saved.group.step(&inputs)));
        let (first, last) = (saved.group.span(0), saved.group.span(5));
        assert!(saved.group.residuals()[2][first.clone()].iter().any(|value| value.abs() > 50.0));
        let owed = mean_residual(&mut saved.group);

        let two = &snapshots(&mut saved.group)[..2];
        for ranks in [3, 2] {
            let mut group = Group::new(&config, &model(MIXED), ranks);
            group.each(|_, reducer| reducer.restore(two).unwrap());
            let held = mean_residual(&mut group);
            assert_close(&held[first.clone()], &owed[first.clone()], 1e-3, "the mean residual");
            assert_eq!(held[last.clone()].iter().any(|&value| value != 0.0), keeps_others);
            assert_all_warned(&group, &["rank 2 of 3", "starts from zero"]);
        }
    }
}

#[test]
fn a_residual_that_is_being_paid_out_is_whole_in_any_ranks_state() {
    let mut group = Saved::new(&builtin("powersgd"), 3).group;
    let (dense, owed) = (builtin("dense"), mean_residual(&mut group));
    group.each(|_, reducer| reducer.swap_spread_over(&dense, 2).unwrap());
    let last = &snapshots(&mut group)[2..];
    for ranks in [3, 2] {
        let mut group = Group::new(&dense, &model(MIXED), ranks);
        group.each(|_, reducer| reducer.restore(last).unwrap());
        assert_close(&mean_residual(&mut group), &owed, 1e-6, "the mean residual");
        group.seeded_step(3);
    }
}

#[test]
fn a_mistyped_empty_or_stale_folder_is_refused() {
    let config = builtin("topk");
    let mut saved = Saved::new(&config, 1);
    let disks = [0, 1, 2, 3].map(|disk| saved.disk(disk));
    let mut refusal = |of_ranks: [usize; 3]| {
        same_error(saved.group.each(|rank, reducer| reducer.load(&disks[of_ranks[rank]])))
    };
    assert_mentions(refusal([3, 3, 3]), &["disk 3 holds no checkpoint"]);
    std::fs::remove_file(disks[0].join("gradhook-1-rank-0.safetensors")).unwrap();
    assert_mentions(refusal([0, 0, 0]), &["disk 0 holds an index, and no rank's file"]);

    // Disk 2 misses a save, and comes back.
    saved.group.seeded_step(1);
    saved.group.each(|rank, reducer| reducer.save(&disks[[0, 1, 3][rank]]).unwrap());
    let loads = saved.group.each(|rank, reducer| reducer.load(&disks[rank]));
    assert_mentions(same_error(loads), &["save number 2", "out of date"]);
    assert_eq!(saved.group.stats().steps, 2);
    let loads = saved.group.each(|_, reducer| reducer.restore(&[]));
    assert_mentions(same_error(loads), &["the list of states is empty"]);
}

#[test]
fn a_state_of_another_step_is_refused_even_if_no_rank_needs_it() {
    let mut group = Group::new(&builtin("quantize"), &model(MIXED), 2);
    let of_rank_0 = [0, 1].map(|step| {
        group.seeded_step(step);
        snapshots(&mut group).remove(0)
    });
    let loads = group.each(|rank, reducer| reducer.restore(&of_rank_0[rank..=rank]));
    assert_mentions(same_error(loads), &["different steps or runs"]);
}

#[test]
fn a_load_into_a_running_job_also_takes_back_what_the_hook_remembers() {
    let (config, folder) = (builtin("powersgd-adaptive"), tempfile::tempdir().unwrap());
    let mut group = Group::new(&config, &model(MIXED), 2);
    save(&mut group, folder.path());
    let expected = run(&mut group, 0..6);
    load(&mut group, folder.path());
    assert!(run(&mut group, 0..6) == expected);
}

#[test]
fn results_are_compared_in_the_first_step_after_a_load_or_a_swap() {
    let config = misbehaving("drift").option("rank", 1).option("step", 1);
    for is_load in [true, false] {
        let mut group = Group::new(&config, &model(MIXED), 2);
        group.seeded_step(0);
        group.each(|_, reducer| match is_load {
            true => reducer.snapshot().and_then(|own| reducer.restore(&[own])).unwrap(),
            false => reducer.swap(&config).unwrap(),
        });
        let error = same_error(group.try_step(&group.gradients(1)).0);
        assert_mentions(error, &["another result", "at step 1"]);
    }
}

#[test]
fn so_are_those_that_the_host_adds_a_residual_to() {
    let mut group = Saved::new(&builtin("topk"), 1).group;
    let config = builtin("dense").exclude("p0");
    group.each(|_, reducer| reducer.swap(&config).unwrap());
    group.each(|rank, reducer| {
        let (header, mut tensors) = reducer.snapshot().unwrap().into_parts();
        tensors.get_mut("p0/<payout>").unwrap().bytes[..4]
            .copy_from_slice(&(rank as f32).to_le_bytes());
        reducer.restore(&[gradhook::Snapshot::from_parts(&header, tensors).unwrap()]).unwrap();
    });
    assert_mentions(same_error(group.try_step(&group.gradients(1)).0), &["another result"]);
}
