//! Finds results that are too large or too small to be an estimate of the mean.
//!
//! All ranks have the same gradient g in every step, so the mean is g. A hook may drop any part of
//! it, or send that part later, or scale a random part up to be right on average. In all these
//! cases its outputs o have o·g ≤ g·g and o·g ≤ o·o, over many steps. Too large a scale breaks the
//! first, and too small a one the second, once the hook can send most of g. Ranks that drop different
//! parts also break the second, so on several it counts only if o·g is less than on one.

use std::ops::Range;

use super::scenario::{GradientKind, Scenario};
use super::trial::{StepRecord, StepRecords};
use super::verdicts::{CheckOutcome, dot, name};
use crate::text::short;

/// A scale this far from 1 is wrong.
const TOLERANCE: f64 = 0.1;
/// In standard errors, so that a random hook doesn't fail by chance.
const CERTAINTY: f64 = 5.0;
const FIX: &str = "return the mean over ranks, or if this is meant, claim `rescales`";

/// Dot products over some of the parameters, for each step.
struct Products {
    og: Vec<f64>,
    gg: Vec<f64>,
    oo: Vec<f64>,
}

impl Products {
    fn new(scenario: &Scenario, records: &StepRecords, parameters: Range<usize>) -> Self {
        let values = |tensors: &[Vec<u8>]| -> Vec<f64> {
            let tensors = tensors[parameters.clone()].iter();
            tensors.flat_map(|bytes| scenario.dtype.decode(bytes)).map(f64::from).collect()
        };
        let steady =
            records[0].iter().filter(|record| scenario.kinds[record.step] != GradientKind::Zero);
        let products = |record: &StepRecord| {
            let (o, g) = (values(&record.outputs), values(&record.inputs));
            (dot(&o, &g), dot(&g, &g), dot(&o, &o))
        };
        let (og, gg, oo) = steady.map(products).collect();
        Self { og, gg, oo }
    }

    /// The factor that the outputs are off by, if they are too large or point the wrong way.
    fn too_large(&self) -> Option<f64> {
        let is_reversed = exceeds(&vec![0.0; self.og.len()], &self.og);
        (is_reversed || exceeds(&self.og, &self.gg)).then(|| ratio(&self.og, &self.gg))
    }

    fn too_small(&self) -> Option<f64> {
        exceeds(&self.og, &self.oo).then(|| ratio(&self.oo, &self.og))
    }

    /// The factor that the outputs are off by, if the number of ranks has made them so.
    fn spoiled_by_ranks(&self, alone: &Self) -> Option<f64> {
        let grown = self.too_large().filter(|_| exceeds(&self.og, &alone.og));
        grown.or_else(|| self.too_small().filter(|_| exceeds(&alone.og, &self.og)))
    }
}

/// `scenario` is a steady one on several ranks, and `alone` is from the same on one.
pub fn keeps_scale(
    scenario: &Scenario,
    records: &StepRecords,
    alone: &StepRecords,
    has_momentum: bool,
) -> CheckOutcome {
    let both = |parameters: Range<usize>| {
        [records, alone].map(|records| Products::new(scenario, records, parameters.clone()))
    };
    let (case, count) = (scenario.case(), scenario.parameters.len());
    let [of_all, of_one] = both(0..count);
    if has_momentum {
        // Momentum has a gain of its own, which doesn't depend on the number of ranks.
        if !exceeds(&of_all.og, &of_one.og) && !exceeds(&of_one.og, &of_all.og) {
            return Ok(());
        }
        let factor = short(ratio(&of_all.og, &of_one.og));
        return Err(format!(
            "the result {case} is {factor} times that on 1 rank, for the same mean; {FIX}"
        ));
    }
    if let Some(factor) = of_all.too_large().or_else(|| of_all.spoiled_by_ranks(&of_one)) {
        return Err(format!("the result is {} times the mean {case}; {FIX}", short(factor)));
    }
    if let Some(factor) = of_one.too_large().or_else(|| of_one.too_small()) {
        return Err(format!("the result is {} times the mean on 1 rank; {FIX}", short(factor)));
    }
    // A hook may mix a bucket's tensors, so one that is off counts only if the ranks made it so.
    (0..count).try_for_each(|index| {
        let [of_all, of_one] = both(index..index + 1);
        match of_all.spoiled_by_ranks(&of_one) {
            Some(factor) => Err(format!(
                "the result is {} times the mean for {} {case}; {FIX}",
                short(factor),
                name(scenario, index)
            )),
            None => Ok(()),
        }
    })
}

/// Whether the first is larger on average, beyond the tolerance and beyond doubt.
fn exceeds(first: &[f64], second: &[f64]) -> bool {
    let gap = |(first, second): (&f64, &f64)| first - second - TOLERANCE * second.abs();
    let (gaps, count) = (Vec::from_iter(first.iter().zip(second).map(gap)), first.len() as f64);
    let mean = gaps.iter().sum::<f64>() / count;
    let variance = gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>() / (count - 1.0);
    mean > CERTAINTY * (variance / count).sqrt()
}

fn ratio(first: &[f64], second: &[f64]) -> f64 {
    first.iter().sum::<f64>() / second.iter().sum::<f64>()
}
