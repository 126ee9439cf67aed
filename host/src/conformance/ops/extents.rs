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
        for (depth, selects) in [(5, false), (3, true)] {
            let mut leaf = || dice.filled(twin, DType::F32, &[70], |dice| dice.integer(1));
            let tree = bush(depth, selects, &mut leaf);
            twin.evaluate(tree);
        }
        twin.check_all();
    });
}
