//! Judges what a hook returned. An error is the reason that it fails.

use super::scenario::{GradientKind, Scenario};
use super::trial::{StepRecord, StepRecords};
use crate::DType;
use crate::text::short;

pub type CheckOutcome = Result<(), String>;

/// Every rank has rank 0's bits.
pub fn agree(scenario: &Scenario, records: &StepRecords) -> CheckOutcome {
    records.iter().enumerate().skip(1).try_for_each(|(rank, own)| {
        match first_difference(scenario, &records[0], own) {
            Some(place) => Err(format!("ranks 0 and {rank} get different results {place}")),
            None => Ok(()),
        }
    })
}

/// Where two runs first differ on any rank. The second may start later.
pub fn difference(
    scenario: &Scenario,
    first: &StepRecords,
    second: &StepRecords,
) -> Option<String> {
    first.iter().zip(second).find_map(|(first, second)| first_difference(scenario, first, second))
}

/// Rank 0's result changes when the gradients of `rank` do. A zero that changes sign doesn't count.
pub fn respond(
    scenario: &Scenario,
    first: &StepRecords,
    second: &StepRecords,
    rank: usize,
) -> CheckOutcome {
    let values = |records: &StepRecords| -> Vec<f32> {
        let outputs = records[0].iter().flat_map(|record| &record.outputs);
        outputs.flat_map(|output| scenario.dtype.decode(output)).filter(|x| x.is_finite()).collect()
    };
    match values(first) == values(second) {
        true => Err(format!(
            "rank {rank}'s gradients have no effect on rank 0's result, {}",
            scenario.case()
        )),
        false => Ok(()),
    }
}

fn first_difference(
    scenario: &Scenario,
    whole: &[StepRecord],
    other: &[StepRecord],
) -> Option<String> {
    other.iter().find_map(|StepRecord { step, outputs, .. }| {
        let index = outputs.iter().zip(&whole[*step].outputs).position(|(a, b)| a != b)?;
        Some(format!("for {} {}", name(scenario, index), scenario.place(*step)))
    })
}

/// Only a non-finite gradient, or an f16 one near its largest value, gives a non-finite result.
pub fn stay_finite(scenario: &Scenario, records: &StepRecords) -> CheckOutcome {
    records.iter().flatten().try_for_each(|record| {
        let (kind, place) = (scenario.kinds[record.step], || scenario.place(record.step));
        let may_overflow = kind == GradientKind::Large && scenario.dtype == DType::F16;
        match (kind.is_poisoned(), is_finite(scenario, record)) {
            (true, true) => Err(format!("the result is finite {}", place())),
            (false, false) if !may_overflow => Err(format!(
                "the result is not finite {}; look for a division by zero or an overflow",
                place()
            )),
            _ => Ok(()),
        }
    })
}

/// In each finite step, output + mean residual after = mean input + mean residual before.
pub fn conserve(scenario: &Scenario, records: &StepRecords) -> CheckOutcome {
    let finite_steps = records[0].iter().filter(|record| is_finite(scenario, record));
    finite_steps.map(|record| record.step).try_for_each(|step| {
        let accounts: Vec<_> = (0..scenario.parameters.len())
            .map(|index| Account::new(scenario, records, step, index))
            .collect();
        // A hook may mix a bucket's tensors, and so their rounding errors.
        let largest = accounts.iter().map(|account| account.largest).fold(0.0, f64::max);
        let tolerance = rounding(scenario.dtype, largest);
        match accounts.iter().position(|account| account.gap > tolerance) {
            Some(index) => Err(format!(
                "output + residual misses the input by {} for {} {}, where rounding explains {}",
                short(accounts[index].gap),
                name(scenario, index),
                scenario.place(step),
                short(tolerance),
            )),
            None => Ok(()),
        }
    })
}

/// What a sum over four ranks in `dtype`, and a few dozen operations in f32, can lose.
pub fn rounding(dtype: DType, largest: f64) -> f64 {
    let (epsilon, smallest) = match dtype {
        DType::F16 => (half::f16::EPSILON.into(), half::f16::MIN_POSITIVE_SUBNORMAL.into()),
        DType::BF16 => (half::bf16::EPSILON.into(), 0.0),
        _ => (0.0, 0.0),
    };
    (epsilon + 32.0 * f64::from(f32::EPSILON)) * largest + 4.0 * smallest
}

/// One parameter's balance in one step.
struct Account {
    /// The most that any element is off by.
    gap: f64,
    /// The largest magnitude that went into it.
    largest: f64,
}

impl Account {
    fn new(scenario: &Scenario, records: &StepRecords, step: usize, index: usize) -> Self {
        let scale = f64::from(scenario.kinds[step].loss_scale().unwrap_or(1.0));
        let unscaled = |bytes: &[u8]| -> Vec<f64> {
            scenario.dtype.decode(bytes).map(|value| f64::from(value) / scale).collect()
        };
        let (mut balance, mut largest) = (vec![0.0; scenario.parameters[index].numel()], 0f64);
        let mut enter = |values: &[f64], weight: f64| {
            for (balance, value) in balance.iter_mut().zip(values) {
                *balance += weight * value;
                largest = largest.max(value.abs());
            }
        };
        let share = 1.0 / records.len() as f64;
        enter(&unscaled(&records[0][step].outputs[index]), -1.0);
        for of_rank in records {
            enter(&unscaled(&of_rank[step].inputs[index]), share);
            enter(&of_rank[step].residuals[index], -share);
            if let Some(earlier) = step.checked_sub(1) {
                enter(&of_rank[earlier].residuals[index], share);
            }
        }
        let size = |gap: &f64| if gap.is_nan() { f64::INFINITY } else { gap.abs() };
        Self { gap: balance.iter().map(size).fold(0.0, f64::max), largest }
    }
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn is_finite(scenario: &Scenario, record: &StepRecord) -> bool {
    record.outputs.iter().all(|output| scenario.dtype.decode(output).all(f32::is_finite))
}

pub fn name(scenario: &Scenario, index: usize) -> String {
    format!("the gradient of shape {:?}", scenario.parameters[index].shape())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a perfect hook does on one rank.
    fn exact(scenario: &Scenario) -> StepRecords {
        let record = |step| StepRecord {
            step,
            inputs: scenario.gradients(step, 0),
            outputs: scenario.gradients(step, 0),
            residuals: vec![Vec::new(); scenario.parameters.len()],
        };
        vec![(0..scenario.kinds.len()).map(record).collect()]
    }

    /// No hook can cause these two, which guard against a fault in the host.
    #[test]
    fn one_flipped_bit_and_a_swallowed_nan_are_found() {
        let scenario = Scenario::new(1, DType::F32, 0);
        let (first, mut second) = (exact(&scenario), exact(&scenario));
        assert_eq!(
            (difference(&scenario, &first, &second), stay_finite(&scenario, &second)),
            (None, Ok(()))
        );

        second[0][4].outputs[1][0] ^= 1;
        let place =
            "for the gradient of shape [37] on 1 rank in f32, at step 4 with ordinary gradients";
        assert_eq!(difference(&scenario, &first, &second).unwrap(), place);
        second[0][8].outputs[0].fill(0);
        assert!(stay_finite(&scenario, &second).unwrap_err().contains("is finite on 1 rank"));
    }
}
