use gradhook::{Between, Bucket};

use super::{in_nodes, share};
use crate::support::*;

/// Two nodes of two ranks, in which `fault` strikes one rank in step 2, in one of three buckets.
fn with_fault(config: Config, rank: usize) -> Group {
    // The second parameter of a share is then that of one local rank alone.
    let shapes: &[&[usize]] =
        if rank.is_multiple_of(2) { &[&[9], &[2], &[9]] } else { &[&[9], &[2], &[8]] };
    let config = config.option("rank", rank as i64 / 2).option("step", 2).option("parameter", 1);
    let mut group = in_nodes(&config, &model(shapes), 2, 2);
    group.buckets = vec![vec![0], vec![1], vec![2]];
    assert_eq!(share(&mut group, rank).len(), 2);
    group
}

#[test]
fn a_fault_on_any_rank_gives_all_the_same_error() {
    let moments = ["before_collectives", "after_collectives", "after_read"];
    for (rank, (when, hold_bytes)) in (0..12)
        .map(|at| at % 4)
        .zip(moments.into_iter().cycle().zip([0, 0, 0, 0, 40, 1 << 20].into_iter().cycle()))
    {
        let config = misbehaving("trap").option("when", when).hold_bytes(hold_bytes);
        let mut group = with_fault(config, rank);
        (0..2).for_each(|step| drop(group.seeded_step(step)));
        let error = same_error(group.try_step(&group.gradients(2)).0);
        assert!(matches!(error, Error::Hook(_)));
        assert_mentions(&error, &[&format!("failed on rank {rank} at step 2")]);
        assert_eq!(same_error(group.try_step(&group.gradients(3)).0), error);
    }
}

#[test]
fn all_ranks_fall_back_together() {
    let faults = ["trap", "bad_index", "extra_collective", "drift"];
    for (at, fault) in (0..16).map(|at| (at, faults[at / 4])) {
        let config =
            misbehaving(fault).option("gain", 2).on_failure(OnFailure::Dense).check_every(1);
        let mut group = with_fault(config.hold_bytes([0, 40, 1 << 20][at % 3]), at % 4);
        for step in 0..4 {
            let inputs = group.gradients(step);
            let expected = mean(&scaled(&inputs, if step < 2 { 2.0 } else { 1.0 }));
            assert_close(&group.step(&inputs), &expected, 1e-6, &format!("{fault}, {at}"));
        }
        assert!(
            (0..4).all(|rank| group
                .logged(rank, Level::Warning)
                .concat()
                .contains("averaged exactly"))
        );
    }
}

#[test]
fn an_overflow_on_any_rank_voids_the_step_and_clears_every_share() {
    let ranks_of =
        |sizes: [usize; 2]| (0..sizes.iter().sum()).map(move |rank: usize| (sizes, rank));
    for (sizes, rank) in [[2, 2], [2, 3]].into_iter().flat_map(ranks_of) {
        let mut group = Group::in_nodes_of(&builtin("topk"), &model(MIXED), &sizes);
        (0..12).for_each(|step| drop(group.seeded_step(step)));
        let mut inputs = group.gradients(99);
        inputs[rank].iter_mut().for_each(|value| *value *= 1e4);
        inputs[rank][0] = f32::INFINITY;
        let (outcomes, outputs) = group.try_step(&inputs);
        assert!(outcomes.iter().all(Result::is_ok) && outputs.iter().all(|own| own[0].is_nan()));
        assert!(group.seeded_step(12).iter().all(|value| value.abs() < 20.0));
        assert!(group.residuals().concat().iter().all(|value| value.abs() < 20.0));
    }
}

#[test]
fn all_ranks_hear_of_state_that_one_has_lost() {
    let mut group = with_fault(misbehaving("late_overflow"), 3);
    (0..4).for_each(|step| drop(group.seeded_step(step)));
    (0..4).for_each(|rank| {
        assert_mentions(group.logged(rank, Level::Warning).concat(), &["collective on rank 3"])
    });
}

#[test]
fn a_rank_that_leaves_fails_all_the_others() {
    for gone in 0..4 {
        let mut group = in_nodes(&builtin("dgc"), &model(MIXED), 2, 2);
        group.seeded_step(0);
        group.ranks.remove(gone);
        for outcome in group.try_step(&group.gradients(1)).0 {
            assert_mentions(outcome.unwrap_err(), &[&format!("rank {gone} left")]);
        }
    }
}

#[test]
fn a_rank_that_is_out_of_step_fails_all_and_a_refusal_by_all_fails_none() {
    let reduce = |reducer: &mut gradhook::Reducer, len| {
        reducer.reduce(Bucket::new(&[0], &mut vec![1f32; len]))
    };
    for odd in 0..4 {
        let mut group = in_nodes(&builtin("topk"), &model(&[&[4]]), 2, 2);
        assert_mentions(same_error(group.each(|_, reducer| reduce(reducer, 5))), &["5 elements"]);
        group.seeded_step(0);
        let outcomes = group.each(|rank, reducer| reduce(reducer, if rank == odd { 5 } else { 4 }));
        assert_mentions(same_error(outcomes), &[&format!("on rank {odd}"), "5 elements"]);
        assert!(group.ranks.iter_mut().all(|reducer| reducer.snapshot().is_err()));

        let mut group = in_nodes(&builtin("topk"), &model(&[&[4]]), 2, 2);
        let outcomes =
            group.each(
                |rank, reducer| {
                    if rank == odd { reducer.synchronize() } else { reduce(reducer, 4) }
                },
            );
        assert_mentions(same_error(outcomes), &[&format!("rank {odd} has no bucket")]);
    }
}

#[test]
fn a_bad_topology_is_refused_on_every_rank() {
    let start = |ranks, setup: &dyn Fn(usize) -> (Between, Option<usize>)| {
        same_error(connect(ranks, |rank| {
            let ((between, each), settings) = (setup(rank), Settings::default());
            let settings = each.map_or(settings.clone(), |each| settings.ranks_per_node(each));
            (builtin("dense").between(between), model(MIXED), settings)
        }))
    };
    let nodes = Between::Nodes;
    assert_mentions(
        start(4, &|rank| (nodes, Some(2 + rank / 3))),
        &["rank 3 has ranks_per_node = 3"],
    );
    assert_mentions(
        start(4, &|rank| ([nodes, Between::Ranks][rank / 3], Some(2))),
        &["rank 3 has between = \"ranks\""],
    );
    [None, Some(0)].into_iter().for_each(|each| {
        assert_mentions(start(2, &|_| (nodes, each)), &["torchrun", "ranks_per_node"])
    });
}
