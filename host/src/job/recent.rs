//! The statistics of the last steps alone.

use std::collections::VecDeque;

use crate::Stats;

const STEPS: usize = 100;

/// The totals from before each of those steps.
#[derive(Default)]
pub struct Recent(VecDeque<Stats>);

impl Recent {
    pub fn begin_step(&mut self, totals: Stats) {
        if self.0.len() == STEPS {
            self.0.pop_front();
        }
        self.0.push_back(totals);
    }

    pub fn of(&self, totals: &Stats) -> Stats {
        totals.since(self.0.front().unwrap_or(totals))
    }
}
