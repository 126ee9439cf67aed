use gradhook::{Between, Bucket};

use super::{in_nodes, one_level, share};
use crate::support::*;

/// Their means over 2 or 3 ranks are exact in f32, so a hook's choices can't turn on rounding.
fn coarse(group: &Group, seed: u64) -> Vec<Vec<f32>> {
    let round = |value: &f32| (value * 256.0).round() * 3.0 / 1024.0;
    group.gradients(seed).iter().map(|own| own.iter().map(round).collect()).collect()
}

#[test]
fn each_builtin_gives_what_it_makes_of_the_nodes_means_in_float64() {
    for (hook, (nodes, each)) in
        BUILTINS.into_iter().zip([(2, 2), (3, 2), (2, 3)].into_iter().cycle())
    {
        let mut group = in_nodes(&builtin(hook), &model(MIXED), nodes, each);
        group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
        let shares = Vec::from_iter((0..each).map(|rank| share(&mut group, rank)));
        assert_eq!(shares.concat().len(), MIXED.len());
        let mut references = Vec::from_iter(
            shares.iter().map(|share| one_level(&builtin(hook), &group, share, nodes)),
        );
        for step in 0..5 {
            let inputs = coarse(&group, step);
            let (result, means) =
                (group.step(&inputs), Vec::from_iter(inputs.chunks(each).map(mean)));
            for (share, reference) in shares.iter().zip(&mut references) {
                let places = || share.iter().flat_map(|&index| group.span(index));
                let of_node = |mean: &Vec<f64>| places().map(|at| mean[at] as f32).collect();
                let expected = reference.step(&Vec::from_iter(means.iter().map(of_node)));
                assert_eq!(Vec::from_iter(places().map(|at| result[at])), expected, "{hook}");
            }
        }
        let (own, alone) = (group.stats(), references[0].stats());
        assert_eq!(
            (own.dense_bytes, own.link_bytes),
            (alone.dense_bytes, alone.link_bytes),
            "{hook}"
        );
        assert!(own.intra_node_bytes > own.dense_bytes && alone.intra_node_bytes == 0);
    }
}

#[test]
fn dense_is_the_mean_in_each_dtype_under_a_loss_scale_and_with_exclusions() {
    for (dtype, hold_bytes) in FLOATS.into_iter().zip([0, 1000, 1 << 20]) {
        let config = builtin("dense").exclude("p2").hold_bytes(hold_bytes);
        let mut group = in_nodes(&config, &model_of(dtype, MIXED), 2, 4);
        (group.buckets, group.loss_scale) = (vec![vec![5], vec![3, 4], vec![2, 1, 0]], Some(8.0));
        for step in 0..4 {
            group.goes_one_by_one = step == 3;
            let inputs = group.gradients(step);
            assert_close(&group.step(&inputs), &mean(&inputs), 2.0 * epsilon(dtype), "the mean");
        }
    }
}

#[test]
fn a_steady_step_takes_one_agreement_between_nodes() {
    let mut group = in_nodes(&builtin("powersgd"), &model(MIXED), 2, 2);
    group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
    (0..4).for_each(|step| drop(group.seeded_step(step)));
    let before = group.stats();
    group.seeded_step(4);
    let after = group.stats();
    assert_eq!((after.agreements - before.agreements, after.plans), (1, before.plans));
}

#[test]
fn a_parameter_that_one_rank_has_used_is_reduced_and_one_that_none_has_waits() {
    for user in 0..4 {
        let mut group = in_nodes(&builtin("topk"), &model(&[&[8], &[8], &[8], &[8]]), 2, 2);
        let results = group.each(|rank, reducer| {
            let (mut flat, used) = ([0.0f32; 32], [rank == user, rank == user, false, false]);
            flat[..16].fill(if rank == user { 4.0 } else { 0.0 });
            reducer.reduce(Bucket::new(&[0, 1, 2, 3], &mut flat).with_used(&used)).unwrap();
            let has_state = |name| reducer.state(name, "residual").is_some();
            (flat.iter().sum::<f32>(), ["p0", "p1", "p2", "p3"].map(has_state))
        });
        for (rank, result) in results.into_iter().enumerate() {
            assert_eq!(result, (2.0, [rank % 2 == 0, rank % 2 == 1, false, false]));
        }
    }
}

#[test]
fn one_node_averages_exactly_and_says_so() {
    let mut group = in_nodes(&builtin("topk"), &model(MIXED), 1, 3);
    let inputs = group.gradients(0);
    (0..3).for_each(|_| assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "the mean"));
    let [warning] = &group.logged(0, Level::Warning)[..] else { panic!("not one warning") };
    assert_mentions(warning, &["on one node", "exactly"]);
    assert_eq!(group.stats().link_bytes, 0);
    let swaps = group.each(|_, reducer| reducer.swap(&builtin("dgc")));
    assert_mentions(same_error(swaps), &["applies momentum", "one node"]);
}

#[test]
fn a_job_whose_ranks_per_node_does_nothing_hears_of_that_once() {
    let (unchosen, chosen) = (builtin("dense"), builtin("dense").between(Between::Ranks));
    for (config, each, hints) in
        [(&unchosen, 2, 1), (&unchosen, 1, 0), (&unchosen, 4, 0), (&chosen, 2, 0)]
    {
        let settings = Settings::default().ranks_per_node(each);
        let group = Group::with_settings(config, &model(MIXED), 4, settings).unwrap();
        let said = Vec::from_iter((0..4).flat_map(|rank| group.logged(rank, Level::Warning)));
        assert_eq!(said.len(), hints);
        said.iter().for_each(|hint| assert_mentions(hint, &["between=\"nodes\""]));
    }
}

#[test]
fn a_trace_has_the_nodes_means() {
    let (mut group, folder) =
        (in_nodes(&builtin("topk"), &model(&[&[4]]), 2, 2), tempfile::tempdir().unwrap());
    let path = folder.path().join("trace.safetensors");
    group.each(|_, reducer| reducer.record(&path, 1).unwrap());
    group.step(&[1.0, 3.0, 5.0, 9.0].map(|value| vec![value; 4]));
    let means = [[2.0f32; 4], [7.0; 4]];
    assert!(std::fs::read(path).unwrap().ends_with(bytemuck::bytes_of(&means)));
}
