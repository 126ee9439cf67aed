//! A non-finite value on one rank voids the bucket on all, whatever message carries the news.

use super::packing::messages;
use crate::conformance::harness::{Dice, FLOATS, Tensor, Twin, cases_on_ranks, of, pairs};
use crate::message::Pattern;
use crate::plan::Kind;
use crate::{DType, Operator};

const RANKS: usize = 3;
const LEN: usize = 37;
const SUM: Pattern = Pattern::AllReduce(Operator::Sum);
const MAX: Pattern = Pattern::AllReduce(Operator::Max);

#[derive(Clone, Copy, Debug)]
enum Carrier {
    InBucket,
    Staged(Pattern, DType),
    /// The bucket's only collective has run before a read.
    AlreadySent,
    Nothing,
}

/// Each with the number of messages in the last plan.
const CARRIERS: [(Carrier, usize); 11] = [
    (Carrier::InBucket, 1),
    (Carrier::Staged(SUM, DType::F32), 1),
    (Carrier::Staged(SUM, DType::BF16), 1),
    (Carrier::Staged(SUM, DType::I32), 1),
    (Carrier::Staged(SUM, DType::U8), 2),
    (Carrier::Staged(MAX, DType::F16), 1),
    (Carrier::Staged(Pattern::AllGather, DType::F32), 1),
    (Carrier::Staged(Pattern::AllToAll, DType::I64), 1),
    (Carrier::Staged(Pattern::Broadcast { root: 0 }, DType::F32), 2),
    (Carrier::AlreadySent, 1),
    (Carrier::Nothing, 1),
];

struct Bucket {
    input: Tensor,
    output: Tensor,
    /// The second gradient's. No op loads its input.
    other_output: Tensor,
    per_rank: Tensor,
    shared: Tensor,
}

impl Bucket {
    /// `bad` is a rank, a place in its bucket, and the value there.
    fn new(twin: &mut Twin, dice: &mut Dice, bad: Option<(usize, usize, f64)>) -> Self {
        let (dtype, loss_scale) = dice.in_turn(&pairs(&FLOATS, &[None, Some(8.0)]));
        twin.begin(loss_scale);
        let mut places = (0..2 * LEN).cycle();
        let value = |rank| match (bad, places.next()) {
            (Some((bad_rank, at, value)), place) if (bad_rank, Some(at)) == (rank, place) => value,
            _ => 1.0,
        };
        let mut gradients = twin.gradients(dtype, &[&[LEN], &[LEN]], value);
        let ([_, other_output], [input, output]) = (gradients.remove(1), gradients.remove(0));
        let [per_rank, shared] = [Kind::PerRankState, Kind::SharedState]
            .map(|kind| twin.state(kind, DType::F32, &[LEN], |_| 1.0));
        twin.assign(&per_rank, of(&per_rank) + &input);
        twin.assign(&shared, of(&shared) + 1.0);
        Self { input, output, other_output, per_rank, shared }
    }

    fn send(&self, twin: &mut Twin, carrier: Carrier) {
        twin.assign(&self.other_output, 1.0);
        match carrier {
            Carrier::InBucket => twin.sum_over_ranks(&self.output),
            Carrier::Staged(pattern, dtype) => {
                let source = twin.constant(dtype, &[RANKS], &[1.0]);
                let target = match pattern {
                    Pattern::AllGather => twin.scratch(dtype, &[RANKS, RANKS]),
                    _ => source.clone(),
                };
                twin.collective(pattern, &target, &source);
            }
            Carrier::AlreadySent => {
                let scratch = twin.scratch(DType::F32, &[]);
                twin.sum_over_ranks(&scratch);
                twin.check(&scratch);
            }
            Carrier::Nothing => {}
        }
    }

    fn finish_void(&self, twin: &mut Twin) {
        twin.rig.run(true).unwrap();
        for output in [&self.output, &self.other_output] {
            assert!(twin.contents(output).iter().all(|value| value.is_nan()));
        }
    }
}

fn finite_bucket_is_kept(twin: &mut Twin, dice: &mut Dice) {
    let (bucket, (carrier, count)) = (Bucket::new(twin, dice, None), dice.in_turn(&CARRIERS));
    twin.assign(&bucket.output, &bucket.input);
    bucket.send(twin, carrier);
    assert_eq!(messages(twin.finish()).len(), count, "{carrier:?}");
}

#[test]
fn a_bad_input_voids_every_ranks_bucket_and_counts_as_zero_in_state() {
    cases_on_ranks(RANKS, 44, |twin, dice| {
        let values = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
        let ((carrier, _), value) = dice.in_turn(&pairs(&CARRIERS, &values));
        let bad = (dice.size(0..=RANKS - 1), dice.size(0..=2 * LEN - 1), value);
        let bucket = Bucket::new(twin, dice, Some(bad));
        twin.assign(&bucket.output, &bucket.input);
        bucket.send(twin, carrier);
        bucket.finish_void(twin);
        for state in [&bucket.per_rank, &bucket.shared] {
            assert_eq!(twin.contents(state), twin.expected(state));
        }
        finite_bucket_is_kept(twin, dice);
    });
}

#[test]
fn an_overflow_voids_every_ranks_bucket_and_clears_the_state_that_was_written() {
    cases_on_ranks(RANKS, 33, |twin, dice| {
        let bucket = Bucket::new(twin, dice, None);
        let untouched = twin.state(Kind::PerRankState, DType::F32, &[2], |_| 5.0);
        twin.assign(&bucket.output, &bucket.input);
        let victims = [&bucket.output, &bucket.per_rank, &bucket.shared];
        let ((carrier, _), victim) = dice.in_turn(&pairs(&CARRIERS, &victims));
        let element = victim.slice(0, dice.size(0..=LEN - 1), 1, 1);
        let overflow = of(&element) * dice.in_turn(&[1e30, -1e30]) * 1e30;
        twin.only_on(dice.size(0..=RANKS - 1), |twin| twin.assign(&element, overflow));
        bucket.send(twin, carrier);
        bucket.finish_void(twin);
        for state in [&bucket.per_rank, &bucket.shared] {
            assert_eq!(twin.contents(state), [0.0; LEN]);
        }
        assert_eq!(twin.contents(&untouched), [5.0; 2]);
        finite_bucket_is_kept(twin, dice);
    });
}

#[test]
fn a_sum_that_overflows_in_the_message_leaves_no_trace_in_state() {
    cases_on_ranks(RANKS, 6, |twin, dice| {
        let bucket = Bucket::new(twin, dice, None);
        let sum = match dice.in_turn(&[true, false]) {
            true => bucket.shared.clone(),
            false => twin.scratch(DType::F32, &[LEN]),
        };
        twin.assign(&sum, 2e38);
        twin.sum_over_ranks(&sum);
        twin.assign(&bucket.output, &sum);
        twin.assign(&bucket.per_rank, of(&bucket.per_rank) - &sum);
        bucket.finish_void(twin);
        for state in [&bucket.per_rank, &bucket.shared] {
            assert_eq!(twin.contents(state), [0.0; LEN]);
        }
    });
}

#[test]
fn a_bad_input_is_found_even_if_it_is_first_loaded_after_the_last_message() {
    cases_on_ranks(RANKS, 3, |twin, dice| {
        let bad_rank = dice.in_turn(&[0, 1, 2]);
        let value = |rank| if rank == bad_rank { f64::NAN } else { 1.0 };
        let [input, output] = twin.gradients(DType::F32, &[&[LEN]], value).remove(0);
        let factor = twin.constant(DType::F32, &[], &[1.0]);
        twin.sum_over_ranks(&factor);
        twin.assign(&output, of(&input) * &factor);
        twin.rig.run(true).unwrap();
        assert!(twin.contents(&output).iter().all(|value| value.is_nan()));
    });
}
