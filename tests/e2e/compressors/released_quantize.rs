//! A released build of `quantize`, which rounds blocks to the nearest code, keeps its results.

use super::*;

const SHAPES: &[&[usize]] = &[&[37, 53], &[37], &[16, 3, 3, 3], &[], &[1, 1], &[3, 4], &[64, 40]];

fn quantize(format: &str) -> Config {
    const SHA256: &str = "ac6086389cf51ba71cfea1a79c742dc64a3998a6c244e98e4934d9bda9bf5a9c";
    let file = repository().join("tests/frozen/1.0.0-quantize.wasm");
    config_file(&format!("[hook]\nuse = {file:?}\nsha256 = {SHA256:?}\n")).option("format", format)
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
