use super::*;

const SHAPES: &[&[usize]] = &[&[37, 53], &[37], &[24, 3, 3, 3], &[3, 4], &[70, 17]];
const BLOCK: usize = 16;

/// Rounds factors along their columns, and notes whether f32 may have rounded any another way.
struct Rounder {
    format: &'static str,
    has_doubt: bool,
}

impl Rounder {
    fn round(&mut self, factor: &Matrix, by: impl Fn(&[f64]) -> Rounded) -> Matrix {
        let columns = factor.transposed();
        let rounded = Vec::from_iter(columns.values.chunks(factor.rows).map(by));
        self.has_doubt |= rounded.iter().any(Rounded::has_doubt);
        let values = rounded.into_iter().flat_map(|column| column.values).collect();
        Matrix::new(columns.rows, values).transposed()
    }

    /// What each rank sends, and their mean as it comes back.
    fn mean(&mut self, factors: impl Iterator<Item = Matrix>) -> (Vec<Matrix>, Matrix) {
        let format = self.format;
        let round = |factor| self.round(&factor, |column| Rounded::new(format, column, BLOCK));
        let sent: Vec<_> = factors.map(round).collect();
        let exact = mean(&Vec::from_iter(sent.iter().map(|factor| factor.values.clone())));
        let result = self.round(&Matrix::new(sent[0].rows, exact), |column| {
            Rounded::of_mean(format, column, BLOCK, sent.len())
        });
        (sent, result)
    }
}

/// The output, Q and the residuals, from the ranks' gradients plus residuals. None if in doubt.
fn reference(format: &'static str, matrices: &[Matrix], q: &Matrix) -> Option<Vec<Vec<f64>>> {
    let (mut rounder, q) = (Rounder { format, has_doubt: false }, q.orthonormalized(0.0));
    let p = rounder.mean(matrices.iter().map(|matrix| matrix.times(&q))).1.orthonormalized(0.0);
    let (sent, q) = rounder.mean(matrices.iter().map(|matrix| matrix.transposed().times(&p)));
    let residuals = matrices.iter().zip(sent).map(|(matrix, own)| {
        let part = p.times(&own.transposed()).values;
        matrix.values.iter().zip(part).map(|(value, part)| value - part).collect()
    });
    let all = [p.times(&q.transposed()).values, q.values].into_iter().chain(residuals);
    (!rounder.has_doubt).then(|| all.collect())
}

#[test]
fn matches_the_float64_reference_in_each_format() {
    for format in FORMATS {
        let (mut checked, mut all) = (0, 0);
        for (ranks, rank) in [(1, 1), (2, 2), (3, 3), (4, 2)] {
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
                let qs = [0, 2, 4].map(|index| (index, group.state(&format!("p{index}"), "q")));
                let (output, residuals) = (wide(&group.step(&inputs)), group.residuals());
                for (index, q) in qs {
                    let (span, n) = (group.span(index), SHAPES[index][0]);
                    let matrix = |sum: &Vec<f64>| Matrix::new(n, sum[span.clone()].to_vec());
                    let matrices = Vec::from_iter(sums.iter().map(matrix));
                    let q = Matrix::new(span.len() / n, q.unwrap());
                    all += 1;
                    let Some(expected) = reference(format, &matrices, &q) else { continue };
                    checked += 1;
                    let q = group.state(&format!("p{index}"), "q").unwrap();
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
fn factors_take_four_and_a_quarter_bits_for_each_element() {
    let config = Config::new("powersgd-quantized").unwrap();
    let mut group = Group::new(&config, &model(&[&[256, 512]]), 4);
    group.seeded_step(0);
    // Three quarters leave in an all-to-all, and as much again in an all-gather.
    assert_eq!(group.stats().link_bytes, (256 + 512) * 64 * 17 / 32 * 3 / 2);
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
