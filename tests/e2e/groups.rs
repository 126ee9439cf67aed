//! Buckets that are handed over together share their agreement and their small messages.

use gradhook::{Bucket, Reducer, Stats};

use crate::support::*;

const RANKS: usize = 3;
const BUCKETS: usize = 4;

/// Each bucket has a matrix and a vector.
fn four_buckets(config: &Config) -> Group {
    let shapes: [&[usize]; 8] = [&[37, 53], &[37], &[9], &[24, 30], &[64, 9], &[], &[40, 41], &[5]];
    let mut group = Group::new(config, &model(&shapes), RANKS);
    group.buckets = vec![vec![7, 6], vec![5, 4], vec![3, 2], vec![1, 0]];
    group
}

/// The agreements and messages of a step after the first four.
fn steady_counts(mut step: impl FnMut(u64) -> Stats) -> (u64, u64) {
    let [.., before, after] = [0, 1, 2, 3, 4].map(&mut step);
    (after.agreements - before.agreements, after.messages - before.messages)
}

fn counts(config: &Config) -> (u64, u64) {
    let mut group = four_buckets(config);
    steady_counts(|step| {
        group.seeded_step(step);
        group.stats()
    })
}

/// A step in which rank r has used the parameters for which `is_used(r, parameter)` holds.
fn step_with_marks(group: &mut Group, is_used: impl Fn(usize, usize) -> bool + Sync) -> Vec<f32> {
    let spans: Vec<_> = (0..group.parameters.len()).map(|index| group.span(index)).collect();
    let reduce = |rank: usize, reducer: &mut Reducer| {
        let mut gradients: Vec<_> =
            spans.iter().map(|span| vec![rank as f32; span.len()]).collect();
        let lists: Vec<_> =
            (0..spans.len()).map(|index| ([index], [is_used(rank, index)])).collect();
        let buckets = lists.iter().zip(&mut gradients);
        let buckets =
            buckets.map(|((index, used), values)| Bucket::new(index, values).with_used(used));
        reducer.reduce_all(buckets).unwrap();
        gradients.iter().map(|values| values[0]).collect()
    };
    group.each(reduce).swap_remove(RANKS - 1)
}

#[test]
fn together_they_give_the_bits_and_bytes_that_they_give_one_by_one() {
    for name in BUILTINS {
        for hold_bytes in [0, 3000, 1 << 20] {
            let config = builtin(name).hold_bytes(hold_bytes);
            let [mut together, mut apart] = [(); 2].map(|()| four_buckets(&config));
            apart.goes_one_by_one = true;
            for step in 0..6 {
                let mut inputs = together.gradients(step);
                if step == 4 {
                    inputs[1][together.span(4).start] = f32::INFINITY;
                }
                let result = together.step(&inputs);
                assert_eq!(bits(&result), bits(&apart.step(&inputs)), "{name} at step {step}");
                assert!(result[together.span(3)].iter().all(|value| value.is_finite()));
            }
            let bytes = |stats: Stats| (stats.sent_bytes, stats.received_bytes, stats.link_bytes);
            assert_eq!(bytes(together.stats()), bytes(apart.stats()), "{name}");
        }
    }
}

#[test]
fn a_steady_step_takes_one_agreement_and_a_message_for_each_round() {
    let rounds =
        [("dense", 1), ("bf16", 1), ("powersgd", 2), ("topk", 1), ("int8", 2), ("demo", 1)];
    for (name, messages) in rounds {
        assert_eq!(counts(&builtin(name)), (1, messages), "{name}");
        assert_eq!(counts(&builtin(name).hold_bytes(0)), (1, messages * BUCKETS as u64), "{name}");
    }
    assert_eq!(counts(&builtin("dgc")).0, 1);
}

#[test]
fn dgc_is_replayed_where_its_tensors_are_too_small_to_sample() {
    let replays = |config: Config| {
        let mut group = four_buckets(&config);
        let results = Vec::from_iter((0..5).map(|step| group.seeded_step(step)));
        (results, group.stats().replays)
    };
    let config = builtin("dgc").option("compress_ratio", 0.001);
    assert_eq!(replays(config.clone()), (replays(config.check_every(1)).0, 3 * BUCKETS as u64));
}

#[test]
fn a_hook_that_makes_no_promise_takes_an_agreement_for_each_group() {
    assert_eq!(counts(&misbehaving("none")), (1, 1));
    assert_eq!(counts(&misbehaving("none").hold_bytes(0)), (4, 4));
}

#[test]
fn being_able_to_fall_back_adds_one_exchange_to_a_step() {
    for hold_bytes in [0, 1 << 20] {
        let config = builtin("topk").hold_bytes(hold_bytes).on_failure(OnFailure::Dense);
        assert_eq!(counts(&config).0, 2);
    }
}

#[test]
fn unused_parameters_add_one_exchange_whichever_they_are() {
    let mut group = four_buckets(&builtin("topk").option("compress_ratio", 1));
    let counts = steady_counts(|step| {
        let [nobodys, one_ranks] = [step, step + 1].map(|index| index as usize);
        let is_used = |rank, index| index != nobodys && (index != one_ranks || rank == 1);
        let mut expected = [1.0; 8];
        expected[nobodys] = (RANKS - 1) as f32;
        assert_eq!(step_with_marks(&mut group, is_used), expected);
        group.stats()
    });
    assert_eq!(counts.0, 2);
}

#[test]
fn a_fault_in_any_bucket_is_contained() {
    let faults = [("trap", "unreachable"), ("extra_collective", "different collectives")];
    for ((fault, cause), parameter) in
        faults.into_iter().flat_map(|fault| [7, 4, 0].map(|at| (fault, at)))
    {
        for (hold_bytes, promises) in [(0, false), (0, true), (9000, true), (1 << 20, true)] {
            let config = misbehaving(fault).option("rank", 1).option("parameter", parameter);
            let config = config.option("step", 3).option("gain", 2).option("promises", promises);
            let healthy = |on_failure| {
                let mut group =
                    four_buckets(&config.clone().hold_bytes(hold_bytes).on_failure(on_failure));
                (0..3).for_each(|step| drop(group.seeded_step(step)));
                assert_eq!(group.stats().replays > 0, promises);
                group
            };
            let mut group = healthy(OnFailure::Raise);
            let inputs = group.gradients(3);
            let (outcomes, outputs) = group.try_step(&inputs);
            assert_mentions(same_error(outcomes), &["rank 1", "step 3", cause]);
            let span = group.span(parameter as usize);
            assert_eq!(outputs[0][span.clone()], inputs[0][span]);

            let mut group = healthy(OnFailure::Dense);
            for step in 3..7 {
                let inputs = group.gradients(step);
                assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, fault);
            }
        }
    }
}

#[test]
fn a_bucket_that_is_recorded_again_is_agreed_on_though_it_sends_the_same() {
    let config = misbehaving("trap").option("rank", 1).option("parameter", 2).option("gain", 2);
    let config = config.option("promises", true).option("step", 0).on_failure(OnFailure::Dense);
    let mut group = Group::new(&config.hold_bytes(0), &model(&[&[4], &[4], &[4]]), RANKS);
    for step in 0..6 {
        // Two experts of one shape share a bucket, and the second comes into use.
        let used = [step < 4, step >= 4];
        let results = group.each(|rank, reducer| {
            let (mut first, mut experts) = ([rank as f32; 4], [rank as f32; 8]);
            let first_bucket = Bucket::new(&[0], &mut first).with_used(&[true]);
            reducer
                .reduce_all([first_bucket, Bucket::new(&[1, 2], &mut experts).with_used(&used)])
                .unwrap();
            first[0]
        });
        assert_eq!(results, [if step < 4 { 2.0 } else { 1.0 }; RANKS]);
        assert_eq!(group.stats().replays > 0, step >= 2);
    }
}

#[test]
fn a_bad_index_falls_back_while_a_trace_is_recorded() {
    let config =
        misbehaving("bad_index").option("rank", 2).option("parameter", 7).option("gain", 2);
    let (mut group, folder) =
        (four_buckets(&config.on_failure(OnFailure::Dense)), tempfile::tempdir().unwrap());
    let trace = folder.path().join("trace.safetensors");
    group.each(|_, reducer| reducer.record(&trace, 1).unwrap());
    let inputs = group.gradients(0);
    assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "the step");
    assert!(trace.exists());
}

#[test]
fn a_bad_index_in_an_early_bucket_has_the_whole_step_averaged() {
    let config =
        misbehaving("bad_index").option("rank", 2).option("parameter", 7).option("gain", 2);
    for hold_bytes in [0, 1 << 20] {
        let mut group =
            four_buckets(&config.clone().hold_bytes(hold_bytes).on_failure(OnFailure::Dense));
        let inputs = group.gradients(0);
        assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "the step");
        assert_mentions(&group.logged(0, Level::Warning)[0], &["rank 2", "index out of range"]);
    }
}

#[test]
fn buckets_that_share_state_run_in_order_even_if_only_one_rank_has_it() {
    let on_one_rank = misbehaving("model_state").option("rank", 1).option("parameter", 3);
    for config in [misbehaving("model_state"), on_one_rank] {
        for promises in [false, true] {
            let config = config.clone().option("promises", promises);
            let [mut together, mut apart] = [(); 2].map(|()| four_buckets(&config));
            apart.goes_one_by_one = true;
            for step in 0..5 {
                assert_eq!(together.seeded_step(step), apart.seeded_step(step));
            }
            assert_eq!(together.stats().replays > 0, promises);
        }
    }
}

#[test]
fn different_local_work_and_reads_of_results_stay_correct_among_held_buckets() {
    let configs = [
        misbehaving("chained_collectives").option("rank", 1).option("parameter", 3),
        misbehaving("local_read").option("rank", 0).option("parameter", 4),
        misbehaving("none").option("when", "after_read"),
    ];
    for config in configs {
        let mut group = four_buckets(&config.option("promises", true));
        for step in 0..4 {
            let inputs = group.gradients(step);
            assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "the step");
        }
    }
}

#[test]
fn a_rank_with_other_buckets_is_named_even_in_a_steady_step() {
    for hold_bytes in [0, 1 << 20] {
        let config = builtin("dense").hold_bytes(hold_bytes);
        let mut group = Group::new(&config, &model(&[&[4], &[4], &[4]]), RANKS);
        let mut step = |odd_rank: Option<usize>| {
            group.each(|rank, reducer| {
                let order = if odd_rank == Some(rank) { [[0], [2], [1]] } else { [[0], [1], [2]] };
                let mut gradients = [[1f32; 4]; 3];
                let buckets = order.iter().zip(&mut gradients);
                reducer.reduce_all(buckets.map(|(index, values)| Bucket::new(index, values)))
            })
        };
        (0..3).for_each(|_| assert_eq!(step(None), [Ok(()), Ok(()), Ok(())]));
        let error = same_error(step(Some(2)));
        assert!(matches!(error, Error::Mismatch(_)), "{error:?}");
        assert_mentions(error, &["rank 2 has a bucket of `p2`", "have a bucket of `p1`"]);
    }
}
