use gradhook::{Between, Bucket, Reducer, bucket_ranges};

use super::{in_nodes, mean_residual};
use crate::support::*;

#[test]
fn a_rank_has_little_more_than_its_share_of_the_state() {
    let model = parameters_in(&vectors("resnet50.json")["parameters"]);
    let state_bytes = |_, reducer: &mut Reducer| {
        for range in bucket_ranges(&model, 25 << 20) {
            let mut flat = vec![0f32; model[range.clone()].iter().map(Parameter::numel).sum()];
            reducer.reduce(Bucket::new(&Vec::from_iter(range), &mut flat)).unwrap();
        }
        let (_, tensors) = reducer.snapshot().unwrap().into_parts();
        tensors.values().map(|tensor| tensor.bytes.len() as f64).sum::<f64>()
    };
    let whole = Group::new(&builtin("powersgd"), &model, 1).each(state_bytes)[0];
    for each in [2, 8] {
        let all = in_nodes(&builtin("powersgd"), &model, 2, each).each(state_bytes);
        let largest = all.into_iter().fold(0.0, f64::max) / whole * each as f64;
        println!(
            "with {each} ranks in a node, the most state is {largest:.3} / {each} of the whole"
        );
        assert!((1.0..=1.25).contains(&largest));
    }
}

#[test]
fn a_resume_in_the_same_nodes_goes_on_bit_for_bit() {
    for hook in ["powersgd-batched", "powersgd-adaptive", "dgc", "int8"] {
        let [mut first, mut second] =
            [(); 2].map(|()| in_nodes(&builtin(hook), &model(MIXED), 2, 2));
        let folder = tempfile::tempdir().unwrap();
        (0..3).for_each(|step| drop(first.seeded_step(step)));
        first.each(|_, reducer| reducer.save(folder.path()).unwrap());
        second.each(|_, reducer| reducer.load(folder.path()).unwrap());
        (3..6).for_each(|step| {
            assert_eq!(first.seeded_step(step), second.seeded_step(step), "{hook}")
        });
    }
}

#[test]
fn the_mean_residual_passes_through_other_nodes_one_level_swaps_and_one_node() {
    for hook in ["powersgd", "powersgd-batched", "dgc", "int8"] {
        let (config, folder) = (without_momentum(hook), tempfile::tempdir().unwrap());
        let mut owed = Vec::new();
        for (nodes, each) in [(2, 2), (3, 2), (2, 3), (6, 1), (2, 2)] {
            let mut group = in_nodes(&config, &model(MIXED), nodes, each);
            if !owed.is_empty() {
                group.each(|_, reducer| reducer.load(folder.path()).unwrap());
                assert_close(&mean_residual(&mut group, nodes), &owed, 1e-5, hook);
            }
            group.seeded_step(each as u64);
            group.each(|_, reducer| reducer.save(folder.path()).unwrap());
            owed = mean_residual(&mut group, nodes);
        }
        let [mut one_node, mut swapped] =
            [1, 2].map(|nodes| in_nodes(&builtin("topk"), &model(MIXED), nodes, 2));
        for group in [&mut one_node, &mut swapped] {
            group.each(|_, reducer| reducer.load(folder.path()).unwrap());
            group.each(|_, reducer| reducer.swap_spread_over(&builtin("dense"), 1).unwrap());
            assert_close(&group.step(&scaled(&group.gradients(0), 0.0)), &owed, 1e-5, hook);
        }
    }
}

#[test]
fn a_swap_that_fails_on_one_rank_or_would_change_the_levels_leaves_the_old_hook() {
    let mut group = in_nodes(&builtin("topk"), &model(MIXED), 2, 2);
    let swaps = group
        .each(|rank, reducer| reducer.swap(&builtin(if rank == 3 { "none" } else { "dense" })));
    assert_mentions(same_error(swaps), &["on rank 3"]);
    let swaps = group.each(|_, reducer| reducer.swap(&builtin("dense").between(Between::Ranks)));
    assert_mentions(same_error(swaps), &["compresses between nodes, which a swap can't change"]);
    assert!(group.seeded_step(0).contains(&0.0));
}

#[test]
fn a_lone_node_pays_out_the_mean_of_as_many_ranks_under_the_same_hook() {
    for hook in ["powersgd", "powersgd-quantized", "topk"] {
        for (nodes, each) in [(4, 1), (2, 2)] {
            let mut saved = in_nodes(&builtin(hook), &model(MIXED), nodes, each);
            saved.seeded_step(0);
            let owed = mean_residual(&mut saved, nodes);
            let states = saved.each(|_, reducer| reducer.snapshot().unwrap());
            let mut lone = in_nodes(&builtin(hook), &model(MIXED), 1, 4);
            lone.each(|rank, reducer| reducer.restore(&states[rank..=rank]).unwrap());
            let (zeros, mut paid) = (scaled(&lone.gradients(0), 0.0), vec![0.0; owed.len()]);
            for step in 0.. {
                add(&mut paid, &lone.step(&zeros));
                if lone.residuals().iter().flatten().all(|&value| value == 0.0) {
                    break;
                }
                assert!(step < 1000, "{hook}: the residual is never paid out");
            }
            assert_close(&paid, &owed, 1e-5, hook);
        }
    }
}

#[test]
fn a_lone_node_compares_its_results_after_a_load() {
    let mut saved = Group::new(&builtin("topk"), &model(MIXED), 2);
    saved.seeded_step(0);
    let states = saved.each(|_, reducer| reducer.snapshot().unwrap());
    let mut lone = in_nodes(&builtin("topk"), &model(MIXED), 1, 2);
    // Each rank has a copy of all states, and the copies differ.
    lone.each(|rank, reducer| {
        let (header, mut tensors) = states[0].clone().into_parts();
        tensors.get_mut("p0/residual").unwrap().bytes[..4]
            .copy_from_slice(&(rank as f32).to_le_bytes());
        let first = gradhook::Snapshot::from_parts(&header, tensors).unwrap();
        reducer.restore(&[first, states[1].clone()]).unwrap();
    });
    let error = same_error(lone.try_step(&lone.gradients(1)).0);
    assert_mentions(error, &["gave rank 0 another result than rank 1 at step 1"]);
}

#[test]
fn shared_state_is_lost_only_with_all_ranks_that_had_its_share() {
    let config = builtin("powersgd").option("use_error_feedback", false);
    let mut saved = in_nodes(&config, &model(MIXED), 2, 2);
    saved.seeded_step(0);
    let states = saved.each(|_, reducer| reducer.snapshot().unwrap());
    for (left, warnings) in [(&states[1..3], 0), (&states[..1], 1)] {
        let mut group = in_nodes(&config, &model(MIXED), 2, 2);
        group.each(|_, reducer| reducer.restore(left).unwrap());
        assert_eq!(group.logged(3, Level::Warning).len(), warnings);
        group.seeded_step(1);
    }
}

#[test]
fn a_lost_rank_gets_its_shares_common_state_from_a_peer_if_one_is_left() {
    let start = || in_nodes(&builtin("powersgd-quantized"), &model(MIXED), 2, 2);
    let mut saved = start();
    saved.seeded_step(0);
    let states = saved.each(|_, reducer| reducer.snapshot().unwrap());
    let qs =
        |group: &mut Group| group.each(|_, rank| ["p0", "p5"].map(|name| rank.state(name, "q")));
    for (survivors, has_all_shares) in [([2, 3], true), ([0, 2], false)] {
        let mut group = start();
        group.each(|rank, reducer| {
            reducer.restore(&states[rank..rank + usize::from(survivors.contains(&rank))]).unwrap()
        });
        let (mut expected_qs, mut expected) = (qs(&mut saved), saved.residuals());
        for rank in (0..4).filter(|rank| !survivors.contains(rank)) {
            expected[rank].fill(0.0);
            if !has_all_shares {
                expected_qs[rank] = [None, None];
            }
        }
        assert!(qs(&mut group) == expected_qs && group.residuals() == expected);
        (1..4).for_each(|step| drop(group.seeded_step(step)));
        assert!(group.ranks.iter().all(|rank| rank.stats().steps == 4));
    }
}
