//! Finds a residual that is wiped, in a hook that doesn't claim to conserve. It may let the
//! residual decay, or add momentum to it, but what it holds must reach the next step.

use super::scenario::{GradientKind, Scenario};
use super::trial::{StepRecord, StepRecords};
use super::verdicts::{CheckOutcome, dot, is_finite, name};
use crate::Claims;

/// In a smaller tensor, sums can cancel by chance.
const FEWEST_ELEMENTS: usize = 64;
/// A residual that is this much smaller than the gradient is lost in rounding anyway.
const NEGLIGIBLE: f64 = 1e-5;
/// A residual is gone if less than this share of it is left.
const GONE: f64 = 0.05;
/// An output has left something out if it misses this share of what was due, at its best scale.
const MISSED: f64 = 0.3;

/// `scenario` is in f32.
pub fn lasts(scenario: &Scenario, records: &StepRecords, claims: Claims) -> CheckOutcome {
    let first_ordinary = scenario.kinds.iter().position(|&kind| kind == GradientKind::Ordinary);
    let is_telling = |&step: &usize| {
        let finite = records[0][step - 1..=step].iter().all(|record| is_finite(scenario, record));
        finite && scenario.kinds[step] != GradientKind::Tiny
    };
    for step in (1..scenario.kinds.len()).filter(is_telling) {
        // Until the first gradients of any size, momentum has nothing to turn the output with.
        let follows_input =
            !claims.rescales && (!claims.applies_momentum || Some(step) == first_ordinary);
        let is_wiped = |&index: &usize| {
            let has_residual =
                |rank: &Vec<StepRecord>| rank[step].residuals[index].len() >= FEWEST_ELEMENTS;
            records.iter().any(has_residual) && {
                let flow = Flow::new(scenario, records, step, index);
                flow.forgets() || follows_input && flow.keeps_nothing()
            }
        };
        if let Some(index) = (0..scenario.parameters.len()).find(is_wiped) {
            return Err(format!(
                "the residual is wiped for {} {}; add to it what is not sent, or if this is meant, use a slot of another name",
                name(scenario, index),
                scenario.place(step)
            ));
        }
    }
    Ok(())
}

/// One parameter in one step, as means over ranks.
struct Flow {
    input: Vec<f64>,
    output: Vec<f64>,
    before: Vec<f64>,
    after: Vec<f64>,
}

impl Flow {
    fn new(scenario: &Scenario, records: &StepRecords, step: usize, index: usize) -> Self {
        let scale = f64::from(scenario.kinds[step].loss_scale().unwrap_or(1.0));
        let unscaled = |bytes: &[u8]| -> Vec<f64> {
            scenario.dtype.decode(bytes).map(|value| f64::from(value) / scale).collect()
        };
        let mean = |of: &dyn Fn(&[StepRecord]) -> Vec<f64>| {
            let zeros = vec![0.0; scenario.parameters[index].numel()];
            records.iter().fold(zeros, |sum, rank| plus(sum, 1.0 / records.len() as f64, &of(rank)))
        };
        Self {
            input: mean(&|rank| unscaled(&rank[step].inputs[index])),
            output: unscaled(&records[0][step].outputs[index]),
            before: mean(&|rank| rank[step - 1].residuals[index].clone()),
            after: mean(&|rank| rank[step].residuals[index].clone()),
        }
    }

    /// This step's input alone accounts for the output and the new residual.
    fn forgets(&self) -> bool {
        let carried = plus(plus(self.after.clone(), 1.0, &self.output), -1.0, &self.input);
        let before = norm(&self.before);
        before > NEGLIGIBLE * norm(&self.input) && norm(&carried) < GONE * before
    }

    /// The residual is empty, though the output has left something out.
    fn keeps_nothing(&self) -> bool {
        let due = plus(self.input.clone(), 1.0, &self.before);
        let best_scale = dot(&due, &self.output) / dot(&self.output, &self.output);
        let missed = plus(due.clone(), -best_scale, &self.output);
        norm(&self.after) == 0.0 && norm(&missed) > MISSED * norm(&due)
    }
}

fn plus(mut sum: Vec<f64>, weight: f64, terms: &[f64]) -> Vec<f64> {
    sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term);
    sum
}

fn norm(values: &[f64]) -> f64 {
    dot(values, values).sqrt()
}
