use crate::conformance::harness::{Dice, FLOATS, ROUNDOFF, Tensor, Twin, cases, of, once};
use crate::plan::Kind;
use crate::{DType, random};

type Columns = Vec<Vec<f64>>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Gram-Schmidt that projects twice, for independent columns.
fn reference(columns: &Columns) -> Columns {
    let mut basis = Columns::new();
    for mut column in columns.iter().cloned() {
        for unit in basis.iter().chain(&basis) {
            let overlap = dot(unit, &column);
            column.iter_mut().zip(unit).for_each(|(value, unit)| *value -= overlap * unit);
        }
        let norm = dot(&column, &column).sqrt();
        basis.push(column.iter().map(|value| value / norm).collect());
    }
    basis
}

fn matrices(values: &[f64], shape: &[usize]) -> Vec<Columns> {
    let [.., rows, columns] = *shape else { unreachable!() };
    let split = |matrix: &[f64]| matrix.chunks(rows).map(<[f64]>::to_vec).collect();
    values.chunks((rows * columns).max(1)).map(split).collect()
}

/// Each matrix's columns, before and after.
fn orthonormalize(twin: &mut Twin, target: &Tensor, epsilon: f64) -> Vec<(Columns, Columns)> {
    let before = matrices(&twin.expected(&target.transpose()), &target.shape);
    twin.rig.recorder.orthonormalize(target.view.clone(), epsilon).unwrap();
    let after = matrices(&twin.adopt(&target.transpose()), &target.shape);
    twin.check_all();
    before.into_iter().zip(after).collect()
}

fn from_columns(twin: &mut Twin, columns: &[Vec<f64>]) -> Tensor {
    twin.constant(DType::F32, &[columns.len(), columns[0].len()], &columns.concat()).transpose()
}

/// Rounding two unit vectors moves their product by two roundings. Two more are for the sweep.
#[track_caller]
fn assert_orthonormal(columns: &Columns) {
    for (i, a) in columns.iter().enumerate() {
        for (j, b) in columns.iter().enumerate() {
            let error = dot(a, b) - f64::from(i == j);
            assert!(error.abs() <= 4.0 * ROUNDOFF, "columns {i} and {j} are off by {error:e}");
        }
    }
}

#[track_caller]
fn assert_spans(basis: &Columns, columns: &Columns) {
    for column in columns {
        let kept: f64 = basis.iter().map(|unit| dot(unit, column).powi(2)).sum();
        let whole = dot(column, column);
        assert!((kept - whole).abs() <= 4.0 * ROUNDOFF * basis.len() as f64 * whole);
    }
}

#[test]
fn independent_columns_match_gram_schmidt() {
    cases(90, |twin, dice| {
        let dtype = dice.in_turn(&FLOATS);
        let rows = dice.in_turn(&[1, 2, 5, 16, 17, 50, 1030]);
        let shape = [dice.batch(), vec![rows, dice.size(0..=rows.min(6))]].concat();
        let target = dice.filled(twin, dtype, &shape, Dice::real);
        // No element is above 1, so the last place of 1 bounds the rounding.
        let bound = match dtype {
            DType::F32 => 2.0 * ROUNDOFF,
            DType::F16 => 2f64.powi(-11),
            _ => 2f64.powi(-8),
        };
        for (before, after) in orthonormalize(twin, &target, 0.0) {
            for (found, expected) in after.concat().into_iter().zip(reference(&before).concat()) {
                assert!((found - expected).abs() <= bound, "{found} is not {expected}");
            }
        }
    });
}

#[test]
fn zero_dependent_huge_and_tiny_columns_become_orthonormal() {
    cases(200, |twin, dice| {
        let rows = dice.in_turn(&[1, 2, 3, 6, 8, 40]);
        let mut columns = Columns::new();
        for _ in 0..dice.size(1..=rows.min(8)) {
            let size = dice.pick(&[0.0, 1.0, 1.0, 3e38, 1e-30, 1e-42]);
            columns.push(match columns.len() {
                1.. if dice.one_in(2) => {
                    let factor = dice.pick(&[1.0, -0.5, 0.3]);
                    dice.pick(&columns).iter().map(|value| value * factor).collect()
                }
                _ => (0..rows).map(|_| dice.real() * size).collect(),
            });
        }
        let target = from_columns(twin, &columns);
        let (before, after) = &orthonormalize(twin, &target, 0.0)[0];
        assert_orthonormal(after);
        assert_spans(after, before);
    });
}

/// The third column is nearly the small difference of the first two, so errors compound.
#[test]
fn a_chain_of_nearly_dependent_columns_becomes_orthonormal() {
    cases(20, |twin, dice| {
        let matrix = twin.scratch(DType::F32, &[30, 3]);
        let [a, b, c] = [0, 1, 2].map(|index| matrix.slice(1, index, 1, 1));
        twin.upload(&matrix, |_| dice.real());
        twin.assign(&b, of(&a) + of(&b) * 1e-6);
        twin.assign(&c, (of(&b) - &a) * 1e6 + of(&c) * 1e-6);
        assert_orthonormal(&orthonormalize(twin, &matrix, 0.0)[0].1);
    });
}

#[test]
fn epsilon_is_added_to_each_norm() {
    once(|twin, _| {
        let columns = [vec![3.0, 0.0, 0.0], vec![5.0, 1.0, 0.0], vec![0.0; 3]];
        let target = from_columns(twin, &columns);
        let (_, after) = &orthonormalize(twin, &target, 1.0)[0];
        assert_eq!(after[..2], [[0.75, 0.0, 0.0], [0.0, 0.5, 0.0]]);
        assert_eq!(after[2].iter().map(|value| value.abs()).collect::<Vec<_>>(), [0.0, 0.0, 1.0]);
    });
}

#[test]
fn a_non_finite_column_stays_so_and_spares_the_rest_of_the_batch() {
    cases(3, |twin, dice| {
        let batch = dice.filled(twin, DType::F32, &[2, 20, 3], Dice::real);
        let element = batch.slice(0, 0, 1, 1).slice(1, 7, 1, 1).slice(2, 1, 1, 1);
        twin.assign(&element, dice.in_turn(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]));
        let results = orthonormalize(twin, &batch, 0.0);
        assert!(results[0].1[1].iter().any(|value| !value.is_finite()));
        assert_orthonormal(&results[1].1);
    });
}

#[test]
fn state_that_it_leaves_non_finite_has_overflowed_and_is_zeroed() {
    cases(2, |twin, dice| {
        let (columns, mut values) = (dice.in_turn(&[3, 20]), [f64::INFINITY].into_iter());
        let value = |_| values.next().unwrap_or_else(|| dice.real());
        let state = twin.state(Kind::SharedState, DType::F32, &[30, columns], value);
        twin.rig.recorder.orthonormalize(state.view.clone(), 0.0).unwrap();
        twin.rig.run(true).unwrap();
        assert!(twin.contents(&state).iter().all(|&value| value == 0.0));
    });
}

#[track_caller]
fn assert_near(found: &Columns, expected: &Columns) {
    for (found, expected) in found.concat().into_iter().zip(expected.concat()) {
        assert!((found - expected).abs() <= 2.0 * ROUNDOFF, "{found} is not {expected}");
    }
}

#[test]
fn wide_matrices_match_gram_schmidt() {
    const SHAPES: [[usize; 3]; 9] = [
        [3, 300, 5],
        [2, 32, 32],
        [1, 530, 33],
        [2, 90, 64],
        [1, 200, 65],
        [1, 140, 128],
        [2, 160, 131],
        [1, 210, 192],
        [1, 290, 261],
    ];
    cases(SHAPES.len() as u64, |twin, dice| {
        let shape = dice.in_turn(&SHAPES);
        let target = dice.filled(twin, DType::F32, &shape, Dice::real);
        // Blocks then share a Gram matrix with some that see only zeros.
        twin.assign(&target.slice(1, 0, (shape[1] - shape[2]) / 2, 1), 0.0);
        for (before, after) in orthonormalize(twin, &target, 0.0) {
            assert_near(&after, &reference(&before));
        }
    });
}

#[test]
fn zeros_become_the_same_columns_alone_or_beside_a_dependent_one() {
    cases(4, |twin, dice| {
        let [rows, columns] = dice.in_turn(&[[700, 3], [9, 4], [300, 8], [150, 70]]);
        let filler = |column: usize| {
            let stream = random::bits(column as u64, 1);
            (0..rows)
                .map(|row| f64::from(random::unit(random::bits(stream, row as u64))) - 0.5)
                .collect()
        };
        let fillers: Columns = (0..columns).map(filler).collect();
        let mut dependent = vec![vec![0.0; rows]; columns];
        dependent[..2].fill(fillers[0].clone());
        for before in [vec![vec![0.0; rows]; columns], dependent] {
            let epsilon = if before[0][0] == 0.0 { 0.5 } else { 0.0 };
            let target = from_columns(twin, &before);
            assert_near(&orthonormalize(twin, &target, epsilon)[0].1, &reference(&fillers));
        }
    });
}

/// No column is close to those before it, and yet they grow closer to dependent with each.
#[test]
fn columns_become_orthonormal_however_badly_they_are_conditioned() {
    cases(12, |twin, dice| {
        let (count, own) =
            dice.in_turn(&[(4, 0.1), (4, 0.01), (4, 1e-3), (9, 0.5), (9, 0.2), (40, 0.6)]);
        let basis =
            reference(&(0..count).map(|_| (0..90).map(|_| dice.real()).collect()).collect());
        let element = |column: usize, row: usize| {
            own * basis[column][row] - basis[..column].iter().map(|unit| unit[row]).sum::<f64>()
        };
        let columns: Columns =
            (0..count).map(|column| (0..90).map(|row| element(column, row)).collect()).collect();
        let target = from_columns(twin, &columns);
        assert_orthonormal(&orthonormalize(twin, &target, 0.0)[0].1);
    });
}

/// As the factors of a gradient are, whose singular values fall off. A GPU takes so many columns in
/// panels, and these are on both sides of where it turns to Gram-Schmidt.
#[test]
fn many_columns_of_falling_singular_values_become_orthonormal() {
    cases(3, |twin, dice| {
        let (rows, count, smallest) = (140, 130, dice.in_turn(&[1e-3, 1e-4, 1e-6]));
        let mut random =
            |len| (0..count).map(|_| (0..len).map(|_| dice.real()).collect()).collect();
        let (left, right) = (reference(&random(rows)), reference(&random(count)));
        let values =
            Vec::from_iter((0..count).map(|k| f64::powf(smallest, k as f64 / count as f64)));
        let element = |column: usize, row: usize| {
            (0..count).map(|k| left[k][row] * values[k] * right[k][column]).sum()
        };
        let columns: Columns =
            (0..count).map(|column| (0..rows).map(|row| element(column, row)).collect()).collect();
        let target = from_columns(twin, &columns);
        let (before, after) = &orthonormalize(twin, &target, 0.0)[0];
        assert_orthonormal(after);
        assert_spans(after, before);
    });
}

#[test]
fn epsilon_shortens_independent_columns_by_what_is_left_of_each() {
    cases(2, |twin, dice| {
        let count = dice.in_turn(&[3, 6]);
        let element = |column, row| if row == column { 3.0 } else { f64::from(row < column) };
        let columns: Columns =
            (0..count).map(|column| (0..8).map(|row| element(column, row)).collect()).collect();
        let target = from_columns(twin, &columns);
        let unit = |column| (0..8).map(|row| 0.75 * f64::from(row == column)).collect();
        assert_near(&orthonormalize(twin, &target, 1.0)[0].1, &(0..count).map(unit).collect());
    });
}
