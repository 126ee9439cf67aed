//! Large outputs, which the CPU stores around its cache in whole lines, wherever they start.

use crate::DType;
use crate::conformance::harness::{Dice, Tensor, Twin, cases, of};
use crate::plan::{Binary, Kind};

/// Elements before an output in its bucket. Three of these start within a cache line.
const OFFSETS: [usize; 4] = [16, 1, 8, 15];

/// An output between two others, which no store may reach.
fn output_between_others(twin: &mut Twin, dice: &Dice, shape: &[usize]) -> Tensor {
    let gradients = twin.gradients(DType::F32, &[&[dice.in_turn(&OFFSETS)], shape, &[20]], |_| 1.0);
    twin.assign(&gradients[0][1], 7.0);
    twin.assign(&gradients[2][1], 7.0);
    gradients[1][1].clone()
}

#[test]
fn a_formula_fills_a_large_output_at_any_offset() {
    cases(4, |twin, dice| {
        twin.begin(dice.in_turn(&[None, Some(8.0), None]));
        let shape = dice.in_turn(&[[128, 512], [131, 517], [1, 65_537]]);
        let output = output_between_others(twin, dice, &shape);
        let codes = twin.state(Kind::PerRankState, DType::I8, &shape, |_| dice.integer(127));
        let scales = twin.state(Kind::PerRankState, DType::F32, &[shape[0], 1], |_| dice.real());
        twin.assign(&output, of(&codes) * &scales / 3.0);
        twin.finish();
    });
}

#[test]
fn an_overflow_anywhere_in_a_large_output_voids_the_bucket() {
    const LEN: usize = 66_000;
    cases(4, |twin, dice| {
        let output = output_between_others(twin, dice, &[LEN]);
        let (place, mut places) = (dice.in_turn(&[0, 1023, LEN - 1]), 0..);
        let value = |_| if places.next() == Some(place) { 1e30 } else { 1.0 };
        let source = twin.state(Kind::PerRankState, DType::F32, &[LEN], value);
        twin.assign(&output, of(&source).binary(Binary::Max, 0.0) * 1e30);
        twin.rig.run(true).unwrap();
        assert!(twin.contents(&output).iter().all(|value| value.is_nan()));
    });
}

#[test]
fn a_low_rank_update_fills_a_large_output_at_any_offset() {
    cases(4, |twin, dice| {
        let [n, k, m] = dice.in_turn(&[[127, 4, 528], [130, 1, 512], [127, 9, 528]]);
        let output = output_between_others(twin, dice, &[n, m]);
        let [p, q, residual] = [[n, k], [m, k], [n, m]]
            .map(|shape| twin.state(Kind::PerRankState, DType::F32, &shape, |_| dice.integer(9)));
        twin.assign(&output, of(&p).matmul(&q.transpose()));
        twin.assign(&residual, of(&residual) - &output);
        twin.finish();
    });
}
