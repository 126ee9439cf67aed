use std::ops::Range;

use super::*;

/// This close to halfway between two codes, f32 may round the other way.
const DOUBT: f64 = 2e-4;

/// One bucket's step. Elements that f32 may have rounded the other way are marked.
struct Reference {
    output: Vec<f64>,
    residuals: Vec<Vec<f64>>,
    in_doubt: Vec<bool>,
}

impl Reference {
    /// A block's second error goes to the rank whose `found` residual is nearest to having it.
    fn new(
        mut residuals: Vec<Vec<f64>>,
        inputs: &[Vec<f32>],
        blocks: &[Range<usize>],
        found: &[Vec<f64>],
    ) -> Self {
        let (ranks, length) = (inputs.len(), inputs[0].len());
        let (mut output, mut in_doubt) = (Vec::new(), vec![false; length]);
        for block in blocks {
            let in_doubt = &mut in_doubt[block.clone()];
            let mut sum = vec![0.0; block.len()];
            for (residual, input) in residuals.iter_mut().zip(inputs) {
                add(&mut residual[block.clone()], &input[block.clone()]);
                add(&mut sum, &take_rounded(&mut residual[block.clone()], in_doubt));
            }
            // The largest sum sets the scale of them all.
            if largest(&sum, 1).iter().any(|&place| in_doubt[place]) {
                in_doubt.fill(true);
            }
            output.extend(take_rounded(&mut sum, in_doubt).iter().map(|sum| sum / ranks as f64));
            let likeness = |rank: usize| {
                let certain =
                    block.clone().zip(&sum).zip(&*in_doubt).filter(|(_, in_doubt)| !**in_doubt);
                certain
                    .map(|((at, error), _)| (found[rank][at] - residuals[rank][at]) * error)
                    .sum::<f64>()
            };
            let owner = (0..ranks).max_by(|&a, &b| likeness(a).total_cmp(&likeness(b))).unwrap();
            add(&mut residuals[owner][block.clone()], &sum);
        }
        Self { output, residuals, in_doubt }
    }

    fn certain(&self, values: &[f64]) -> Vec<f64> {
        let marked = values.iter().zip(&self.in_doubt);
        marked.map(|(&value, &in_doubt)| if in_doubt { 0.0 } else { value }).collect()
    }
}

/// Returns a block as its codes stand for it, and leaves the difference.
fn take_rounded(block: &mut [f64], in_doubt: &mut [bool]) -> Vec<f64> {
    let scale = block.iter().fold(f64::MIN_POSITIVE, |most, value| most.max(value.abs())) / 127.0;
    let take = |(value, in_doubt): (&mut f64, &mut bool)| {
        let rounded = (*value / scale).round_ties_even() * scale;
        *value -= rounded;
        *in_doubt |= (*value / scale).abs() > 0.5 - DOUBT;
        rounded
    };
    block.iter_mut().zip(in_doubt).map(take).collect()
}

#[test]
fn matches_the_float64_reference() {
    for (ranks, size) in [(1, 512), (2, 512), (3, 7), (4, 64), (3, 1), (16, 512), (2, 1 << 20)] {
        let config = builtin("int8").option("block_size", size as i64);
        let mut group = Group::new(&config, &model(MIXED), ranks);
        let cut = |tensor: Range<usize>| {
            tensor.clone().step_by(size).map(move |start| start..tensor.end.min(start + size))
        };
        let blocks: Vec<_> = (0..MIXED.len()).flat_map(|index| cut(group.span(index))).collect();

        for step in 0..STEPS {
            // Each step starts from the hook's residuals, which the step before has checked.
            let (inputs, before) = (group.gradients(step), group.residuals());
            let found = [vec![wide(&group.step(&inputs))], group.residuals()].concat();
            let reference = Reference::new(before, &inputs, &blocks, &found[1..]);
            let case = format!("{ranks} ranks, blocks of {size}, step {step}");
            let doubts = reference.in_doubt.iter().filter(|&&in_doubt| in_doubt).count();
            assert!(doubts < inputs[0].len() / 50, "{case}: {doubts} elements go unchecked");

            let expected = [&reference.output].into_iter().chain(&reference.residuals);
            for (found, expected) in found.iter().zip(expected) {
                let (found, expected) = (reference.certain(found), reference.certain(expected));
                assert_close(&found, &expected, TOLERANCE, &case);
            }
        }
    }
}

#[test]
fn a_small_tensor_keeps_its_precision_beside_a_large_one() {
    let mut group = Group::new(&builtin("int8"), &model(&[&[3], &[3]]), 2);
    let input = vec![1e6, -3e5, 7e5, 1e-6, -3e-7, 7e-7];
    let output = group.step(&[input.clone(), input.clone()]);
    assert_close(&output[3..], &wide(&input[3..]), 1e-6 / 127.0, "the small tensor");
}
