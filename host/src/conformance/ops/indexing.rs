use crate::conformance::harness::{
    Dice, INDEXES, LENGTHS, Tensor, Twin, cases, cases_on_ranks, of, once, pairs,
};
use crate::{DType, Error};

/// The shape of some rows, and indices into them with duplicates and -1.
fn rows_and_indices(twin: &mut Twin, dice: &mut Dice) -> (Vec<usize>, Tensor) {
    let (count, batch, length) = (dice.in_turn(&LENGTHS), dice.batch(), dice.length().max(1));
    let (dtype, shape) = (dice.in_turn(&INDEXES), [&batch[..], &[count]].concat());
    let indices = dice.filled(twin, dtype, &shape, |dice| dice.size(0..=length) as f64 - 1.0);
    ([&batch[..], &[length]].concat(), indices)
}

#[test]
fn gather_picks_and_casts() {
    cases(140, |twin, dice| {
        let (shape, indices) = rows_and_indices(twin, dice);
        let (from, to) = (dice.in_turn(&DType::ALL), dice.pick(&DType::ALL));
        let source = dice.filled(twin, from, &shape, Dice::any_value);
        let target = dice.filled(twin, to, &indices.shape, |_| 9.0);
        twin.gather(&target, &source, &indices);
        twin.check_all();
        assert!(!twin.rig.lane.backend.take_bad_index(true));
    });
}

#[test]
fn gather_casts_every_dtype_to_every_other() {
    cases(DType::ALL.len() as u64, |twin, dice| {
        let source = dice.filled(twin, dice.in_turn(&DType::ALL), &[70], Dice::any_value);
        let indices = dice.filled(twin, DType::I32, &[90], |dice| dice.size(0..=69) as f64);
        for dtype in DType::ALL {
            let target = twin.scratch(dtype, &indices.shape);
            twin.gather(&target, &source, &indices);
        }
        twin.check_all();
    });
}

#[test]
fn scatter_sets_and_adds_in_order() {
    cases(210, |twin, dice| {
        let (shape, indices) = rows_and_indices(twin, dice);
        let (dtype, add) = dice.in_turn(&pairs(&DType::ALL, &[false, true]));
        let value = |dice: &mut Dice| dice.real() * 40.0;
        let target = match dice.one_in(3) {
            true => dice.view(twin, dtype, &shape),
            false => dice.filled(twin, dtype, &shape, value),
        };
        let values = dice.smaller(&indices.shape);
        let values = dice.filled(twin, DType::F32, &values, value);
        twin.scatter(&target, &indices, of(&values) * 0.5, add);
        twin.check_all();
        assert!(!twin.rig.lane.backend.take_bad_index(true));
    });
}

#[test]
fn scatter_does_not_round_or_saturate_between_terms() {
    once(|twin, _| {
        for dtype in [DType::F16, DType::BF16] {
            let (target, indices) = (twin.scratch(dtype, &[1]), twin.scratch(DType::I32, &[4096]));
            twin.scatter(&target, &indices, 1.0.into(), true);
            assert_eq!(twin.read(&target), [4096.0], "{dtype}");
        }
        let (target, indices) = (twin.scratch(DType::I8, &[1]), twin.scratch(DType::I32, &[3]));
        let values = twin.constant(DType::I8, &[3], &[100.0, 100.0, -100.0]);
        twin.scatter(&target, &indices, of(&values), true);
        assert_eq!(twin.read(&target), [100.0]);
    });
}

#[test]
fn indices_may_be_their_own_source_and_target() {
    cases(4, |twin, dice| {
        let order: Vec<f64> = dice.order(50).into_iter().map(|at| at as f64).collect();
        let order = twin.constant(dice.in_turn(&INDEXES), &[50], &order);
        twin.gather(&order, &order, &order);
        twin.scatter(&order, &order, of(&order) + 1.0, false);
        twin.check_all();
    });
}

#[test]
fn only_minus_one_gathers_from_empty_rows() {
    cases(2, |twin, dice| {
        let (source, index) = (twin.scratch(DType::F32, &[2, 0]), dice.in_turn(&[-1.0, 0.0]));
        let indices = twin.constant(DType::I32, &[2, 20], &[index]);
        let target = twin.constant(DType::F32, &[2, 20], &[9.0]);
        twin.gather(&target, &source, &indices);
        twin.check_all();
        assert_eq!(twin.rig.lane.backend.take_bad_index(true), index == 0.0);
    });
}

#[test]
fn a_bad_index_is_skipped_and_fails_every_rank_at_the_next_agreement() {
    cases_on_ranks(2, 12, |twin, dice| {
        let rows = dice.filled(twin, DType::F32, &[2, 5], Dice::real);
        let indices = dice.filled(twin, DType::I64, &[2, 20], |dice| dice.size(0..=4) as f64);
        let values = dice.filled(twin, DType::F32, &[2, 20], Dice::real);
        let (bad, add) = dice
            .in_turn(&pairs(&[-2.0, 5.0, 4294967296.0, 1e19], &[None, Some(false), Some(true)]));
        let place = dice.size(0..=19);
        twin.only_on(1, |twin| twin.assign(&indices.slice(1, place, 1, 1), bad));
        match add {
            None => twin.gather(&values, &rows, &indices),
            Some(add) => twin.scatter(&rows, &indices, of(&values), add),
        }
        twin.check_all();
        twin.begin(None);
        let error = twin.rig.barrier().unwrap_err();
        let is_named = |message: &str| message.contains("rank 1") && message.contains("index");
        assert!(matches!(&error, Error::Hook(message) if is_named(message)), "{error}");
        twin.rig.barrier().unwrap();
    });
}
