use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::schedule::schedule;
use super::{Buffers, Op, Recorder, Token};
use crate::DType;
use crate::limits::Meter;
use crate::message::{Operator, Pattern};

/// Mostly on short slices, so that a long read finds enough stretches to merge.
fn random_program(seed: u64) -> (Vec<Op>, Buffers) {
    const LEN: usize = 400;
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut recorder = Recorder::new(Meter::unlimited());
    let tensors = [(); 2].map(|()| recorder.scratch(DType::F32, &[LEN]).unwrap());
    for _ in 0..600 {
        let is_long = random.random_ratio(1, 80);
        let len = random.random_range(if is_long { LEN / 2..=LEN } else { 1..=3 });
        let [target, source] = [(); 2].map(|()| {
            let start = random.random_range(0..=LEN - len);
            tensors[random.random_range(0..2)].slice(0, start, len, 1).unwrap()
        });
        let sum = Pattern::AllReduce(Operator::Sum);
        match random.random_range(0..8) {
            0 => recorder.collective(sum, target.clone(), target, 2),
            2.. if is_long => recorder.evaluate(vec![Token::Tensor(source)]).map(drop),
            _ => recorder.assign(target, vec![Token::Tensor(source)]),
        }
        .unwrap();
    }
    (recorder.take_final().ops, recorder.buffers)
}

fn conflict(first: &Op, second: &Op, buffers: &Buffers) -> bool {
    let mut found = false;
    first.visit(|a, a_use| {
        second
            .visit(|b, b_use| found |= (a_use.writes || b_use.writes) && buffers.may_overlap(a, b))
    });
    found
}

#[test]
fn ops_that_conflict_keep_their_order_by_wave_and_by_place() {
    for seed in 0..40 {
        let (ops, buffers) = random_program(seed);
        // Each op's round, then its wave and its place there.
        let mut times = vec![(0, 0, 0); ops.len()];
        for (number, round) in schedule(&ops, &buffers, false).iter().enumerate() {
            for (place, pass) in round.passes.iter().enumerate() {
                pass.ops.iter().for_each(|&op| times[op] = (number, pass.wave, place));
            }
            round.collectives.iter().for_each(|&op| times[op] = (number, u32::MAX, usize::MAX));
        }
        for (first, second) in (0..ops.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let (a, b) = (times[first], times[second]);
            let is_fused = a == b && a.1 != u32::MAX;
            let is_before = a.0 < b.0 || a.0 == b.0 && a.1 < b.1 && a.2 < b.2;
            assert!(
                is_fused || is_before || !conflict(&ops[first], &ops[second], &buffers),
                "seed {seed}: op {first} is at {a:?}, and op {second} at {b:?}"
            );
        }
    }
}
