use super::*;

const SIDE: usize = 24;

/// A square gradient whose matrix rank is `rank`.
fn low_rank(rank: usize, seed: u64) -> Vec<f32> {
    let factors = gradients(&model(&[&[SIDE, rank]]), 2, seed);
    let [left, right] = [0, 1].map(|index| Matrix::new(SIDE, wide(&factors[index])));
    left.times(&right.transposed()).values.into_iter().map(|value| value as f32).collect()
}

fn square_groups() -> [Group; 2] {
    ["powersgd", "powersgd-batched"].map(|hook| {
        let config = builtin(hook).option("matrix_approximation_rank", 3);
        Group::new(&config, &model(&[&[SIDE, SIDE]]), 2)
    })
}

#[track_caller]
fn assert_passes_whole(group: &mut Group, gradient: Vec<f32>) {
    let output = group.step(&[gradient.clone(), gradient.clone()]);
    assert_close(&output, &wide(&gradient), TOLERANCE, "a gradient within the rank");
}

#[test]
fn zeros_come_back_as_zeros_and_the_full_rank_returns() {
    for mut group in square_groups() {
        for _ in 0..2 {
            assert_eq!(group.step(&vec![vec![0.0; SIDE * SIDE]; 2]), [0.0; SIDE * SIDE]);
        }
        assert_passes_whole(&mut group, low_rank(3, 1));
    }
}

#[test]
fn dependent_columns_do_not_cost_later_steps_their_rank() {
    let mut one_element = vec![0.0; SIDE * SIDE];
    one_element[5] = 1.0;
    let mut errors = [const { Vec::new() }; 2];
    for seed in 0..9 {
        for (mut group, errors) in square_groups().into_iter().zip(&mut errors) {
            assert_passes_whole(&mut group, vec![1.0; SIDE * SIDE]);
            assert_passes_whole(&mut group, low_rank(1, 1));
            assert_passes_whole(&mut group, one_element.clone());
            let gradient = low_rank(3, seed);
            let output = group.step(&[gradient.clone(), gradient.clone()]);
            errors.push(
                output.iter().zip(gradient).fold(0f32, |most, (a, b)| most.max((a - b).abs())),
            );
        }
    }
    // A lost rank would spoil every draw. An unrelated Q magnifies rounding in only a few, by the
    // condition number of a random matrix.
    for mut errors in errors {
        errors.sort_by(f32::total_cmp);
        assert!(f64::from(errors[errors.len() / 2]) <= TOLERANCE, "{errors:?}");
    }
}

#[test]
fn values_whose_squares_leave_f32_still_match_the_reference() {
    for scale in [1e30, 1e-30] {
        let config = powersgd(3).option("start_powerSGD_iter", 1);
        let mut group = Group::new(&config, &model(&[&[30, 41]]), 2);
        let mut reference = start_reference(&mut group);
        for step in 1..4 {
            let inputs = scaled(&group.gradients(step), scale);
            let tolerance = TOLERANCE * f64::from(scale);
            assert_close(&group.step(&inputs), &reference.step(&inputs), tolerance, "output");
        }
    }
}

#[test]
fn scalars_and_vectors_survive_being_compressed() {
    let config = powersgd(4).option("min_compression_rate", 0);
    let mut group = Group::new(&config, &model(&[&[], &[0, 4], &[9], &[4, 0], &[1, 7]]), 3);
    for step in 0..3 {
        let inputs = group.gradients(step);
        assert_close(&group.step(&inputs), &mean(&inputs), TOLERANCE, "output");
    }
    assert_eq!(group.state("p0", "q").map(|q| q.len()), Some(1));
}

#[test]
fn a_channels_last_weight_is_compressed_in_memory_order() {
    let logical = Parameter::new("p0", &[16, 4, 3, 5], DType::F32).with_strides(&[60, 1, 20, 4]);
    let mut channels_last = Group::new(&powersgd(2), &[logical], 2);
    let mut contiguous = Group::new(&powersgd(2), &model(&[&[16, 3, 5, 4]]), 2);
    for step in 0..3 {
        assert_eq!(channels_last.seeded_step(step), contiguous.seeded_step(step));
    }
    assert_eq!(channels_last.stats().sent_bytes, 3 * 4 * (16 + 60) * 2);
}
