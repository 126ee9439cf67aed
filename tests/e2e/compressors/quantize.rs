use super::*;

const SHAPES: &[&[usize]] =
    &[&[37, 53], &[37], &[16, 3, 3, 3], &[], &[1, 1], &[3, 4], &[64, 40], &[2, 32, 33]];
const UNBIASED: [(&str, f64); 3] = [("int8", 127.0), ("int4", 7.0), ("int3", 3.0)];

fn quantize(format: &str) -> Config {
    builtin("quantize").option("format", format)
}

/// Checks one step of rounding to the nearest. Returns how many elements were in doubt, and so
/// not checked.
fn check_step(group: &mut Group, format: &str, side: usize, feeds_back: bool, seed: u64) -> usize {
    let (inputs, mut sums) = (group.uneven_gradients(seed), group.residuals());
    sums.iter_mut().zip(&inputs).for_each(|(sum, input)| add(sum, input));
    let (output, residuals, ranks) = (group.step(&inputs), group.residuals(), inputs.len());
    let case = format!("{format} in tiles of {side} on {ranks} ranks, step {seed}");

    let mut unchecked = 0;
    for (index, shape) in SHAPES.iter().enumerate() {
        let span = group.span(index);
        let [rows, columns] = match **shape {
            [] | [_] => {
                assert_close(&output[span.clone()], &mean(&inputs)[span], TOLERANCE, &case);
                continue;
            }
            [_, rows, columns] => [rows, columns],
            _ => [shape[0], span.len() / shape[0]],
        };
        let fits = |height: &usize| shape.len() != 3 || rows % height == 0;
        let tile = [(1..=side.min(rows)).rfind(fits).unwrap(), side];
        let tiling = Tiling { columns, tile, has_columns: true };
        let exchange = tiling.exchange(format, sums.iter().map(|sum| &sum[span.clone()]));
        for (at, place) in span.enumerate() {
            if exchange.result.in_doubt[at] {
                unchecked += 1;
                continue;
            }
            assert_close(&[output[place]], &[exchange.result.values[at]], TOLERANCE, &case);
            // The second error goes to one rank.
            let error = ranks as f64 * (exchange.mean[at] - exchange.result.values[at]);
            let extra = |rank: usize| {
                let left = sums[rank][place] - exchange.sent[rank].values[at];
                residuals[rank][place] - if feeds_back { left } else { 0.0 }
            };
            let mut extras = Vec::from_iter((0..ranks).map(extra));
            extras.sort_by(|a, b| b.abs().total_cmp(&a.abs()));
            extras[0] -= if feeds_back { error } else { 0.0 };
            assert_close(&extras, &vec![0.0; ranks], TOLERANCE, &case);
        }
    }
    unchecked
}

#[test]
fn rounding_to_the_nearest_matches_the_float64_reference_in_each_format() {
    let cases = [(1, 200, false), (2, 128, true), (3, 7, true), (4, 64, false), (9, 32, true)];
    for format in FORMATS {
        for (ranks, side, feeds_back) in cases {
            // Without feedback these are rounded by chance.
            let feeds_back = feeds_back || UNBIASED.iter().any(|&(name, _)| name == format);
            let config = quantize(format)
                .option("block_size", side as i64)
                .option("use_error_feedback", feeds_back);
            let mut group = Group::new(&config, &model(SHAPES), ranks);
            let steps = (0..3).map(|seed| check_step(&mut group, format, side, feeds_back, seed));
            let (unchecked, all) = (steps.sum::<usize>(), 3 * group.span(SHAPES.len() - 1).end);
            assert!(unchecked < all / 5, "{format}, {ranks} ranks: {unchecked} of {all} unchecked");
        }
    }
}

#[test]
fn the_mean_of_many_results_converges_to_the_gradient_whatever_its_outliers() {
    const RESULTS: usize = 1000;
    const SIDES: [usize; 2] = [140, 150];
    let size = |at: usize| {
        let of_row = match at / SIDES[1] % 47 {
            3 => 1e3,
            9 => 1e-3,
            _ => 1.0,
        };
        of_row
            * match at % SIDES[1] % 61 {
                5 => 1e3,
                7 => 1e-3,
                _ => 1.0,
            }
    };
    for ((format, top), ranks) in UNBIASED.into_iter().zip([1, 3, 2]) {
        let mut group = Group::new(&quantize(format), &model(&[&SIDES]), ranks);
        let mut inputs = group.gradients(0);
        for input in &mut inputs {
            input.iter_mut().enumerate().for_each(|(at, value)| *value *= size(at) as f32);
        }
        let exact = mean(&inputs);
        let [mut sums, mut squares] = [(); 2].map(|()| vec![0.0; exact.len()]);
        for _ in 0..RESULTS {
            for (at, value) in wide(&group.step(&inputs)).into_iter().enumerate() {
                // In steps of a code, for an element of its row's and its column's size.
                let error = (value - exact[at]) / size(at) * top;
                (sums[at], squares[at]) = (sums[at] + error, squares[at] + error * error);
            }
        }

        let count = RESULTS as f64;
        let mut deviations = Vec::from_iter(squares.iter().map(|sum| (sum / count).sqrt()));
        let mut scores = 0.0;
        for (at, (sum, deviation)) in sums.iter().zip(&deviations).enumerate() {
            // The second term is for an element so near a code that it seldom takes the other.
            let bound = 5.5 * deviation / count.sqrt() + 20.0 / count;
            assert!(
                (sum / count).abs() <= bound,
                "{format}: element {at} is off by {sum} / {count}"
            );
            scores += sum * sum / count;
        }
        // Together they would show a far smaller bias, or chances that depend on each other.
        let expected = squares.iter().sum::<f64>() / count;
        assert_close(&[scores / expected], &[1.0], 0.1, format);
        deviations.sort_by(f64::total_cmp);
        let usual = deviations[deviations.len() * 99 / 100];
        assert!(usual < 2.0, "{format}: outliers leave their neighbours {usual} steps of noise");
    }
}

#[test]
fn results_do_not_depend_on_the_buckets() {
    let config = quantize("int4").option("block_size", 16);
    let [mut together, mut apart] = [(); 2].map(|()| Group::new(&config, &model(SHAPES), 3));
    apart.buckets = vec![vec![7, 6, 5, 4], vec![3, 2], vec![1, 0]];
    for step in 0..2 {
        assert!(bits(&together.seeded_step(step)) == bits(&apart.seeded_step(step)));
    }
}

#[test]
fn rows_and_columns_of_zeros_stay_zeros_and_no_state_is_kept() {
    let is_still = |at: usize| [1, 130].contains(&(at / 96)) || at % 96 == 17;
    for format in FORMATS {
        let mut group = Group::new(&quantize(format), &model(&[&[135, 96]]), 3);
        let mut inputs = group.gradients(0);
        for input in &mut inputs {
            (0..input.len()).filter(|&at| is_still(at)).for_each(|at| input[at] = 0.0);
        }
        assert!(!non_zero_indices(&group.step(&inputs)).into_iter().any(is_still), "{format}");
        assert_eq!(group.state("p0", "residual"), None, "{format}");
    }
}

#[test]
fn a_thin_matrix_is_folded_and_still_keeps_its_zeros() {
    let is_still = |at: usize| at / 8 == 3 || at % 8 == 5;
    for (format, bits) in [("int4", 4.25), ("sign", 3.125)] {
        let mut group = Group::new(&quantize(format), &model(&[&[4096, 8]]), 2);
        let mut inputs = group.gradients(0);
        for input in &mut inputs {
            (0..input.len()).filter(|&at| is_still(at)).for_each(|at| input[at] = 0.0);
        }
        assert!(!non_zero_indices(&group.step(&inputs)).into_iter().any(is_still), "{format}");
        assert_eq!(group.stats().link_bytes as f64, bits * 4096.0, "{format}");
    }
}

#[test]
fn a_column_of_zeros_in_one_expert_stays_zeros() {
    let is_still = |at: usize| at < 200 * 64 && at % 64 == 5;
    let mut group = Group::new(&quantize("sign"), &model(&[&[2, 200, 64]]), 1);
    let mut inputs = group.gradients(0);
    (0..inputs[0].len()).filter(|&at| is_still(at)).for_each(|at| inputs[0][at] = 0.0);
    assert!(!non_zero_indices(&group.step(&inputs)).into_iter().any(is_still));
}

#[test]
fn the_largest_and_the_smallest_gradients_keep_their_precision() {
    for size in [1e-36, 1e37] {
        let mut group = Group::new(&quantize("int8"), &model(&[&[130, 128]]), 2);
        let inputs = scaled(&group.gradients(0), size);
        assert_close(&group.step(&inputs), &mean(&inputs), 0.04 * f64::from(size), "int8");
    }
}

#[test]
fn bits_are_packed_and_the_saving_does_not_fall_with_more_ranks() {
    // Each row and column of a tile has a scale of 16 bits. For int2, a row has two.
    for (format, bits) in FORMATS.into_iter().zip([8.25, 4.25, 3.25, 2.375, 1.25, 8.25]) {
        for ranks in [2, 16] {
            let model = model(&[&[256, 512], &[1024, 128]]);
            let mut group = Group::new(&quantize(format), &model, ranks);
            group.seeded_step(0);
            let stats = group.stats();
            let dense_ring = 2.0 * (ranks - 1) as f64 / ranks as f64 * stats.dense_bytes as f64;
            let found = 32.0 * stats.link_bytes as f64 / dense_ring;
            assert_close(&[found], &[bits], 1e-9, &format!("{format} on {ranks} ranks"));
        }
    }
}

#[test]
fn an_unknown_format_is_refused_with_the_known_ones() {
    let refusal = Group::refusal(&quantize("int5"));
    assert_mentions(refusal, &["`format` must be one of", &FORMATS.join(", ")]);
}
