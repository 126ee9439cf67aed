//! Ops that share one walk, and give what they would one after the other.

use super::packing::outline;
use crate::DType;
use crate::conformance::harness::{REDUCTIONS, Tree, cases, cases_on_ranks, of};
use crate::message::Pattern;
use crate::plan::{Binary, Kind, LONGEST_FUSED_ROW, Reduction, Unary};

#[test]
fn a_rows_reduction_shares_a_walk_with_the_ops_that_use_it() {
    const SHAPES: [[usize; 2]; 10] = [
        [300, 2],
        [1, 37],
        [70, 16],
        [9, 130],
        [41, 512],
        [5, 513],
        [3, 1500],
        [1, LONGEST_FUSED_ROW],
        [6, LONGEST_FUSED_ROW],
        [2, LONGEST_FUSED_ROW + 1],
    ];
    cases(SHAPES.len() as u64, |twin, dice| {
        let shape @ [rows, length] = dice.in_turn(&SHAPES);
        let [input, output] = twin.gradients(DType::F32, &[&shape], |_| dice.real()).remove(0);
        let residual = twin.state(Kind::PerRankState, DType::F32, &shape, |_| dice.real());
        let scales = twin.state(Kind::PerRankState, DType::BF16, &[rows, 1], |_| 0.0);
        let codes = twin.state(Kind::PerRankState, DType::I8, &shape, |_| 0.0);
        let bytes = [rows, (3 * length).div_ceil(8)];
        let packed = twin.state(Kind::PerRankState, DType::U8, &bytes, |_| 0.0);
        twin.assign(&residual, of(&residual) + &input);
        twin.assign(&scales, of(&residual).abs().reduce(Reduction::Max, Some(1)) / 3.0);
        twin.assign(&codes, (of(&residual) / &scales).unary(Unary::Round));
        twin.pack(&packed, of(&codes) + 3.0, 3);
        twin.assign(&output, of(&codes) * &scales);
        twin.assign(&residual, of(&residual) - &output);
        let passes = outline(twin.finish(), rows * length).len() - 1;
        assert_eq!(passes, if length <= LONGEST_FUSED_ROW { 1 } else { 2 });
    });
}

#[test]
fn a_rows_old_value_is_read_before_its_new_one_is_stored() {
    cases(6, |twin, dice| {
        let shape = [7, dice.in_turn(&[5, 64, 2000])];
        let matrix = dice.filled(twin, DType::F32, &shape, |dice| dice.integer(9));
        let column = dice.filled(twin, DType::F32, &[7, 1], |dice| dice.integer(9));
        twin.check_all();
        let along = |tree: Tree, reduction| tree.reduce(reduction, Some(1));
        let least = twin.evaluate(along(of(&matrix), Reduction::Min));
        twin.assign(&matrix, of(&matrix) - &least + &column);
        twin.assign(&column, along(of(&matrix), Reduction::Sum));
        twin.assign(&matrix, of(&matrix).binary(Binary::Max, of(&column) / 64.0));
        twin.check_all();
    });
}

#[test]
fn a_reduction_of_one_element_sees_what_the_ops_before_it_stored() {
    const CASES: [(&[usize], usize); 4] =
        [(&[300, 1], 1), (&[3, 4, 1, 1], 2), (&[1, 300], 0), (&[5, 1, 8], 1)];
    cases(CASES.len() as u64, |twin, dice| {
        let (shape, axis) = dice.in_turn(&CASES);
        let [values, result] =
            [(); 2].map(|()| twin.state(Kind::PerRankState, DType::F32, shape, |_| dice.real()));
        twin.assign(&values, of(&values) - 2.0);
        twin.assign(&result, of(&values).reduce(dice.in_turn(&REDUCTIONS), Some(axis)));
        twin.assign(&values, of(&values) * 3.0);
        let passes = outline(twin.finish(), values.len());
        if axis > 0 && shape.ends_with(&[1]) {
            assert_eq!(passes, ["assign + reduce + assign", "message"]);
        }
    });
}

#[test]
fn products_and_packing_share_a_walk_when_an_axis_has_one_element() {
    const SIZES: [[usize; 3]; 6] =
        [[37, 1, 1], [1, 37, 1], [1, 1, 37], [9, 1, 6], [9, 6, 1], [1, 9, 6]];
    cases(SIZES.len() as u64, |twin, dice| {
        let [n, k, m] = dice.in_turn(&SIZES);
        let matrices = [[n, k], [k, m], [n, m]]
            .map(|shape| twin.state(Kind::PerRankState, DType::F32, &shape, |_| dice.integer(3)));
        let [a, b, product] = &matrices;
        for matrix in &matrices {
            twin.assign(matrix, of(matrix) + 1.0);
        }
        twin.assign(product, of(product) - of(a).matmul(b));
        let bytes = twin.state(Kind::PerRankState, DType::U8, &[n, (3 * m).div_ceil(8)], |_| 0.0);
        twin.pack(&bytes, of(product), 3);
        let fields = twin.state(Kind::PerRankState, DType::F32, &[n, m], |_| 9.0);
        twin.unpack(&fields, &bytes, 3);
        twin.assign(product, of(product) - &fields);
        twin.finish();
    });
}

#[test]
fn a_sum_over_ranks_shares_a_walk_and_is_read_where_it_arrives() {
    cases_on_ranks(3, 4, |twin, dice| {
        let shape = [3, 5, dice.in_turn(&[64, 33])];
        let dtype = dice.pick(&[DType::I8, DType::F32]);
        let result = twin.state(Kind::PerRankState, DType::F32, &shape[1..], |_| 0.0);
        let own = twin.state(Kind::PerRankState, dtype, &shape, |_| dice.integer(9));
        let [codes, scales] = [(dtype, shape[2]), (DType::F32, 1)].map(|(dtype, last)| {
            let [sent, received] = [(); 2].map(|()| twin.scratch(dtype, &[3, 5, last]));
            for rank in 0..3 {
                let part = own.slice(0, rank, 1, 1).slice(2, 0, last, 1);
                twin.assign(&sent.slice(0, rank, 1, 1), of(&part) + 1.0);
            }
            twin.collective(Pattern::AllToAll, &received, &sent);
            received
        });
        let sum = twin.evaluate((of(&codes) * &scales).reduce(Reduction::Sum, Some(0)));
        let sum = sum.reshape(&shape[1..]);
        twin.assign(&result, of(&sum) - of(&sum).reduce(Reduction::Max, Some(1)));
        let expected = ["assign", "assign", "assign", "message", "reduce + reduce + assign"];
        assert_eq!(outline(twin.finish(), 5 * shape[2]), expected);
    });
}

#[test]
fn top_k_takes_its_first_look_with_the_update_and_nothing_joins_it() {
    cases(2, |twin, dice| {
        let length = dice.in_turn(&[900, 40_000]);
        let memory = twin.state(Kind::PerRankState, DType::F32, &[length], |_| dice.real());
        let [values, indices] = [DType::F32, DType::I32]
            .map(|dtype| twin.state(Kind::PerRankState, dtype, &[50], |_| 0.0));
        twin.assign(&memory, of(&memory) - 0.25);
        twin.top_k(&values, &indices, of(&memory));
        twin.assign(&memory, of(&memory) * -3.0 + 1.0);
        assert_eq!(outline(twin.finish(), length), ["assign + top-k", "assign", "message"]);
    });
}
