use crate::DType;
use crate::conformance::harness::{
    Dice, LENGTHS, REDUCTIONS, ROUNDOFF, Tensor, Twin, cases, of, once, pairs,
};
use crate::plan::{Binary, Reduction, Token};

/// Each reduction that is defined on the shape, over everything and along each axis.
fn reductions(shape: &[usize]) -> Vec<(Reduction, Option<usize>)> {
    let axes = std::iter::once(None).chain((0..shape.len()).map(Some));
    let is_empty = |axis: Option<usize>| axis.map_or(shape.contains(&0), |axis| shape[axis] == 0);
    axes.flat_map(|axis| REDUCTIONS.map(|reduction| (reduction, axis)))
        .filter(|&(op, axis)| !is_empty(axis) || matches!(op, Reduction::Sum | Reduction::Norm))
        .collect()
}

/// Sums are accumulated in f64, so they are off by n roundings of that and one to f32.
fn check_reductions(twin: &mut Twin, source: &Tensor) {
    for (reduction, axis) in reductions(&source.shape) {
        let result = twin.evaluate(of(source).reduce(reduction, axis));
        let sizes = twin.expected(of(source).abs().reduce(reduction, axis));
        let bound = |(size, value): (f64, f64)| match reduction {
            Reduction::Min | Reduction::Max => 0.0,
            _ => source.len() as f64 * f64::EPSILON * size + 2.0 * ROUNDOFF * value.abs(),
        };
        let bounds: Vec<f64> = sizes.into_iter().zip(twin.expected(&result)).map(bound).collect();
        twin.check_within(&result, &bounds);
    }
}

#[test]
fn reductions_of_reals_are_within_one_rounding() {
    cases(60, |twin, dice| {
        let shape = dice.shape_with(dice.in_turn(&LENGTHS));
        let source = dice.filled(twin, DType::F32, &shape, Dice::real);
        check_reductions(twin, &source);
    });
}

#[test]
fn reductions_of_integers_are_exact_between_any_dtypes() {
    cases(70, |twin, dice| {
        let (dtype, shape) = (dice.in_turn(&DType::ALL), dice.shape());
        let mut turn = dice.in_turn(&Vec::from_iter(0..DType::ALL.len()));
        let source = dice.filled(twin, dtype, &shape, |dice| dice.integer(20));
        for (reduction, axis) in reductions(&shape) {
            let mut reduced = shape.clone();
            match axis {
                Some(axis) => reduced[axis] = 1,
                None => reduced = dice.pick(&[vec![], vec![1], vec![3]]),
            }
            turn += 1;
            let dtype = DType::ALL[turn % DType::ALL.len()];
            let target = dice.filled(twin, dtype, &reduced, |_| 9.0);
            twin.assign(&target, (of(&source) - 3.0).reduce(reduction, axis));
        }
        twin.check_all();
    });
}

#[test]
fn norms_neither_overflow_nor_underflow() {
    cases(2, |twin, dice| {
        let size = dice.in_turn(&[1e30, 1e-30]);
        let source = dice.filled(twin, DType::F32, &[37, 1100], |dice| dice.real() * size);
        check_reductions(twin, &source);
        let pair = twin.constant(DType::F32, &[2], &[3.0 * size, 4.0 * size]);
        let norm = twin.evaluate(of(&pair).reduce(Reduction::Norm, None));
        assert!((twin.read(&norm)[0] / size - 5.0).abs() <= 5.0 * 2.0 * ROUNDOFF);
    });
}

#[test]
fn a_non_finite_element_reaches_the_result_from_any_place() {
    cases(60, |twin, dice| {
        let source = dice.filled(twin, DType::F32, &[3, 37], |dice| dice.integer(9));
        let element = source.slice(0, dice.size(0..=2), 1, 1).slice(1, dice.size(0..=36), 1, 1);
        twin.assign(&element, dice.in_turn(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]));
        for (reduction, axis) in reductions(&source.shape) {
            twin.evaluate(of(&source).reduce(reduction, axis));
        }
        twin.check_all();
    });
}

#[test]
fn counts_are_exact_beyond_f32_precision() {
    const COUNT: usize = (1 << 24) + 1;
    once(|twin, _| {
        let (one, count) = (twin.constant(DType::F32, &[], &[1.0]), twin.scratch(DType::I32, &[]));
        let mut formula = of(&one).binary(Binary::Less, 2.0).reduce(Reduction::Sum, None).formula();
        formula[0] = Token::Tensor(one.view.broadcast(&[COUNT]).unwrap());
        twin.rig.recorder.assign(count.view.clone(), formula).unwrap();
        assert_eq!(twin.read(&count), [COUNT as f64]);
    });
}

#[test]
fn reductions_nest_inside_formulas() {
    cases(20, |twin, dice| {
        let shape = [dice.size(1..=9), dice.size(1..=70)];
        let x = dice.filled(twin, DType::F32, &shape, |dice| dice.integer(50));
        let centred = of(&x) - of(&x).reduce(Reduction::Max, Some(1));
        let spread = centred.clone().abs().reduce(Reduction::Sum, Some(0));
        twin.assign(&x, centred / spread.reduce(Reduction::Norm, None));
        twin.check_all();
    });
}

#[test]
fn reductions_span_chunks() {
    once(|twin, dice| {
        let row = dice.filled(twin, DType::F32, &[1031], |dice| dice.integer(99));
        let column = dice.filled(twin, DType::F32, &[523, 1], |dice| dice.integer(99));
        twin.assign(&column.slice(0, 522, 1, 1), 200.0);
        for (reduction, axis) in
            [(Reduction::Norm, None), (Reduction::Max, None), (Reduction::Sum, Some(1))]
        {
            twin.evaluate((of(&row) + &column).reduce(reduction, axis));
        }
        twin.check_all();
    });
}

#[test]
fn reductions_of_magnitudes_are_exact_and_keep_a_non_finite_element() {
    cases(12, |twin, dice| {
        let (length, value) =
            dice.in_turn(&pairs(&[5, 64, 83, 4500], &[-100.0, f64::NAN, f64::NEG_INFINITY]));
        let source = dice.filled(twin, DType::F32, &[3, length], |dice| dice.integer(99));
        let element = source.slice(0, 1, 1, 1).slice(1, dice.size(0..=length - 1), 1, 1);
        twin.assign(&element, value);
        for (reduction, axis) in reductions(&source.shape) {
            twin.evaluate(of(&source).abs().reduce(reduction, axis));
        }
        twin.check_all();
    });
}

#[test]
fn a_factor_in_a_reduction_applies_to_each_term() {
    cases(9, |twin, dice| {
        let (length, factor) = dice.in_turn(&pairs(&[5, 64, 4500], &[0.125, -0.5, 3.0]));
        let source = dice.filled(twin, DType::F32, &[3, length], |dice| dice.integer(99));
        for (reduction, axis) in reductions(&source.shape) {
            twin.evaluate((of(&source) * factor).reduce(reduction, axis));
            twin.evaluate((of(&source) * factor).abs().reduce(reduction, axis));
        }
        twin.check_all();
    });
}

#[test]
fn a_sum_of_one_or_two_rows_is_rounded_once() {
    cases(12, |twin, dice| {
        let (rows, length) = dice.in_turn(&pairs(&[1, 2], &[3, 130, 600]));
        let codes = dice.filled(twin, DType::I8, &[2, rows, 3, length], |dice| dice.integer(127));
        let scales = dice.filled(twin, DType::F32, &[rows, 3, 1], Dice::any_value);
        twin.evaluate((of(&codes) * &scales).reduce(Reduction::Sum, Some(1)));
        twin.check_all();
    });
}
