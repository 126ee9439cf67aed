use crate::DType;
use crate::conformance::harness::{
    Dice, FLOATS, INDEXES, LENGTHS, Tensor, Tree, Twin, cases, of, once,
};

/// Rows with no ties, with many, of mostly zeros, or with non-finite values.
fn rows(twin: &mut Twin, dice: &mut Dice, shape: &[usize]) -> Tensor {
    let values: [fn(&mut Dice) -> f64; 4] = [
        Dice::real,
        |dice| dice.integer(2),
        |dice| if dice.one_in(20) { dice.real() } else { dice.pick(&[0.0, -0.0]) },
        Dice::any_value,
    ];
    let (dtype, value) = (dice.in_turn(&FLOATS), dice.in_turn(&values));
    dice.filled(twin, dtype, shape, value)
}

fn with_prologue(dice: &mut Dice, source: &Tensor) -> Tree {
    if dice.one_in(3) { of(source) * -0.5 } else { of(source) }
}

#[test]
fn top_k_matches_a_stable_sort() {
    cases(200, |twin, dice| {
        let (length, batch) = (dice.in_turn(&LENGTHS), dice.batch());
        let choices = [0, length.min(1), length.min(5), dice.size(0..=length), length];
        let shape = [&batch[..], &[dice.in_turn(&choices)]].concat();
        let source = rows(twin, dice, &[&batch[..], &[length]].concat());
        let [values, indices] = [dice.pick(&FLOATS), dice.pick(&INDEXES)]
            .map(|dtype| dice.filled(twin, dtype, &shape, |_| 9.0));
        twin.top_k(&values, &indices, with_prologue(dice, &source));
        twin.check_all();
    });
}

#[test]
fn top_k_handles_long_rows_in_any_order() {
    const LENGTH: usize = 20_011;
    let orders: [fn(usize) -> usize; 4] = [|at| at, |at| LENGTH - at, |_| 1, |at| at * 7919 % 1009];
    cases(4, |twin, dice| {
        let values: Vec<f64> = (0..LENGTH).map(dice.in_turn(&orders)).map(|x| x as f64).collect();
        let source = twin.constant(DType::F32, &[LENGTH], &values);
        for k in [1, 30, 3000] {
            let [values, indices] = [DType::F32, DType::I32].map(|dtype| twin.scratch(dtype, &[k]));
            twin.top_k(&values, &indices, of(&source));
        }
        twin.check_all();
    });
}

#[test]
fn top_k_puts_nan_first_and_gives_ties_to_the_lower_index() {
    once(|twin, _| {
        let source = twin.constant(DType::F32, &[6], &[1.0, -2.0, 2.0, f64::NAN, 3.0, 2.0]);
        let [values, indices] = [DType::F32, DType::I32].map(|dtype| twin.scratch(dtype, &[3]));
        twin.top_k(&values, &indices, of(&source));
        assert_eq!(twin.read(&indices), [1.0, 3.0, 4.0]);
    });
}

#[test]
fn compact_matches_a_filter() {
    cases(200, |twin, dice| {
        let (length, batch) = (dice.in_turn(&LENGTHS), dice.batch());
        let shape = |last| [&batch[..], &[last]].concat();
        let source = rows(twin, dice, &shape(length));
        let capacity = dice.in_turn(&[0, 1, length / 3, length, length + 2]);
        let [indices, count] = [capacity, 1].map(|last| {
            let dtype = dice.pick(&INDEXES);
            dice.filled(twin, dtype, &shape(last), |_| 9.0)
        });
        let thresholds = dice.smaller(&shape(1));
        let thresholds = dice.filled(twin, DType::F32, &thresholds, |dice| {
            dice.pick(&[-1.0, 0.0, 1e-40, 0.5, 0.9, 1.0, 2.0, f64::INFINITY])
        });
        let source = with_prologue(dice, &source);
        twin.compact(&indices, &count, source, with_prologue(dice, &thresholds));
        twin.check_all();
    });
}

#[test]
fn compact_counts_what_does_not_fit_and_pads_what_is_left() {
    once(|twin, _| {
        let source = twin.constant(DType::F32, &[2, 4], &[2., -3., 1., 5., 0., 0., -2., 1.]);
        let [indices, count] = [2, 1].map(|last| twin.scratch(DType::I32, &[2, last]));
        twin.compact(&indices, &count, of(&source), 2.0.into());
        assert_eq!(twin.read(&indices), [0.0, 1.0, 2.0, -1.0]);
        assert_eq!(twin.read(&count), [3.0, 1.0]);
    });
}

#[test]
fn compact_finds_nothing_in_a_formula_over_empty_rows() {
    once(|twin, _| {
        let source = twin.scratch(DType::F32, &[3, 0]);
        let [indices, count] = [2, 1].map(|last| twin.constant(DType::I32, &[3, last], &[9.0]));
        twin.compact(&indices, &count, of(&source).abs(), 1.0.into());
        assert_eq!(twin.read(&indices), [-1.0; 6]);
        assert_eq!(twin.read(&count), [0.0; 3]);
    });
}
