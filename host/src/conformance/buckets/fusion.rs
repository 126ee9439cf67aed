//! Ops that share one walk, and give what they would one after the other.

use super::packing::outline;
use crate::DType;
use crate::conformance::harness::{REDUCTIONS, Tree, Twin, cases, cases_on_ranks, of, pairs};
use crate::message::Pattern;
use crate::plan::{Binary, Kind, LONGEST_FUSED_ROW, Reduction, SCRATCH_ALIGNMENT, TableUse, Unary};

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
fn scratch_that_one_pass_makes_and_uses_takes_no_memory() {
    // The last takes several chunks on the CPU, and a long sum of columns splits a GPU's job.
    const CASES: [([usize; 2], bool); 5] = [
        ([3, 5], false),
        ([70, 128], false),
        ([300, 37], true),
        ([1, 4000], true),
        ([550, 1000], false),
    ];
    cases(CASES.len() as u64, |twin, dice| {
        let (shape @ [rows, length], has_columns) = dice.in_turn(&CASES);
        let bytes = [rows, (3 * length).div_ceil(8)];
        let packed =
            twin.state(Kind::PerRankState, DType::U8, &bytes, |_| dice.size(0..=255) as f64);
        let result = twin.state(Kind::PerRankState, DType::F32, &shape, |_| 0.0);
        let fields = twin.scratch(DType::U8, &shape);
        twin.unpack(&fields, &packed, 3);
        let values = twin.evaluate(of(&fields) - 3.0);
        twin.assign(&values, of(&values) - of(&values).reduce(Reduction::Max, Some(1)));
        if has_columns {
            let layers = [300, rows, length];
            let ones = twin.state(Kind::PerRankState, DType::F32, &[], |_| 1.0).broadcast(&layers);
            twin.assign(
                &values.reshape(&[1, rows, length]),
                of(&ones).reduce(Reduction::Sum, Some(0)),
            );
        }
        twin.assign(&result, of(&values) * &fields + &result);
        let scratch = twin.finish().scratch_bytes();
        assert!(scratch <= 4 * rows + 4 * SCRATCH_ALIGNMENT, "{shape:?} takes {scratch} bytes");
    });
}

#[test]
fn a_random_rotation_and_a_table_share_one_walk_each_way_and_take_no_memory() {
    const SHAPES: [[usize; 2]; 5] =
        [[301, 8], [70, 64], [9, 512], [3, LONGEST_FUSED_ROW], [600, 1024]];
    cases(SHAPES.len() as u64, |twin, dice| {
        let shape @ [rows, length] = dice.in_turn(&SHAPES);
        let [input, output] = twin.gradients(DType::F32, &[&shape], |_| dice.real()).remove(0);
        let levels = twin.constant(DType::F32, &[4], &[-0.8, -0.2, 0.2, 0.8]);
        let boundaries = twin.constant(DType::F32, &[3], &[-0.5, 0.0, 0.5]);
        let signs = |twin: &mut Twin, stream| {
            let signs = twin.scratch(DType::F32, &shape);
            twin.signs(&signs, stream, 0);
            of(&signs)
        };
        let flipped = of(&input) * signs(twin, 0);
        let rotated = twin.evaluate(flipped.hadamard());
        let scales = twin.evaluate(of(&rotated).abs().reduce(Reduction::Max, Some(1)));
        let sent = twin.evaluate(of(&scales) * 2.0);
        twin.sum_over_ranks(&sent);
        let packed = twin.scratch(DType::U8, &[rows, length / 4]);
        twin.pack(&packed, (of(&rotated) / &scales).table(TableUse::Search, &boundaries), 2);
        twin.collective(Pattern::Broadcast { root: 0 }, &packed, &packed);
        // As for two ranks' codes. The second must not join the first's pass without what it adds.
        for stream in 0..2 {
            let (signs, codes) = (signs(twin, stream), twin.scratch(DType::U8, &shape));
            twin.unpack(&codes, &packed, 2);
            let share = of(&codes).table(TableUse::LookUp, &levels).hadamard() * &sent * signs;
            twin.assign(&output, if stream == 0 { share } else { of(&output) + share });
        }
        let task = twin.finish();
        let (encoding, decoding) = (
            "other + hadamard + reduce + assign + table + pack",
            "other + table + hadamard + other + assign",
        );
        let passes = outline(task, rows * length).into_iter().filter(|pass| pass != "message");
        assert_eq!(Vec::from_iter(passes), [encoding, decoding, decoding]);
        assert!(task.scratch_bytes() < rows * (length + 8) + 8 * SCRATCH_ALIGNMENT);
    });
}

/// The CPU has loops of its own for these formulas, which must notice unusual values.
#[test]
fn rounding_to_codes_and_back_is_exact_for_any_scales() {
    const CASES: [([usize; 2], usize, f64); 6] = [
        ([70, 128], 4, 1.0),
        ([4000, 17], 3, 1e-38),
        ([9, 1000], 8, 1e32),
        ([300, 64], 1, 3e-5),
        ([2, 5000], 2, 7.0),
        ([300, 256], 4, 1e-3),
    ];
    cases(CASES.len() as u64, |twin, dice| {
        let (shape @ [rows, length], bits, size) = dice.in_turn(&CASES);
        let state = |twin: &mut Twin, dtype, shape: &[usize]| {
            twin.state(Kind::PerRankState, dtype, shape, |_| 0.0)
        };
        let (largest, mut count) = (((1 << (bits - 1)) - 1) as f64, 0);
        // Halves give ties, and a rare outlier saturates.
        let value = |_| {
            count += 1;
            size * if count % 9001 == 0 { 1e3 } else { dice.integer(2 * largest as i32) / 2.0 }
        };
        let values = twin.state(Kind::PerRankState, DType::F32, &shape, value);
        let scales = twin.state(Kind::PerRankState, DType::F32, &[rows, 1], |_| {
            size * dice.pick(&[1.0, 1.0, 1.37])
        });
        let packed = state(twin, DType::U8, &[rows, (bits * length).div_ceil(8)]);
        let (codes, sum) = (state(twin, DType::I8, &shape), state(twin, DType::F32, &shape));
        let steps = || (of(&values) / &scales).unary(Unary::Round);
        twin.pack(&packed, steps() + largest, bits);
        twin.assign(&codes, steps());
        twin.assign(
            &sum,
            Tree::from(0.0) + of(&codes) * (of(&scales) * 0.3) + of(&codes) * &scales,
        );
        twin.check(&packed);

        // It starts within a cache line.
        let result = state(twin, DType::F32, &[3 + rows * length]).slice(0, 3, rows * length, 1);
        let fields = twin.scratch(DType::U8, &shape);
        twin.unpack(&fields, &packed, bits);
        twin.assign(&result.reshape(&shape), (of(&fields) - largest) * &scales);
        twin.finish();
    });
}

#[test]
fn a_product_is_stored_in_a_large_matrix_or_subtracted_from_it() {
    cases(3, |twin, dice| {
        let [n, k, m] = dice.in_turn(&[[301, 3, 250], [263, 20, 277], [5, 9, 14_000]]);
        let [a, b, kept, replaced] = [[n, k], [k, m], [n, m], [n, m]]
            .map(|shape| twin.state(Kind::PerRankState, DType::F32, &shape, |_| dice.integer(9)));
        twin.assign(&kept, of(&kept) - of(&a).matmul(&b));
        twin.assign(&replaced, of(&a).matmul(&b));
        twin.finish();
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
        let (length, dtype) = dice.in_turn(&pairs(&[64, 33], &[DType::I8, DType::F32]));
        let shape = [3, 5, length];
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
