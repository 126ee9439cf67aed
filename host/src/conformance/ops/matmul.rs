use crate::DType;
use crate::conformance::harness::{Dice, FLOATS, ROUNDOFF, Tensor, Twin, cases, of, pairs};
use crate::plan::{Binary, Kind, Matmul, Op, Reduction, Streamed};

/// `[n, k, m]`, skinny in some of them, and around the kernels' block sizes in the others.
fn sizes(dice: &mut Dice) -> [usize; 3] {
    let sizes = match dice.one_in(10) {
        true => [dice.size(1..=3), dice.size(1..=9), 1030],
        false => [
            dice.in_turn(&[1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 0]),
            dice.in_turn(&[1, 2, 4, 7, 15, 16, 17, 33]),
            dice.in_turn(&[1, 3, 16, 31, 32, 49, 64, 65, 115, 130]),
        ],
    };
    let order = dice.order(3);
    [0, 1, 2].map(|at| sizes[order[at]])
}

/// Factors whose batch axes broadcast, and the shape of a target for their product.
fn factors(
    twin: &mut Twin,
    dice: &mut Dice,
    dtypes: &[DType],
    value: fn(&mut Dice) -> f64,
) -> (Tensor, Tensor, Vec<usize>) {
    let ([n, k, m], batch) = (sizes(dice), dice.batch());
    let [a, b] = [[n, k], [k, m]].map(|matrix| {
        let (dtype, shape) = (dice.pick(dtypes), [&dice.smaller(&batch)[..], &matrix].concat());
        dice.filled(twin, dtype, &shape, value)
    });
    (a, b, [&batch[..], &[n, m]].concat())
}

fn products(twin: &Twin) -> impl Iterator<Item = &Matmul> {
    let ops = twin.rig.plans.iter().flat_map(|task| &task.plan().ops);
    ops.filter_map(|op| if let Op::Matmul(matmul) = op { Some(&**matmul) } else { None })
}

fn streamed(twin: &Twin) -> Vec<Streamed> {
    products(twin).map(|matmul| matmul.streamed).collect()
}

/// In any order, a sum of k products is within k roundings of |a| |b|. The reference and the
/// bound add one each.
fn check_product(twin: &mut Twin, a: &Tensor, b: &Tensor) {
    let product = twin.evaluate(of(a).matmul(b));
    let roundings = (a.shape[a.shape.len() - 1] + 2) as f64;
    let bounds = twin.expected(of(a).abs().matmul(of(b).abs()) * (roundings * ROUNDOFF));
    twin.check_within(&product, &bounds);
}

#[test]
fn products_of_reals_are_within_the_bound_for_f32_sums() {
    cases(150, |twin, dice| {
        let (a, b, _) = factors(twin, dice, &FLOATS, Dice::real);
        check_product(twin, &a, &b);
    });
}

#[test]
fn products_of_integers_are_exact_with_prologues_and_epilogues() {
    cases(280, |twin, dice| {
        let dtypes = if dice.one_in(2) { &DType::ALL[..] } else { &[DType::F32] };
        let (a, b, shape) = factors(twin, dice, dtypes, |dice| dice.integer(5));
        let (dtype, bias_shape) = (dice.pick(dtypes), dice.smaller(&shape));
        let target = dice.filled(twin, dtype, &shape, |dice| dice.integer(5));
        let bias = dice.filled(twin, dtype, &bias_shape, |dice| dice.integer(5));
        let product = || of(&a).matmul(&b);
        let tree = match dice.in_turn(&[0, 1, 2, 3, 4, 5, 6]) {
            0 | 1 => product(),
            2 => product() * 0.5 + of(&target) * -2.0,
            3 => (of(&a).abs() - 1.0).matmul(of(&b) * &b),
            4 => of(&bias).binary(Binary::Less, 0.0).select(product(), &target),
            5 => product() - of(&a).abs().matmul(&b) + &bias,
            _ => product().reduce(Reduction::Sum, None),
        };
        twin.assign(&target, tree);
        twin.check_all();
    });
}

#[test]
fn a_product_may_replace_its_own_factor() {
    cases(6, |twin, dice| {
        let size = dice.in_turn(&[1, 5, 40]);
        let a = dice.filled(twin, DType::F32, &[size, size], |dice| dice.integer(2));
        twin.assign(&a, of(&a).matmul(&a.transpose()));
        twin.assign(
            &a,
            of(&a).matmul(&a).matmul(of(&a).binary(Binary::Less, 0.0)) - &a.transpose(),
        );
        twin.check_all();
    });
}

#[test]
fn each_streamed_operand_spans_chunks() {
    const SHAPES: [([usize; 3], Streamed); 4] = [
        ([1031, 523, 3], Streamed::A),
        ([3, 1031, 523], Streamed::B),
        ([1031, 2, 523], Streamed::Target),
        ([2, 270_000, 2], Streamed::A),
    ];
    cases(SHAPES.len() as u64, |twin, dice| {
        let ([n, k, m], expected) = dice.in_turn(&SHAPES);
        let (a, b) = (twin.scratch(DType::F32, &[n, k]), twin.scratch(DType::F32, &[k, m]));
        twin.upload(&a, |_| dice.integer(4));
        twin.upload(&b, |_| dice.integer(4));
        let product = twin.evaluate(of(&a).matmul(&b) + 1.0);
        twin.check(&product);
        assert_eq!(streamed(twin), [expected]);
    });
}

#[test]
fn a_column_major_factor_is_streamed_in_memory_order() {
    cases(2, |twin, dice| {
        let rank = dice.in_turn(&[2, 12]);
        let (large, p) =
            (twin.scratch(DType::F32, &[301, 77]), twin.scratch(DType::F32, &[301, rank]));
        twin.upload(&large, |_| dice.real());
        twin.upload(&p, |_| dice.real());
        check_product(twin, &large.transpose(), &p);
        assert_eq!(streamed(twin), [Streamed::B]);
    });
}

#[test]
fn factors_that_are_reused_are_kept_and_rearranged() {
    const SHAPES: [[&[usize]; 2]; 5] = [
        [&[50, 300], &[300, 33]],
        [&[70, 11], &[11, 131]],
        [&[20, 70], &[70, 100]],
        [&[29, 29], &[23, 29, 70]],
        [&[7, 40, 40], &[7, 40, 81]],
    ];
    cases(SHAPES.len() as u64, |twin, dice| {
        let [a, b] = dice.in_turn(&SHAPES).map(|shape| twin.scratch(DType::F32, shape));
        twin.upload(&a, |_| dice.real());
        twin.upload(&b, |_| dice.real());
        check_product(twin, &a, &b);
    });
}

#[test]
fn a_sum_before_a_product_and_one_after_it_are_exact() {
    const SHAPES: [[usize; 2]; 4] = [[9, 16], [23, 37], [258, 256], [13, 1030]];
    cases(24, |twin, dice| {
        let (rank, [n, m]) = dice.in_turn(&pairs(&[1, 2, 3, 4, 7, 9], &SHAPES));
        let gradients = twin.gradients(DType::F32, &[&[n, m]], |_| dice.integer(4));
        let [input, output] = &gradients[0];
        let sum = twin.state(Kind::PerRankState, DType::F32, &[n, m], |_| dice.integer(4));
        let q = twin.state(Kind::SharedState, DType::F32, &[m, rank], |_| dice.integer(2));
        let p = twin.state(Kind::SharedState, DType::F32, &[n, rank], |_| 0.0);
        twin.assign(&sum, of(&sum) * 0.5 + input);
        twin.assign(&p, of(&sum).matmul(&q));
        twin.assign(output, of(&p).matmul(&q.transpose()));
        twin.assign(&sum, of(&sum) - of(output) * 2.0);
        twin.finish();
    });
}

/// Which of the bucket's products ranks may round differently, as a GPU's tensor cores do.
fn may_differ(twin: &Twin) -> Vec<bool> {
    products(twin).map(|matmul| matmul.may_differ).collect()
}

/// The sums and the outer products of a step of power iteration, on a stack of matrices. A GPU has
/// other kernels for the factors that are shared than for those that are a rank's own.
fn check_low_rank_update(twin: &mut Twin, dice: &mut Dice, stack: &[usize], rank: usize) {
    let [n, m] = [rank + 9, if rank.is_multiple_of(4) { 324 } else { 277 }];
    let shape = |rows, columns| [stack, &[rows, columns]].concat();
    let mut gradients = twin.gradients(DType::F32, &[&shape(n, m)], |_| dice.integer(1));
    let [input, output] = gradients.remove(0);
    let mut state = |kind, rows, columns| {
        twin.state(kind, DType::F32, &shape(rows, columns), |_| dice.integer(1))
    };
    let sum = state(Kind::PerRankState, n, m);
    let [own, shared, [left, right]] = [Kind::PerRankState, Kind::SharedState, Kind::SharedState]
        .map(|kind| [n, m].map(|rows| state(kind, rows, rank)));
    for [p, q] in [&own, &shared] {
        twin.assign(&sum, of(&sum) + &input);
        twin.assign(p, of(&sum).matmul(&right));
        twin.assign(q, of(&sum.transpose()).matmul(&left) / 2.0);
    }
    twin.assign(&output, of(&left).matmul(&right.transpose()));
    twin.assign(&sum, of(&sum) - &output);
    twin.assign(&sum, of(&sum) - of(&left).matmul(&own[1].transpose()));
    twin.finish();
    assert_eq!(may_differ(twin), [true, true, false, false, false, true]);
}

/// Widths on both sides of each tile's, over matrices that are aligned or not and have ragged tiles.
#[test]
fn a_low_rank_update_is_exact_at_every_thin_width() {
    const RANKS: [usize; 10] = [4, 5, 32, 33, 64, 68, 128, 131, 256, 260];
    cases(RANKS.len() as u64, |twin, dice| {
        let rank = dice.in_turn(&RANKS);
        check_low_rank_update(twin, dice, &[], rank);
    });
}

#[test]
fn a_low_rank_update_of_stacked_matrices_is_exact() {
    const CASES: [(&[usize], usize); 3] = [(&[3], 3), (&[2, 2], 12), (&[2], 40)];
    cases(CASES.len() as u64, |twin, dice| {
        let (stack, rank) = dice.in_turn(&CASES);
        check_low_rank_update(twin, dice, stack, rank);
    });
}

/// A GPU may use tensor cores here, whose own precision is 2^-11, and whose sums round toward zero.
/// With terms of one sign, either would show in the mean error.
#[test]
fn a_product_that_ranks_may_round_differently_keeps_the_precision_of_f32() {
    const SIZES: [[usize; 3]; 4] = [[70, 320, 40], [72, 500, 90], [140, 33, 150], [35, 35, 70]];
    cases(SIZES.len() as u64, |twin, dice| {
        let [n, k, m] = dice.in_turn(&SIZES);
        let mut gradients = twin.gradients(DType::F32, &[&[n, k]], |_| dice.real().abs());
        let [a, _] = gradients.remove(0);
        let b = twin.state(Kind::SharedState, DType::F32, &[k, m], |_| dice.real().abs());
        let product = twin.state(Kind::PerRankState, DType::F32, &[n, m], |_| 0.0);
        twin.assign(&product, of(&a).matmul(&b));
        let (expected, found) = (twin.expected(&product), twin.read(&product));
        assert_eq!(may_differ(twin), [true]);

        let errors =
            found.iter().zip(expected).map(|(found, exact)| (found / exact - 1.0) / ROUNDOFF);
        let errors = Vec::from_iter(errors);
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        assert!(errors.iter().all(|error| error.abs() <= (k + 2) as f64), "{errors:?}");
        assert!(mean.abs() <= 8.0, "the mean error is {mean} roundings");
    });
}

#[test]
fn such_a_product_takes_the_largest_f32_and_keeps_what_is_not_finite() {
    cases(4, |twin, dice| {
        let value = dice.in_turn(&[f32::MAX.into(), f64::INFINITY, f64::NEG_INFINITY, f64::NAN]);
        let [input, _] = twin.gradients(DType::F32, &[&[50, 60]], |_| 0.25).remove(0);
        let (factor, product) =
            (twin.scratch(DType::F32, &[60, 40]), twin.scratch(DType::F32, &[50, 40]));
        twin.assign(&factor.slice(0, 7, 1, 1), value);
        twin.assign(&product, of(&input).matmul(&factor));
        twin.sum_over_ranks(&product);
        let is_right = |found: f64| match value.is_finite() {
            true => (found / (0.25 * value) - 1.0).abs() <= 8.0 * ROUNDOFF,
            false => !found.is_finite(),
        };
        assert!(twin.read(&product).into_iter().all(is_right));
        assert_eq!(may_differ(twin), [true]);
    });
}

#[test]
fn the_chunks_of_a_matrix_are_multiplied_where_they_are() {
    cases(3, |twin, dice| {
        let [a, b] = dice.in_turn(&[[64, 64], [29, 64], [16, 7]]);
        let mut state = |shape: &[usize]| {
            twin.state(Kind::PerRankState, DType::F32, shape, |_| dice.integer(2))
        };
        let (matrix, left, right) = (state(&[2, a, 3, b]), state(&[a, a]), state(&[b, b]));
        let chunks = matrix.permute(&[0, 2, 1, 3]);
        let spectra = twin.evaluate(of(&left).matmul(of(&chunks).matmul(&right.transpose())));
        twin.assign(&chunks, of(&chunks) - of(&left.transpose()).matmul(&spectra));
        twin.finish();
    });
}
