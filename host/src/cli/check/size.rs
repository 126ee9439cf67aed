//! Finds faults that show only in large tensors, or in many. Their steps are too large to keep, so
//! each rank keeps a running balance.

use xxhash_rust::xxh3::xxh3_64;

use super::report::{Check, CheckResults};
use super::scenario::{GradientKind, Scenario};
use super::trial::{StepRecord, Trial};
use super::verdicts::{CheckOutcome, rounding};
use crate::text::{printable, short};
use crate::{Claims, DType, Parameter};

/// Two show a disagreement, and each takes memory.
const RANKS: usize = 2;
/// The second step uses the state of the first, and the third is replayed.
const STEPS: usize = 3;
/// More than 8 bits can number.
const MANY_TENSORS: usize = 300;

/// A tensor of over 2²⁰ elements, and sides of over 2¹⁶. Then a bucket of many small tensors.
pub fn usual_buckets() -> Vec<Vec<Parameter>> {
    let large: [(&str, &[usize]); 4] = [
        ("large", &[1031, 1021]),
        ("long", &[70_001]),
        ("many_rows", &[65_539, 2]),
        ("many_columns", &[2, 65_539]),
    ];
    let small = |index| Parameter::new(format!("small_{index}"), &[9, 7], DType::F32);
    vec![
        large.map(|(name, shape)| Parameter::new(name, shape, DType::F32)).into(),
        (0..MANY_TENSORS).map(small).collect(),
    ]
}

/// An error means that the hook didn't finish.
pub fn examine(
    trial: &Trial,
    bucket: &[Parameter],
    claims: Claims,
    checks: &mut CheckResults,
) -> Result<(), String> {
    let warm_up = claims.first_compressed_step as usize;
    let scenario = |kind| Scenario::of(RANKS, bucket.to_vec(), &[kind; STEPS], warm_up);
    let in_bucket = |error| format!("in the bucket that starts with {}, {error}", name(&bucket[0]));

    let ordinary = scenario(GradientKind::Ordinary);
    let add = |balances: &mut Vec<Balance>, record: StepRecord| {
        for (index, balance) in balances.iter_mut().enumerate() {
            balance.add(ordinary.dtype, &record, index);
        }
    };
    let start = || Vec::from_iter(bucket.iter().map(Balance::new));
    let by_rank = trial.fold(&ordinary, start, add).map_err(in_bucket)?;
    // A hook may mix a bucket's tensors, and so their rounding errors.
    let largest = by_rank.iter().flatten().map(|balance| balance.largest).fold(0.0, f64::max);
    let tolerance = STEPS as f64 * rounding(ordinary.dtype, largest);
    for (index, parameter) in bucket.iter().enumerate() {
        let ranks = Vec::from_iter(by_rank.iter().map(|balances| &balances[index]));
        let place = format!("for {} {}", name(parameter), ordinary.case());
        checks.fail_on(Check::Finiteness, stay_finite(&ranks, &place));
        checks.fail_on(Check::Agreement, agree(&ranks, &place));
        if claims.conserves {
            checks.fail_on(Check::Conservation, conserve(&ranks, tolerance, &place));
        }
    }
    drop(by_rank);

    // Conservation is the stricter test.
    if !claims.conserves {
        let verdict = keeps_places(trial, &scenario(GradientKind::LastSpike)).map_err(in_bucket)?;
        checks.fail_on(Check::Averaging, verdict);
    }
    Ok(())
}

/// One parameter on one rank, over all steps.
struct Balance {
    /// Inputs, less outputs and the last residual.
    missing: Vec<f64>,
    /// The largest magnitude that went into that.
    largest: f64,
    digests: Vec<u64>,
    is_finite: bool,
}

impl Balance {
    fn new(parameter: &Parameter) -> Self {
        let missing = vec![0.0; parameter.numel()];
        Self { missing, largest: 0.0, digests: Vec::new(), is_finite: true }
    }

    fn add(&mut self, dtype: DType, record: &StepRecord, index: usize) {
        let output = &record.outputs[index];
        self.digests.push(xxh3_64(output));
        self.enter(dtype.decode(&record.inputs[index]).map(f64::from), 1.0);
        self.is_finite &= self.enter(dtype.decode(output).map(f64::from), -1.0);
        self.enter(record.residuals[index].iter().copied(), -1.0);
    }

    /// Returns whether all the values are finite.
    fn enter(&mut self, values: impl Iterator<Item = f64>, sign: f64) -> bool {
        let mut are_finite = true;
        for (missing, value) in self.missing.iter_mut().zip(values) {
            *missing += sign * value;
            self.largest = self.largest.max(value.abs());
            are_finite &= value.is_finite();
        }
        are_finite
    }
}

fn stay_finite(ranks: &[&Balance], place: &str) -> CheckOutcome {
    match ranks.iter().all(|rank| rank.is_finite) {
        true => Ok(()),
        false => Err(format!("the result is not finite {place}; look for a sum that overflows")),
    }
}

fn agree(ranks: &[&Balance], place: &str) -> CheckOutcome {
    match ranks.iter().position(|rank| rank.digests != ranks[0].digests) {
        Some(rank) => Err(format!("ranks 0 and {rank} get different results {place}")),
        None => Ok(()),
    }
}

fn conserve(ranks: &[&Balance], tolerance: f64, place: &str) -> CheckOutcome {
    let gap = |at: usize| ranks.iter().map(|rank| rank.missing[at]).sum::<f64>() / RANKS as f64;
    match (0..ranks[0].missing.len()).find(|&at| gap(at).abs() > tolerance) {
        Some(at) => Err(format!(
            "output + residual misses the input by {} {place}, first at element {at}, where rounding explains {}; look for an index or a count that overflows",
            short(gap(at).abs()),
            short(tolerance)
        )),
        None => Ok(()),
    }
}

/// A hook may drop a lone 1, or spread it. If it comes back at one other element, an index is wrong.
fn keeps_places(trial: &Trial, scenario: &Scenario) -> Result<CheckOutcome, String> {
    let start = || vec![Vec::new(); scenario.parameters.len()];
    let add = |reached: &mut Vec<Vec<usize>>, record: StepRecord| {
        for (reached, output) in reached.iter_mut().zip(&record.outputs) {
            let values = scenario.dtype.decode(output).enumerate();
            reached.extend(values.filter(|&(_, value)| value != 0.0).map(|(at, _)| at).take(2));
            reached.dedup();
        }
    };
    let reached = trial.fold(scenario, start, add)?.swap_remove(0);
    Ok(scenario.parameters.iter().zip(reached).try_for_each(|(parameter, reached)| {
        match reached[..] {
            [at] if at + 1 != parameter.numel() => Err(format!(
                "a gradient at element {} comes back at element {at}, for {} {}; look for an index that overflows",
                parameter.numel() - 1,
                name(parameter),
                scenario.case()
            )),
            _ => Ok(()),
        }
    }))
}

fn name(parameter: &Parameter) -> String {
    format!("`{}` of shape {:?}", printable(parameter.name()), parameter.shape())
}
