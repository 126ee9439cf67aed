use crate::DType;
use crate::conformance::harness::{Dice, SPECIAL_VALUES, Tree, Twin, cases, of, once};
use crate::plan::{Binary, Unary};

fn any_tree(twin: &mut Twin, dice: &mut Dice, shape: &[usize], depth: usize) -> Tree {
    if depth == 0 || dice.one_in(6) {
        if dice.one_in(5) {
            return dice.any_value().into();
        }
        let dtype = if dice.one_in(3) { dice.pick(&DType::ALL) } else { DType::F32 };
        let shape = dice.smaller(shape);
        return of(&dice.filled(twin, dtype, &shape, Dice::any_value));
    }
    let (choice, unary, binary) =
        (dice.size(0..=5), dice.pick(&Unary::ALL), dice.pick(&Binary::ALL));
    let mut argument = || any_tree(twin, dice, shape, depth - 1);
    match choice {
        0 => argument().unary(unary),
        1 => argument().select(argument(), argument()),
        _ => argument().binary(binary, argument()),
    }
}

#[test]
fn every_op_is_exact_on_all_pairs_of_special_values() {
    const COUNT: usize = SPECIAL_VALUES.len();
    cases(DType::ALL.len() as u64, |twin, dice| {
        let x = twin.constant(dice.in_turn(&DType::ALL), &[COUNT], &SPECIAL_VALUES);
        let y = twin.constant(DType::F32, &[COUNT, 1], &SPECIAL_VALUES);
        for op in Unary::ALL {
            twin.evaluate(of(&x).unary(op));
        }
        for op in Binary::ALL {
            twin.evaluate(of(&x).binary(op, &y));
        }
        twin.evaluate(of(&x).select(&y, 7.0));
        twin.check_all();
    });
}

#[test]
fn scalar_arguments_give_the_same_as_tensors() {
    cases(SPECIAL_VALUES.len() as u64, |twin, dice| {
        let value = dice.in_turn(&SPECIAL_VALUES);
        let scalar = twin.constant(DType::F32, &[], &[value]);
        let x = twin.constant(DType::F32, &[SPECIAL_VALUES.len()], &SPECIAL_VALUES);
        for op in Unary::ALL {
            twin.evaluate(of(&scalar).unary(op));
        }
        for op in Binary::ALL {
            twin.evaluate(of(&x).binary(op, value));
            twin.evaluate(of(&scalar).binary(op, &x));
            twin.evaluate(of(&scalar).binary(op, 1.5));
        }
        twin.check_all();
    });
}

#[test]
fn every_dtype_casts_to_every_other() {
    cases(27, |twin, dice| {
        let (dtype, shape) = (dice.in_turn(&DType::ALL), dice.shape());
        let special = twin.constant(dtype, &[SPECIAL_VALUES.len()], &SPECIAL_VALUES);
        for source in [special, dice.filled(twin, dtype, &shape, Dice::any_value)] {
            for dtype in DType::ALL {
                let target = dice.view(twin, dtype, &source.shape);
                twin.assign(&target, &source);
            }
        }
        twin.check_all();
    });
}

#[test]
fn fp8_rounds_to_even_and_saturates_over_its_whole_range() {
    once(|twin, _| {
        // Each value of either dtype is among these, and so is each tie between two.
        let sizes = (-19..17)
            .flat_map(|power| (32..64).map(move |step| f64::from(step) * 2f64.powi(power - 5)));
        let values = Vec::from_iter(sizes.flat_map(|size| [size, -size]));
        let source = twin.constant(DType::F32, &[values.len()], &values);
        for dtype in [DType::F8E4M3, DType::F8E5M2] {
            let narrow = twin.scratch(dtype, &[values.len()]);
            twin.assign(&narrow, &source);
            twin.check_all();
            twin.evaluate(of(&narrow) * 2.0);
        }
        twin.check_all();
    });
}

#[test]
fn log2_and_exp2_round_correctly_and_are_exact_on_powers_of_two() {
    once(|twin, dice| {
        let whole = Vec::from_iter((-149..128).map(f64::from));
        let powers = twin.constant(DType::F32, &[whole.len()], &whole);
        let powers = twin.evaluate(of(&powers).unary(Unary::Exp2));
        let logarithms = twin.evaluate(of(&powers).unary(Unary::Log2));
        assert_eq!(twin.read(&logarithms), whole);
        let any = dice.filled(twin, DType::F32, &[5000], |dice| 160.0 * dice.real().powi(3));
        let powers = twin.evaluate(of(&any).unary(Unary::Exp2));
        twin.evaluate(of(&powers).unary(Unary::Log2));
        twin.check_all();
    });
}

#[test]
fn nested_formulas_are_exact_on_any_views() {
    cases(250, |twin, dice| {
        let (dtype, shape) = (dice.pick(&DType::ALL), dice.shape());
        let tree = any_tree(twin, dice, &shape, 3);
        // With its loads and casts, a term takes up to four of a kernel's 64 statements.
        twin.may_be_too_long = tree.formula().len() > 16;
        let target = dice.view(twin, dtype, &shape);
        twin.assign(&target, tree.clone());
        twin.evaluate(tree);
        twin.check_all();
    });
}

#[test]
fn the_deepest_formula_fits() {
    once(|twin, dice| {
        twin.may_be_too_long = true;
        for dtype in [DType::F16, DType::I32] {
            let x = dice.filled(twin, dtype, &[1100], |dice| dice.integer(99));
            twin.evaluate((0..63).fold(of(&x), |inner, _| of(&x) - inner).abs());
        }
        twin.check_all();
    });
}

#[test]
fn indices_are_computed_beyond_f32_precision() {
    once(|twin, _| {
        let index = twin.constant(DType::I64, &[2], &[16777216.0, 2f64.powi(52)]);
        twin.assign(&index, of(&index) + 1.0);
        assert_eq!(twin.read(&index), [16777217.0, 2f64.powi(52) + 1.0]);
    });
}

#[test]
fn a_target_may_overlap_its_sources() {
    cases(2 * DType::ALL.len() as u64, |twin, dice| {
        let square = twin.scratch(dice.in_turn(&DType::ALL), &[47, 47]);
        twin.upload(&square, |_| dice.integer(9));
        let (early, late) = (square.slice(0, 0, 46, 1), square.slice(0, 1, 46, 1));
        twin.assign(&late, &early);
        twin.assign(&early, of(&late) - &early);
        twin.assign(&square, of(&square.transpose()) + &square);
        twin.assign(&square, of(&square) - &square.slice(0, 0, 1, 1));
        twin.check_all();
    });
}

#[test]
fn a_pass_over_several_chunks_reaches_every_element() {
    once(|twin, dice| {
        let row = dice.filled(twin, DType::F32, &[1031], Dice::real);
        let column = dice.filled(twin, DType::F16, &[523, 1], Dice::real);
        let target = twin.scratch(DType::BF16, &[523, 1031]);
        twin.assign(&target, of(&row) * &column);
        twin.check(&target);
    });
}
