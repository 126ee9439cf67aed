use super::*;

const SHAPES: &[&[usize]] = &[&[37, 53], &[150], &[16, 3, 3, 3], &[], &[3, 4], &[130, 70]];

/// Each chunk's places in its tensor, with `None` for padding. A side is at most the tensor's own.
fn chunks(shape: &[usize], side: usize) -> Vec<Vec<Option<usize>>> {
    let length: usize = shape.iter().product();
    let (n, sides) = if shape.len() < 2 { (1, [1, side * side]) } else { (shape[0], [side; 2]) };
    let (m, height) = (length / n, sides[0].min(n));
    let width = sides[1].min(m);
    let chunk = |(top, left): (usize, usize)| {
        let cells = (0..height * width).map(|at| (top + at / width, left + at % width));
        cells.map(|(row, column)| (row < n && column < m).then_some(row * m + column)).collect()
    };
    let corners =
        (0..n).step_by(height).flat_map(|top| (0..m).step_by(width).map(move |left| (top, left)));
    corners.map(chunk).collect()
}

/// What a rank sends of one tensor. What f32 may have rounded another way is NaN.
fn sent(error: &[f64], shape: &[usize], side: usize, k: usize) -> Vec<f64> {
    let mut sent = vec![0.0; error.len()];
    for places in chunks(shape, side) {
        let values = Vec::from_iter(places.iter().map(|place| place.map_or(0.0, |at| error[at])));
        let chosen = largest(&values, k);
        let picked = Vec::from_iter(chosen.iter().map(|&at| values[at]));
        let rounded = Rounded::new("int2", &picked, k);
        for (index, &at) in chosen.iter().enumerate() {
            let value = if rounded.in_doubt[index] { f64::NAN } else { rounded.values[index] };
            places[at].iter().for_each(|&place| sent[place] = value);
        }
    }
    sent
}

#[track_caller]
fn assert_close_where_certain(found: &[f64], expected: &[f64], case: &str) {
    let certain = found.iter().zip(expected).filter(|(_, expected)| !expected.is_nan());
    let (found, certain): (Vec<f64>, Vec<f64>) = certain.unzip();
    assert!(expected.len() - certain.len() < expected.len() / 50, "{case}: too much is in doubt");
    assert_close(&found, &certain, TOLERANCE, case);
}

#[test]
fn matches_the_float64_reference() {
    for (ranks, side, k, decay) in
        [(1, 64, 64, 0.95), (2, 8, 5, 0.5), (3, 64, 64, 1.0), (4, 7, 9, 0.0)]
    {
        let config = builtin("sparseloco")
            .option("chunk", side as i64)
            .option("topk", k as i64)
            .option("error_decay", decay);
        let mut group = Group::new(&config, &model(SHAPES), ranks);
        for step in 0..STEPS {
            let (inputs, mut errors) = (group.gradients(step), group.residuals());
            let send = |(error, input): (&mut Vec<f64>, &Vec<f32>)| {
                error.iter_mut().zip(input).for_each(|(e, &g)| *e = decay * *e + f64::from(g));
                let of_tensor = |index| sent(&error[group.span(index)], SHAPES[index], side, k);
                let all: Vec<f64> = (0..SHAPES.len()).flat_map(of_tensor).collect();
                error.iter_mut().zip(&all).for_each(|(error, sent)| *error -= sent);
                all
            };
            let all: Vec<_> = errors.iter_mut().zip(&inputs).map(send).collect();

            let case = format!("{ranks} ranks, {k} of {side} x {side}, step {step}");
            assert_close_where_certain(&wide(&group.step(&inputs)), &mean(&all), &case);
            assert_close_where_certain(&group.residuals().concat(), &errors.concat(), &case);
        }
    }
}

#[test]
fn a_chunk_takes_14_bits_for_each_element_sent_and_two_scales() {
    let mut group = Group::new(&builtin("sparseloco"), &model(&[&[128, 100], &[5000]]), 2);
    group.seeded_step(0);
    assert_eq!(group.stats().sent_bytes, (4 + 2) * (64 * 14 / 8 + 4));
    assert!(group.ranks[0].claims().applies_momentum);
}
