//! Sizes at which a GPU's blocks must share a row, a sum or a scatter.

use crate::DType;
use crate::conformance::harness::{Dice, Tensor, Tree, cases, of, once};
use crate::plan::{Binary, Reduction};

#[test]
fn selection_from_long_rows_keeps_index_order_among_ties() {
    const LENGTH: usize = 40_003;
    let values: [fn(&mut Dice) -> f64; 3] = [Dice::real, |dice| dice.integer(2), Dice::any_value];
    cases(3, |twin, dice| {
        let (dtype, value) = (dice.in_turn(&[DType::F32, DType::BF16]), dice.in_turn(&values));
        let source = dice.filled(twin, dtype, &[2, LENGTH], value);
        for k in [3, 17_000] {
            let [values, indices] = [dtype, DType::I64].map(|dtype| twin.scratch(dtype, &[2, k]));
            twin.top_k(&values, &indices, of(&source));
        }
        for capacity in [50, LENGTH] {
            let [indices, count] = [capacity, 1].map(|last| twin.scratch(DType::I32, &[2, last]));
            twin.compact(&indices, &count, of(&source) * 2.0, 1.5.into());
        }
        twin.check_all();
    });
}

#[test]
fn a_long_scatter_applies_equal_indices_in_order() {
    cases(4, |twin, dice| {
        let (places, add) = dice.in_turn(&[(3, true), (3, false), (2000, true), (2000, false)]);
        let target = dice.filled(twin, DType::F32, &[2, places], Dice::real);
        let indices = twin.scratch(DType::I32, &[2, 4500]);
        twin.upload(&indices, |_| dice.size(0..=places) as f64 - 1.0);
        let values = dice.filled(twin, DType::F32, &indices.shape, Dice::real);
        twin.scatter(&target, &indices, of(&values), add);
        twin.check_all();
    });
}

#[test]
fn long_axes_are_reduced_in_parts() {
    cases(3, |twin, dice| {
        let shape = dice.in_turn(&[[2, 1, 35_001], [2, 9_001, 3], [2, 700, 131]]);
        let source = dice.filled(twin, DType::F32, &shape, |dice| dice.integer(99));
        for reduction in [Reduction::Sum, Reduction::Min, Reduction::Norm] {
            for axis in [Some(1), Some(2), None] {
                twin.evaluate(of(&source).reduce(reduction, axis));
            }
        }
        twin.check_all();
    });
}

#[test]
fn products_see_the_update_that_they_are_fused_with() {
    cases(6, |twin, dice| {
        let (dtype, thin) = (dice.in_turn(&[DType::F32, DType::I32]), dice.in_turn(&[1, 4, 6]));
        let mut small = |dtype, shape: &[usize]| {
            let tensor = twin.scratch(dtype, shape);
            twin.upload(&tensor, |_| dice.integer(3));
            tensor
        };
        let [matrix, update] = [(); 2].map(|()| small(dtype, &[290, 36]));
        let (p, q) = (small(DType::F32, &[thin, 290]), small(DType::F32, &[36, thin]));
        twin.assign(&matrix, of(&matrix) + &update);
        twin.evaluate(of(&matrix).matmul(&q));
        twin.evaluate(of(&p).matmul(&matrix));
        twin.assign(&matrix, of(&matrix) - &update);
        twin.check_all();
    });
}

/// Each value of a balanced tree must be kept while its siblings are computed.
#[test]
fn the_bushiest_formulas_fit() {
    fn bush(depth: usize, selects: bool, leaf: &mut impl FnMut() -> Tensor) -> Tree {
        if depth == 0 {
            return of(&leaf()).abs();
        }
        let mut branch = || bush(depth - 1, selects, leaf);
        match selects {
            true => branch().select(branch(), branch()),
            false => branch().binary(Binary::Subtract, branch()),
        }
    }
    once(|twin, dice| {
        twin.may_be_too_long = true;
        for (depth, selects) in [(5, false), (3, true)] {
            let mut leaf = || dice.filled(twin, DType::F32, &[70], |dice| dice.integer(1));
            let tree = bush(depth, selects, &mut leaf);
            twin.evaluate(tree);
        }
        twin.check_all();
    });
}

#[test]
fn selection_from_rows_around_a_warps_and_a_blocks_share() {
    const SHAPES: [[usize; 2]; 6] =
        [[70, 9], [9, 512], [3, 513], [2, 4096], [2, 4097], [1, 32_768]];
    cases(SHAPES.len() as u64, |twin, dice| {
        let shape @ [rows, length] = dice.in_turn(&SHAPES);
        let source = dice.filled(twin, DType::F32, &shape, Dice::any_value);
        for k in [1, length / 2, length] {
            let [values, indices] =
                [DType::F32, DType::I32].map(|dtype| twin.scratch(dtype, &[rows, k]));
            twin.top_k(&values, &indices, of(&source));
            let [indices, count] = [k, 1].map(|last| twin.scratch(DType::I32, &[rows, last]));
            twin.compact(&indices, &count, of(&source), 2.0.into());
        }
        twin.check_all();
    });
}

/// Blocks find how many are kept before them by way of groups of 256.
#[test]
fn selection_from_a_row_of_several_groups_of_blocks() {
    once(|twin, dice| {
        let period = dice.filled(twin, DType::F32, &[1, 10_007], |dice| dice.integer(400));
        let source = twin.evaluate(of(&period.broadcast(&[215, 10_007]))).reshape(&[215 * 10_007]);
        let [values, indices] =
            [DType::F32, DType::I32].map(|dtype| twin.scratch(dtype, &[15_000]));
        twin.top_k(&values, &indices, of(&source));
        let [kept, count] = [15_000, 1].map(|len| twin.scratch(DType::I32, &[len]));
        twin.compact(&kept, &count, of(&source), 399.0.into());
        [values, indices, kept, count].iter().for_each(|result| twin.check(result));
    });
}

#[test]
fn a_scatter_of_many_chunks_keeps_its_order_through_runs_of_padding() {
    cases(2, |twin, dice| {
        let target = dice.filled(twin, DType::F32, &[5000], Dice::real);
        let (mut indices, mut values) = (Vec::new(), Vec::new());
        while indices.len() < 70_000 {
            let run = if dice.one_in(500) { 700 } else { dice.size(1..=2) };
            indices.resize(indices.len() + run, dice.size(0..=4999) as f64);
            values.resize(indices.len(), if dice.one_in(2) { 0.0 } else { dice.real() });
        }
        let values = twin.constant(DType::F32, &[values.len()], &values);
        let indices = twin.constant(DType::I64, &[indices.len()], &indices);
        twin.scatter(&target, &indices, of(&values), dice.in_turn(&[true, false]));
        twin.check(&target);
    });
}
