use super::*;

const SHAPES: &[&[usize]] = &[&[37, 53], &[37], &[16, 3, 3, 3], &[], &[1, 1], &[3, 4], &[64, 40]];

fn quantize(format: &str) -> Config {
    builtin("quantize").option("format", format)
}

/// Checks one step block by block. Returns how many elements were in doubt, and so not checked.
fn check_step(group: &mut Group, format: &str, size: usize, feeds_back: bool, seed: u64) -> usize {
    let (inputs, mut sums) = (group.uneven_gradients(seed), group.residuals());
    sums.iter_mut().zip(&inputs).for_each(|(sum, input)| add(sum, input));
    let (output, residuals, ranks) = (group.step(&inputs), group.residuals(), inputs.len());
    let case = format!("{format} in blocks of {size} on {ranks} ranks, step {seed}");

    let mut blocks = Vec::new();
    for (index, shape) in SHAPES.iter().enumerate() {
        let span = group.span(index);
        if shape.len() < 2 {
            assert_close(&output[span.clone()], &mean(&inputs)[span], TOLERANCE, &case);
            continue;
        }
        blocks.extend(span.clone().step_by(size).map(|start| start..span.end.min(start + size)));
    }

    let mut unchecked = 0;
    for (number, block) in blocks.iter().enumerate() {
        let own = sums.iter().map(|sum| Rounded::new(format, &sum[block.clone()], size));
        let (sent, doubts): (Vec<_>, Vec<_>) =
            own.map(|own| (own.values.clone(), own.has_doubt())).unzip();
        let (exact, owner) = (mean(&sent), number / blocks.len().div_ceil(ranks));
        let result = Rounded::of_mean(format, &exact, size, ranks);
        for (at, place) in block.clone().enumerate() {
            if doubts.contains(&true) || result.in_doubt[at] {
                unchecked += 1;
                continue;
            }
            assert_close(&[output[place]], &[result.values[at]], TOLERANCE, &case);
            for rank in 0..ranks {
                let share = if rank == owner { ranks as f64 } else { 0.0 };
                let left =
                    sums[rank][place] - sent[rank][at] + share * (exact[at] - result.values[at]);
                let expected = if feeds_back { left } else { 0.0 };
                assert_close(&[residuals[rank][place]], &[expected], TOLERANCE, &case);
            }
        }
    }
    unchecked
}

#[test]
fn each_format_matches_the_float64_reference() {
    let cases = [(1, 200, false), (2, 128, true), (3, 7, true), (4, 64, false), (9, 32, true)];
    for format in FORMATS {
        for (ranks, size, feeds_back) in cases {
            let config = quantize(format)
                .option("block_size", size as i64)
                .option("use_error_feedback", feeds_back);
            let mut group = Group::new(&config, &model(SHAPES), ranks);
            let steps = (0..3).map(|seed| check_step(&mut group, format, size, feeds_back, seed));
            let (unchecked, all) = (steps.sum::<usize>(), 3 * group.span(SHAPES.len() - 1).end);
            assert!(unchecked < all / 5, "{format}, {ranks} ranks: {unchecked} of {all} unchecked");
        }
    }
}

#[test]
fn a_block_of_zeros_stays_zeros_and_no_state_is_kept() {
    for format in FORMATS {
        let mut group = Group::new(&quantize(format), &model(&[&[5, 128]]), 3);
        let mut inputs = group.gradients(0);
        inputs.iter_mut().for_each(|input| input[128..256].fill(0.0));
        assert_eq!(group.step(&inputs)[128..256], [0.0; 128], "{format}");
        assert_eq!(group.state("p0", "residual"), None, "{format}");
    }
}

#[test]
fn bits_are_packed_and_the_saving_does_not_fall_with_more_ranks() {
    // A block of 128 has a scale of 16 bits, or two for int2.
    for (format, bits) in FORMATS.into_iter().zip([8.125, 4.125, 3.125, 2.25, 1.125, 8.125]) {
        for ranks in [2, 16] {
            let mut group = Group::new(&quantize(format), &model(&[&[64, 128], &[16, 256]]), ranks);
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
