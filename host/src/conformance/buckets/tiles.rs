//! Tiles of a matrix: their rows and columns are reduced in one walk, and side by side they
//! need no walk to zero or inspect what lies between their rows.

use super::packing::outline;
use crate::DType;
use crate::conformance::harness::{REDUCTIONS, Tensor, Tree, Twin, cases, of, once, pairs};
use crate::plan::{Binary, Kind, LONGEST_TILE_SIDE, Reduction, Unary};

/// The tiles that fill a rectangle of a matrix, as `[down, across, height, width]`.
fn tiles(matrix: &Tensor, [top, left]: [usize; 2], shape: [usize; 4]) -> Tensor {
    let [down, across, height, width] = shape;
    let part = matrix.slice(0, top, down * height, 1).slice(1, left, across * width, 1);
    part.reshape(&[down, height, across, width]).permute(&[0, 2, 1, 3])
}

fn state(twin: &mut Twin, dtype: DType, shape: &[usize]) -> Tensor {
    twin.state(Kind::PerRankState, dtype, shape, |_| 0.0)
}

#[test]
fn rounding_by_chance_over_rows_and_columns_sizes_takes_one_walk() {
    const CASES: [([usize; 4], DType, usize); 8] = [
        ([2, 3, 128, 128], DType::F32, 4),
        ([1, 1, 128, 128], DType::BF16, 8),
        ([3, 2, 32, 64], DType::F16, 3),
        ([2, 2, 33, 19], DType::F32, 3),
        ([5, 7, 2, 2], DType::F32, 4),
        ([1, 9, 81, 100], DType::F32, 8),
        ([40, 1, 16, 16], DType::F32, 4),
        ([1, 2, LONGEST_TILE_SIDE + 1, 32], DType::F32, 4),
    ];
    cases(CASES.len() as u64, |twin, dice| {
        let (shape @ [down, across, height, width], dtype, bits) = dice.in_turn(&CASES);
        let sides = [down * height, across * width];
        let [input, output] = twin.gradients(dtype, &[&sides], |_| dice.integer(99)).remove(0);
        let columns = state(twin, DType::BF16, &[down, across, 1, width]);
        let scales = state(twin, DType::BF16, &[down, across, height, 1]);
        let codes = state(twin, DType::U8, &[down, across, height, (bits * width).div_ceil(8)]);
        let (top, inverse) = (((1 << (bits - 1)) - 1) as f64, |x: Tree| Tree::from(1.0) / x);

        let x = twin.evaluate(of(&tiles(&input, [0, 0], shape)));
        let sums = twin.evaluate(of(&x).abs().reduce(Reduction::Sum, Some(3)));
        // A power of two keeps the sums of squares exact.
        let rows =
            twin.evaluate(of(&sums).binary(Binary::Less, 50.0 * width as f64).select(2.0, 0.5));
        twin.assign(&columns, (of(&x) * &rows).reduce(Reduction::Norm, Some(2)));
        let factors = twin.evaluate(inverse(of(&columns) + 1.0));
        let largest = twin.evaluate((of(&x) * &factors).abs().reduce(Reduction::Max, Some(3)));
        twin.assign(&scales, (of(&largest) + 0.01) / top);
        let (reciprocals, dither) =
            (twin.evaluate(inverse(of(&scales))), twin.scratch(DType::F32, &shape));
        twin.dither(&dither, 7, u32::MAX - 100);
        let steps = (of(&x) * &reciprocals * &factors + &dither).unary(Unary::Floor);
        twin.pack(&codes, steps + top, bits);
        twin.collective(crate::message::Pattern::Broadcast { root: 0 }, &codes, &codes);

        let fields = twin.scratch(DType::U8, &shape);
        twin.unpack(&fields, &codes, bits);
        twin.assign(&tiles(&output, [0, 0], shape), (of(&fields) - top) * &scales * &columns);
        let (task, len) = (twin.finish(), x.len());
        let first = outline(task, len).remove(0);
        let whole =
            "assign + reduce + assign + reduce + assign + reduce + assign + assign + other + pack";
        assert_eq!(first == whole, height <= LONGEST_TILE_SIDE, "{first}");
    });
}

/// The CPU stores these around its cache, from wherever in a line they start.
#[test]
fn many_tiles_are_decoded_into_a_matrix_at_any_alignment() {
    const CASES: [([usize; 4], usize, Option<f32>); 3] =
        [([2, 3, 128, 128], 0, None), ([3, 3, 81, 100], 4, Some(8.0)), ([6, 1, 128, 90], 3, None)];
    cases(CASES.len() as u64, |twin, dice| {
        let (shape @ [down, across, height, width], offset, loss_scale) = dice.in_turn(&CASES);
        twin.begin(loss_scale);
        let sides = [down * height, across * width];
        let [_, output] = twin.gradients(DType::F32, &[&[offset], &sides], |_| 0.0).remove(1);
        let [columns, scales] = [[1, width], [height, 1]].map(|[n, m]| {
            twin.state(Kind::PerRankState, DType::BF16, &[down, across, n, m], |_| dice.integer(9))
        });
        let codes = twin.state(Kind::PerRankState, DType::U8, &shape, |_| dice.size(0..=15) as f64);
        twin.assign(&tiles(&output, [0, 0], shape), (of(&codes) - 7.0) * &scales * &columns);
        twin.finish();
    });
}

#[test]
fn each_reduction_takes_the_columns_of_scratch_that_has_no_memory() {
    const SHAPES: [[usize; 3]; 3] = [[1, 2, 64], [100, 2, 64], [70, 3, 128]];
    cases((SHAPES.len() * REDUCTIONS.len()) as u64, |twin, dice| {
        let (shape @ [count, height, width], reduction) =
            dice.in_turn(&pairs(&SHAPES, &REDUCTIONS));
        let source = twin.state(Kind::PerRankState, DType::F32, &shape, |_| dice.integer(9));
        let [rows, columns] =
            [[height, 1], [1, width]].map(|[n, m]| state(twin, DType::F32, &[count, n, m]));
        let x = twin.evaluate(of(&source) * 2.0);
        twin.assign(&rows, of(&x).reduce(Reduction::Sum, Some(2)));
        twin.assign(&columns, (of(&x) * &rows).reduce(reduction, Some(1)));
        assert_eq!(outline(twin.finish(), x.len()), ["assign + reduce + reduce", "message"]);
    });
}

/// In a square tile, only their shapes tell a value for each row from one for each column.
#[test]
fn a_rows_result_that_is_used_for_a_column_is_waited_for() {
    cases(REDUCTIONS.len() as u64, |twin, dice| {
        let reduction = dice.in_turn(&REDUCTIONS);
        let x = twin.state(Kind::PerRankState, DType::F32, &[3, 40, 40], |_| dice.integer(9));
        let rows = twin.evaluate(of(&x).reduce(Reduction::Max, Some(2)));
        let columns = state(twin, DType::F32, &[3, 1, 40]);
        twin.assign(&columns, (of(&x) - &rows).reduce(reduction, Some(1)));
        twin.assign(&x, of(&x) - &columns);
        let crossed = twin.evaluate(of(&columns) + &rows.reshape(&[3, 1, 40]));
        twin.assign(&x, of(&x) + &crossed.reshape(&[3, 40, 1]));
        twin.assign(&columns, of(&columns) * 2.0);
        twin.finish();
    });
}

#[test]
fn tiles_that_cover_a_gradient_are_neither_inspected_nor_zeroed_first() {
    const PARTS: [([usize; 2], [usize; 4]); 4] = [
        ([0, 0], [2, 2, 8, 16]),
        ([0, 32], [2, 1, 8, 5]),
        ([16, 0], [1, 2, 3, 16]),
        ([16, 32], [1, 1, 3, 5]),
    ];
    cases(2, |twin, dice| {
        let parts = &PARTS[..dice.in_turn(&[4, 3])];
        let [input, output] = twin.gradients(DType::F32, &[&[19, 37]], |_| dice.real()).remove(0);
        let copy = |&(corner, shape): &_| twin.evaluate(of(&tiles(&input, corner, shape)) * 2.0);
        for (copy, &(corner, shape)) in Vec::from_iter(parts.iter().map(copy)).iter().zip(parts) {
            twin.assign(&tiles(&output, corner, shape), copy);
        }
        let passes = outline(twin.finish(), 15).join(" + ");
        let counts = ["assign", "inspect"].map(|name| passes.matches(name).count());
        assert_eq!(counts, if parts.len() == 4 { [8, 0] } else { [7, 1] }, "{passes}");
    });
}

#[test]
fn gaps_are_zeros_until_they_are_stored_to() {
    once(|twin, _| {
        let (matrix, early) = (twin.scratch(DType::F32, &[4, 6]), state(twin, DType::F32, &[4, 6]));
        let late = state(twin, DType::F32, &[4, 6]);
        twin.assign(&matrix.slice(1, 0, 3, 1), 1.0);
        twin.assign(&early, of(&matrix) + 1.0);
        twin.assign(&matrix.slice(1, 3, 3, 1), 2.0);
        twin.assign(&late, &matrix);
        twin.finish();
    });
}
