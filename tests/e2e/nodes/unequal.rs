//! Nodes with different numbers of ranks.

use gradhook::{Between, Bucket, Reducer};

use super::{mean_residual, one_level, share};
use crate::support::*;

const CLUSTERS: [&[usize]; 5] = [&[1, 3], &[2, 3], &[2, 2, 4], &[3, 1], &[4, 1, 1]];

fn start(config: &Config, sizes: &[usize]) -> Group {
    let mut group = Group::in_nodes_of(config, &model(MIXED), sizes);
    group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
    group
}

fn is_spare(sizes: &[usize], rank: usize) -> bool {
    sizes.iter().flat_map(|&size| 0..size).nth(rank).unwrap() >= *sizes.iter().min().unwrap()
}

/// What the hook is to get from each node.
fn weighted_means(inputs: &[Vec<f32>], sizes: &[usize]) -> Vec<Vec<f32>> {
    let (mean_size, mut ranks) = (inputs.len() as f64 / sizes.len() as f64, inputs.iter());
    let of_node = |&size: &usize| {
        let mut sum = vec![0.0; inputs[0].len()];
        ranks.by_ref().take(size).for_each(|input| add(&mut sum, input));
        sum.into_iter().map(|sum| (sum / mean_size) as f32).collect()
    };
    sizes.iter().map(of_node).collect()
}

/// They are exact in f32 once divided by 2, 2.5 or 3, so a hook's choices can't turn on rounding.
fn coarse(group: &Group, seed: u64) -> Vec<Vec<f32>> {
    let round = |value: &f32| (value * 256.0).round() * 15.0 / 4096.0;
    group.gradients(seed).iter().map(|own| own.iter().map(round).collect()).collect()
}

#[test]
fn dense_is_the_mean_over_ranks_in_each_dtype_under_a_loss_scale_and_with_exclusions() {
    for sizes in CLUSTERS {
        for (dtype, hold_bytes) in FLOATS.into_iter().zip([0, 1000, 1 << 20]) {
            let config = builtin("dense").exclude("p2").hold_bytes(hold_bytes);
            let mut group = Group::in_nodes_of(&config, &model_of(dtype, MIXED), sizes);
            group.buckets = vec![vec![5], vec![3, 4], vec![2, 1, 0]];
            group.loss_scale = Some(8.0);
            for step in 0..5 {
                group.goes_one_by_one = step == 4;
                let (inputs, case) = (group.gradients(step), format!("{dtype} on {sizes:?}"));
                assert_close(&group.step(&inputs), &mean(&inputs), 2.0 * epsilon(dtype), &case);
            }
        }
    }
}

#[test]
fn a_last_node_may_be_smaller_and_a_nodes_ranks_need_not_be_in_a_row() {
    let counted = vec![Settings::default().ranks_per_node(3); 5];
    let named = [7, 2, 7, 2, 7].map(|node| Settings::default().node(node));
    for (settings, spare) in [(&counted[..], 2), (&named, 4)] {
        let config = builtin("dense").between(Between::Nodes);
        let mut group = Group::placed(&config, &model(MIXED), settings).unwrap();
        let inputs = group.gradients(0);
        assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "the mean");
        assert!((0..5).all(|rank| share(&mut group, rank).is_empty() == (rank == spare)));
    }
    let unchosen = Group::placed(&builtin("dense"), &model(MIXED), &named).unwrap();
    assert_mentions(unchosen.logged(0, Level::Warning).concat(), &["Settings::node does nothing"]);
}

#[test]
fn each_builtin_gives_what_it_makes_of_the_nodes_weighted_means() {
    let clusters: [&[usize]; 3] = [&[1, 3], &[3, 2], &[2, 2, 5]];
    for (hook, sizes) in BUILTINS.into_iter().flat_map(|hook| clusters.map(|sizes| (hook, sizes))) {
        let mut group = start(&builtin(hook), sizes);
        let shares = (0..*sizes.iter().min().unwrap()).map(|rank| share(&mut group, rank));
        let shares = Vec::from_iter(shares);
        assert_eq!(shares.concat().len(), MIXED.len());
        let mut references = Vec::from_iter(
            shares.iter().map(|share| one_level(&builtin(hook), &group, share, sizes.len())),
        );
        let case = format!("{hook} on {sizes:?}");
        for step in 0..5 {
            let inputs = coarse(&group, step);
            let (result, means) = (group.step(&inputs), weighted_means(&inputs, sizes));
            for (share, reference) in shares.iter().zip(&mut references) {
                let places = || share.iter().flat_map(|&index| group.span(index));
                let of_node = |mean: &Vec<f32>| places().map(|at| mean[at]).collect();
                let expected = reference.step(&Vec::from_iter(means.iter().map(of_node)));
                assert_eq!(Vec::from_iter(places().map(|at| result[at])), expected, "{case}");
            }
        }
        assert_eq!(group.stats().link_bytes, references[0].stats().link_bytes, "{case}");
        for rank in (0..group.ranks.len()).filter(|&rank| is_spare(sizes, rank)) {
            let own = group.ranks[rank].stats();
            assert_eq!((own.steps, own.dense_bytes, own.link_bytes), (5, 0, 0), "{case}");
            assert!(own.intra_node_bytes > 0 && group.logged(rank, Level::Warning).is_empty());
        }
    }
}

#[test]
fn a_steady_step_takes_one_agreement_between_nodes() {
    let mut group = start(&builtin("powersgd"), &[1, 3]);
    (0..4).for_each(|step| drop(group.seeded_step(step)));
    let before = group.stats();
    group.seeded_step(4);
    assert_eq!(group.stats().agreements - before.agreements, 1);
}

/// The node of three has a weight of 1.5.
#[test]
fn half_precision_overflows_only_where_a_nodes_weighted_mean_does() {
    let mut group = Group::in_nodes_of(&builtin("dense"), &model_of(DType::F16, &[&[4]]), &[1, 3]);
    assert_eq!(group.step(&vec![vec![40_960.0; 4]; 4]), [40_960.0; 4]);
    let (outcomes, outputs) = group.try_step(&vec![vec![49_152.0; 4]; 4]);
    assert!(outcomes.iter().all(Result::is_ok) && outputs.concat().iter().all(|it| it.is_nan()));
}

#[test]
fn all_ranks_have_the_layers_of_each_rule() {
    let rule = Rule::matching(["p0"]).hook("quantize");
    let config = builtin("powersgd").rule(rule).exclude("p2").measure_every(1).check_every(1);
    let (mut group, mut flat) = (start(&config, &[3, 1]), Group::new(&config, &model(MIXED), 2));
    flat.buckets = group.buckets.clone();
    for step in 0..3 {
        let inputs = coarse(&group, step);
        assert_eq!(group.step(&inputs), flat.step(&weighted_means(&inputs, &[3, 1])));
        let expected = flat.ranks[0].layers();
        assert_eq!(expected.len(), MIXED.len());
        group.ranks.iter().for_each(|rank| assert_eq!(rank.layers(), expected));
    }
}

#[test]
fn a_parameter_that_one_rank_has_used_is_reduced_and_one_that_none_has_waits() {
    for user in 0..4 {
        let mut group = Group::in_nodes_of(&builtin("topk"), &model(&[&[8], &[8]]), &[1, 3]);
        let results = group.each(|rank, reducer| {
            let (mut flat, used) = ([0.0f32; 16], [rank == user, false]);
            flat[..8].fill(if rank == user { 4.0 } else { 0.0 });
            reducer.reduce(Bucket::new(&[0, 1], &mut flat).with_used(&used)).unwrap();
            let has_state = |name| reducer.state(name, "residual").is_some();
            (flat.iter().sum::<f32>(), ["p0", "p1"].map(has_state))
        });
        for (rank, result) in results.into_iter().enumerate() {
            assert_eq!(result, (1.0, [rank < 2, false]));
        }
    }
}

#[test]
fn a_trace_has_the_nodes_weighted_means() {
    let mut group = Group::in_nodes_of(&builtin("topk"), &model(&[&[4]]), &[3, 1]);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.safetensors");
    group.each(|_, reducer| reducer.record(&path, 1).unwrap());
    group.step(&[1.0, 3.0, 6.0, 8.0].map(|value| vec![value; 4]));
    let means = [[5.0f32; 4], [4.0; 4]];
    assert!(std::fs::read(path).unwrap().ends_with(bytemuck::bytes_of(&means)));
}

#[test]
fn a_hooks_fault_in_any_node_gives_all_ranks_one_error_or_the_exact_mean() {
    for (sizes, node) in CLUSTERS.into_iter().flat_map(|sizes| [(sizes, 0), (sizes, 1)]) {
        let faulty = |fault| misbehaving(fault).option("rank", node).option("step", 2);
        let mut group = start(&faulty("trap"), sizes);
        (0..2).for_each(|step| drop(group.seeded_step(step)));
        assert_mentions(same_error(group.try_step(&group.gradients(2)).0), &["at step 2"]);

        for fault in ["trap", "bad_index", "extra_collective", "drift"] {
            let config = faulty(fault).option("gain", 2).on_failure(OnFailure::Dense);
            let mut group = start(&config.check_every(1), sizes);
            for step in 0..4 {
                let (inputs, case) = (group.gradients(step), format!("{fault} on {sizes:?}"));
                let expected = mean(&scaled(&inputs, if step < 2 { 2.0 } else { 1.0 }));
                assert_close(&group.step(&inputs), &expected, 1e-6, &case);
            }
        }
    }
}

#[test]
fn a_refusal_by_some_ranks_fails_all_and_one_by_all_fails_none() {
    let reduce = |reducer: &mut Reducer, is_wrong: bool| {
        reducer.reduce(Bucket::new(&[0], &mut vec![1f32; 4 + usize::from(is_wrong)]))
    };
    for sizes in [[1, 3], [3, 2]] {
        let ranks = sizes.iter().sum::<usize>();
        // Each bit stands for a rank that refuses.
        for wrong in 1..(1 << ranks) - 1 {
            let mut group = Group::in_nodes_of(&builtin("topk"), &model(&[&[4]]), &sizes);
            let by_all = same_error(group.each(|_, reducer| reduce(reducer, true)));
            assert_mentions(by_all, &["5 elements"]);
            group.seeded_step(0);
            let by_some = group.each(|rank, reducer| reduce(reducer, wrong >> rank & 1 == 1));
            assert_mentions(same_error(by_some), &["5 elements"]);
            assert!(group.ranks.iter_mut().all(|reducer| reducer.snapshot().is_err()));
        }
    }
}

#[test]
fn a_rank_that_leaves_or_is_out_of_step_fails_all_the_others() {
    for odd in 0..4 {
        let mut group = start(&builtin("dgc"), &[1, 3]);
        group.seeded_step(0);
        group.ranks.remove(odd);
        for outcome in group.try_step(&group.gradients(1)).0 {
            assert_mentions(outcome.unwrap_err(), &[&format!("rank {odd} left")]);
        }

        let mut group = Group::in_nodes_of(&builtin("topk"), &model(&[&[4]]), &[1, 3]);
        let outcomes = group.each(|rank, reducer| match rank == odd {
            true => reducer.synchronize(),
            false => reducer.reduce(Bucket::new(&[0], &mut [1f32; 4])),
        });
        assert_mentions(same_error(outcomes), &[&format!("rank {odd} has no bucket")]);
    }
}

#[test]
fn a_resume_in_the_same_nodes_goes_on_bit_for_bit() {
    for (hook, sizes) in BUILTINS.into_iter().zip(CLUSTERS.into_iter().cycle()) {
        let [mut first, mut second] = [(); 2].map(|()| start(&builtin(hook), sizes));
        let folder = tempfile::tempdir().unwrap();
        (0..3).for_each(|step| drop(first.seeded_step(step)));
        first.each(|_, reducer| reducer.save(folder.path()).unwrap());
        second.each(|_, reducer| reducer.load(folder.path()).unwrap());
        for step in 3..6 {
            assert_eq!(first.seeded_step(step), second.seeded_step(step), "{hook} on {sizes:?}");
        }
    }
}

#[test]
fn spares_come_go_and_lose_their_state_at_no_cost() {
    let config = builtin("powersgd-batched");
    let mut saved = start(&config, &[2, 3]);
    saved.seeded_step(0);
    let states = saved.each(|_, reducer| reducer.snapshot().unwrap());
    let owed = mean_residual(&mut saved, 2);
    for sizes in [[2, 3], [2, 2], [4, 2]] {
        let mut group = start(&config, &sizes);
        group.each(|_, reducer| reducer.restore(&states[..4]).unwrap());
        assert_close(&mean_residual(&mut group, 2), &owed, 1e-6, "the residual");
        group.seeded_step(1);
        (0..group.ranks.len())
            .for_each(|rank| assert_eq!(group.logged(rank, Level::Warning), [""; 0]));
    }
}

#[test]
fn the_mean_residual_passes_through_other_layouts_and_a_swap() {
    let layouts: [&[usize]; 7] = [&[1; 4], &[1, 3], &[2, 2], &[2, 2, 4], &[3, 2], &[1; 5], &[2, 3]];
    for hook in ["powersgd", "powersgd-batched", "dgc", "int8"] {
        let (config, folder) = (without_momentum(hook), tempfile::tempdir().unwrap());
        let mut owed = Vec::new();
        for sizes in layouts {
            let mut group = start(&config, sizes);
            if !owed.is_empty() {
                group.each(|_, reducer| reducer.load(folder.path()).unwrap());
                assert_close(&mean_residual(&mut group, sizes.len()), &owed, 1e-5, hook);
            }
            group.seeded_step(sizes.len() as u64);
            group.each(|_, reducer| reducer.save(folder.path()).unwrap());
            owed = mean_residual(&mut group, sizes.len());
            group.each(|_, reducer| reducer.swap_spread_over(&builtin("dense"), 1).unwrap());
            assert_close(&group.step(&scaled(&group.gradients(0), 0.0)), &owed, 1e-5, hook);
        }
    }
}
