//! Judges what a hook returned. An error is the reason that it fails.

use super::script::{Scene, Script};
use super::trial::{Take, Takes};
use crate::DType;
use crate::cli::output::short;

pub type Verdict = Result<(), String>;

/// Every rank has rank 0's bits.
pub fn agree(script: &Script, takes: &Takes) -> Verdict {
    takes.iter().enumerate().skip(1).try_for_each(|(rank, own)| {
        match first_difference(script, &takes[0], own) {
            Some(place) => Err(format!("ranks 0 and {rank} get different results {place}")),
            None => Ok(()),
        }
    })
}

/// Where two runs first differ on any rank. The second may start later.
pub fn difference(script: &Script, first: &Takes, second: &Takes) -> Option<String> {
    first.iter().zip(second).find_map(|(first, second)| first_difference(script, first, second))
}

/// Rank 0's result changes when the gradients of `rank` do. A zero that changes sign doesn't count.
pub fn respond(script: &Script, first: &Takes, second: &Takes, rank: usize) -> Verdict {
    let values = |takes: &Takes| -> Vec<f32> {
        let outputs = takes[0].iter().flat_map(|take| &take.outputs);
        outputs.flat_map(|output| script.dtype.decode(output)).filter(|x| x.is_finite()).collect()
    };
    match values(first) == values(second) {
        true => Err(format!(
            "rank {rank}'s gradients have no effect on rank 0's result, {}",
            script.case()
        )),
        false => Ok(()),
    }
}

fn first_difference(script: &Script, whole: &[Take], other: &[Take]) -> Option<String> {
    other.iter().find_map(|Take { step, outputs, .. }| {
        let index = outputs.iter().zip(&whole[*step].outputs).position(|(a, b)| a != b)?;
        Some(format!("for {} {}", name(script, index), script.place(*step)))
    })
}

/// Only a non-finite gradient, or an f16 one near its largest value, gives a non-finite result.
pub fn stay_finite(script: &Script, takes: &Takes) -> Verdict {
    takes.iter().flatten().try_for_each(|take| {
        let (scene, place) = (script.scenes[take.step], || script.place(take.step));
        let may_overflow = scene == Scene::Large && script.dtype == DType::F16;
        match (scene.is_poisoned(), is_finite(script, take)) {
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
pub fn conserve(script: &Script, takes: &Takes) -> Verdict {
    let finite_steps = takes[0].iter().filter(|take| is_finite(script, take));
    finite_steps.map(|take| take.step).try_for_each(|step| {
        let accounts: Vec<_> = (0..script.parameters.len())
            .map(|index| Account::new(script, takes, step, index))
            .collect();
        // A hook may mix a bucket's tensors, and so their rounding errors.
        let largest = accounts.iter().map(|account| account.largest).fold(0.0, f64::max);
        let tolerance = rounding(script.dtype, largest);
        match accounts.iter().position(|account| account.gap > tolerance) {
            Some(index) => Err(format!(
                "output + residual misses the input by {} for {} {}, where rounding explains {}",
                short(accounts[index].gap),
                name(script, index),
                script.place(step),
                short(tolerance),
            )),
            None => Ok(()),
        }
    })
}

/// What a sum over four ranks in `dtype`, and a few dozen operations in f32, can lose.
fn rounding(dtype: DType, largest: f64) -> f64 {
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
    fn new(script: &Script, takes: &Takes, step: usize, index: usize) -> Self {
        let scale = f64::from(script.scenes[step].loss_scale().unwrap_or(1.0));
        let unscaled = |bytes: &[u8]| -> Vec<f64> {
            script.dtype.decode(bytes).map(|value| f64::from(value) / scale).collect()
        };
        let (mut balance, mut largest) = (vec![0.0; script.parameters[index].numel()], 0f64);
        let mut enter = |values: &[f64], weight: f64| {
            for (balance, value) in balance.iter_mut().zip(values) {
                *balance += weight * value;
                largest = largest.max(value.abs());
            }
        };
        let share = 1.0 / takes.len() as f64;
        enter(&unscaled(&takes[0][step].outputs[index]), -1.0);
        for of_rank in takes {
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

pub fn is_finite(script: &Script, take: &Take) -> bool {
    take.outputs.iter().all(|output| script.dtype.decode(output).all(f32::is_finite))
}

pub fn name(script: &Script, index: usize) -> String {
    format!("the gradient of shape {:?}", script.parameters[index].shape())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a perfect hook does on one rank.
    fn exact(script: &Script) -> Takes {
        let take = |step| Take {
            step,
            inputs: script.gradients(step, 0),
            outputs: script.gradients(step, 0),
            residuals: vec![Vec::new(); script.parameters.len()],
        };
        vec![(0..script.scenes.len()).map(take).collect()]
    }

    /// No hook can cause these two, which guard against a fault in the host.
    #[test]
    fn one_flipped_bit_and_a_swallowed_nan_are_found() {
        let script = Script::new(1, DType::F32, 0);
        let (first, mut second) = (exact(&script), exact(&script));
        assert_eq!(
            (difference(&script, &first, &second), stay_finite(&script, &second)),
            (None, Ok(()))
        );

        second[0][4].outputs[1][0] ^= 1;
        let place =
            "for the gradient of shape [37] on 1 rank in f32, at step 4 with ordinary gradients";
        assert_eq!(difference(&script, &first, &second).unwrap(), place);
        second[0][8].outputs[0].fill(0);
        assert!(stay_finite(&script, &second).unwrap_err().contains("is finite on 1 rank"));
    }
}
