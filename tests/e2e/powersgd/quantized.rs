use super::*;

const SHAPES: &[&[usize]] = &[&[37, 53], &[37], &[24, 3, 3, 3], &[3, 4], &[70, 17]];
const BLOCK: usize = 16;

/// What each rank sends of its factor, their mean, and that rounded to the nearest. None if f32
/// may have rounded any another way.
fn exchange(format: &str, factors: impl Iterator<Item = Matrix>) -> Option<[Vec<Matrix>; 2]> {
    let factors = Vec::from_iter(factors.map(|factor| factor.transposed()));
    let (rank, len) = (factors[0].rows, factors[0].values.len());
    let has_columns = rank >= 16 || ["int2", "sign"].contains(&format);
    let tiling = Tiling { columns: len / rank, tile: [BLOCK.min(rank), BLOCK], has_columns };
    let exchange = tiling.exchange(format, factors.iter().map(|factor| &factor.values[..]));
    let has_doubt = exchange.result.has_doubt();
    let matrix = |values| Matrix::new(rank, values).transposed();
    let sent = exchange.sent.into_iter().map(|sent| matrix(sent.values)).collect();
    (!has_doubt).then(|| [sent, [exchange.mean, exchange.result.values].map(matrix).into()])
}

/// The output, Q and the residuals, from the ranks' gradients plus residuals. None if in doubt.
fn reference(
    format: &str,
    matrices: &[Matrix],
    q: &Matrix,
    found: &[f64],
) -> Option<Vec<Vec<f64>>> {
    let q = q.orthonormalized(0.0);
    let [_, means] = exchange(format, matrices.iter().map(|matrix| matrix.times(&q)))?;
    let p = means[1].orthonormalized(0.0);
    let [sent, mut means] =
        exchange(format, matrices.iter().map(|matrix| matrix.transposed().times(&p)))?;
    let mut q = means.remove(1);
    if ["int8", "int4", "int3"].contains(&format) {
        // By chance an error is under one step, where the largest to the nearest is nearly half.
        let errors =
            q.values.iter().zip(&means[0].values).map(|(near, exact)| (near - exact).abs());
        assert_close(found, &means[0].values, 3.0 * errors.fold(TOLERANCE, f64::max), format);
        q.values = found.into();
    }
    let residuals = matrices.iter().zip(sent).map(|(matrix, own)| {
        let part = p.times(&own.transposed()).values;
        matrix.values.iter().zip(part).map(|(value, part)| value - part).collect()
    });
    Some([p.times(&q.transposed()).values, q.values].into_iter().chain(residuals).collect())
}

#[test]
fn matches_the_float64_reference_in_each_format() {
    for format in FORMATS {
        let (mut checked, mut all) = (0, 0);
        for (ranks, rank) in [(1, 1), (2, 2), (3, 3), (4, 2), (2, 16)] {
            let config = builtin("powersgd-quantized")
                .option("format", format)
                .option("matrix_approximation_rank", rank)
                .option("block_size", BLOCK as i64)
                .option("start_powerSGD_iter", 1);
            let mut group = Group::new(&config, &model(SHAPES), ranks);
            group.seeded_step(0);
            for step in 1..5 {
                // Each step starts from the hook's state, which the step before has checked.
                let (inputs, mut sums) = (group.uneven_gradients(step), group.residuals());
                sums.iter_mut().zip(&inputs).for_each(|(sum, input)| add(sum, input));
                let factored = if rank < 16 { &[0, 2, 4][..] } else { &[0] };
                let qs = Vec::from_iter(
                    factored.iter().map(|&index| (index, group.state(&format!("p{index}"), "q"))),
                );
                let (output, residuals) = (wide(&group.step(&inputs)), group.residuals());
                for (index, q) in qs {
                    let (span, n) = (group.span(index), SHAPES[index][0]);
                    let matrix = |sum: &Vec<f64>| Matrix::new(n, sum[span.clone()].to_vec());
                    let matrices = Vec::from_iter(sums.iter().map(matrix));
                    let before = Matrix::new(span.len() / n, q.unwrap());
                    let q = group.state(&format!("p{index}"), "q").unwrap();
                    all += 1;
                    let Some(expected) = reference(format, &matrices, &before, &q) else {
                        continue;
                    };
                    checked += 1;
                    let own = residuals.iter().map(|residual| &residual[span.clone()]);
                    let found = [&output[span.clone()], &q].into_iter().chain(own);
                    let case = format!("{format}, {ranks} ranks, step {step}, p{index}");
                    for (found, expected) in found.zip(&expected) {
                        assert_close(found, expected, TOLERANCE, &case);
                    }
                }
            }
        }
        assert!(checked >= all / 2, "{format}: only {checked} of {all} were checked");
    }
}

/// A bias would grow in proportion to the steps, and chance only with their root.
#[test]
fn what_the_last_rounding_loses_does_not_pile_up() {
    const STEPS: usize = 400;
    let mut group = Group::new(&builtin("powersgd-quantized"), &model(&[&[40, 30]]), 2);
    let wave = |at: usize| ((at * at) as f32).sin();
    let of_rank_one = Vec::from_iter((0..1200).map(|at| wave(at / 30) * wave(50 + at % 30)));
    let inputs = [1.0, 1.37].map(|size| scaled(std::slice::from_ref(&of_rank_one), size).remove(0));
    let mut total = vec![0.0; 1200];
    (0..STEPS).for_each(|_| add(&mut total, &group.step(&inputs)));
    add(&mut total, &mean(&group.residuals()));
    total.iter_mut().for_each(|total| *total /= STEPS as f64);
    assert_close(&total, &mean(&inputs), 0.015, "a tenth of a step between codes");
}

#[test]
fn a_matrix_that_factors_would_not_shrink_travels_as_under_quantize() {
    let parameters = model(&[&[128, 128], &[50], &[3, 4], &[129, 256]]);
    let [mut factored, mut rounded] = ["powersgd-quantized", "quantize"].map(|name| {
        Group::new(&Config::new(name).unwrap().option("block_size", 64), &parameters, 3)
    });
    let end = factored.span(2).end;
    assert_eq!(factored.seeded_step(0)[..end], rounded.seeded_step(0)[..end]);
    let has_state = ["p0", "p1", "p2", "p3"].map(|name| factored.state(name, "residual").is_some());
    assert_eq!(has_state, [false, false, false, true]);
}

#[test]
fn factors_take_four_and_three_eighths_bits_for_each_element() {
    let config = Config::new("powersgd-quantized").unwrap();
    let mut group = Group::new(&config, &model(&[&[512, 1024]]), 4);
    group.seeded_step(0);
    // Three quarters leave in an all-to-all, and as much again in an all-gather.
    assert_eq!(group.stats().link_bytes, (512 + 1024) * 64 * 35 / 64 * 3 / 2);
}

#[test]
fn zeros_come_back_as_zeros_and_later_gradients_get_the_full_rank() {
    let config = builtin("powersgd-quantized").option("format", "int8");
    let mut group = Group::new(&config, &model(&[&[40, 30]]), 2);
    assert_eq!(group.step(&vec![vec![0.0; 1200]; 2]), [0.0; 1200]);
    let wave = |length: usize, seed: usize| {
        Vec::from_iter((0..2 * length).map(|at| ((at * at + seed) as f64).sin()))
    };
    let of_rank_two = Matrix::new(40, wave(40, 1)).times(&Matrix::new(2, wave(30, 2))).values;
    let input = Vec::from_iter(of_rank_two.iter().map(|&value| value as f32));
    assert_close(&group.step(&[input.clone(), input]), &of_rank_two, 0.05, "8-bit factors");
}
