//! Samples of a run's progress, for plots.

use std::ops::Range;

use serde::Serialize;

use super::ranks::Rank;
use crate::Stats;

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
pub struct Curve {
    pub samples: Vec<Sample>,
    /// After the first step that compresses, which also pays for new memory. It stays empty
    /// unless more steps follow.
    #[serde(skip)]
    pub warmed_up: Stats,
}

impl Curve {
    /// Samples the first step, the last, and evenly between them.
    pub fn after_step(&mut self, rank: &Rank, steps: &Range<u64>, value: impl FnOnce() -> f64) {
        let stats = rank.reducer.stats();
        let period = (steps.end - steps.start).div_ceil(SAMPLES);
        if self.samples.is_empty() || stats.steps.is_multiple_of(period) || stats.steps == steps.end
        {
            self.samples.push(Sample {
                step: stats.steps,
                sent_bytes: stats.sent_bytes,
                value: value(),
            });
        }
        if stats.steps - 1 == rank.reducer.claims().first_compressed_step && stats.steps < steps.end
        {
            self.warmed_up = stats;
        }
    }
}
