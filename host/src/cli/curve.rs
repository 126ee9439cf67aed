//! Samples of a run's progress, for plots.

use std::ops::Range;

use serde::Serialize;

use super::ranks::Rank;

const SAMPLES: u64 = 60;

#[derive(Clone, Copy, Serialize)]
pub struct Sample {
    /// Steps completed.
    pub step: u64,
    pub sent_bytes: u64,
    /// The training loss, or for a trace the error of the sum of outputs so far.
    pub value: f64,
}

#[derive(Default, Serialize)]
#[serde(transparent)]
pub struct Curve(pub Vec<Sample>);

impl Curve {
    /// Samples the first step, the last, and evenly between them.
    pub fn after_step(&mut self, rank: &Rank, steps: &Range<u64>, value: impl FnOnce() -> f64) {
        let stats = rank.reducer.stats();
        let period = (steps.end - steps.start).div_ceil(SAMPLES);
        if self.0.is_empty() || stats.steps.is_multiple_of(period) || stats.steps == steps.end {
            self.0.push(Sample { step: stats.steps, sent_bytes: stats.sent_bytes, value: value() });
        }
    }
}
