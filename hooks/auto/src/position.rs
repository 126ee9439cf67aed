//! Where on the ladder the job stands.
//!
//! It is kept in metrics, which checkpoints hold and a step that is taken back restores. Reading a
//! state slot instead would wait for the device, and end the replays.

use gradhook_sdk::*;

use crate::ladder::{LADDER, is_low_rank};

/// After low rank, each step sends this share of the residual, which can be tens of gradients.
const FLUSH_SHARE: f64 = 0.02;
/// The last of these steps sends the rest, which is then a quarter of a percent.
const FLUSH_STEPS: u64 = 300;

#[derive(Clone, Copy)]
pub struct Position {
    pub rung: usize,
    pub since: u64,
    /// From this step on, no residual is left to send.
    flush_end: u64,
}

impl Position {
    /// None before the first choice.
    pub fn load() -> Option<Self> {
        let [rung, since, flush_end] =
            ["rung", "rung_since", "flush_end"].map(|name| add_metric(name, 0.0) as u64);
        let rung = (rung as usize).checked_sub(1).filter(|&rung| rung < LADDER.len())?;
        Some(Self { rung, since, flush_end })
    }

    /// Moves to a rung in this step.
    pub fn change(earlier: Option<Self>, rung: usize) -> Self {
        let flush_end = match earlier.filter(|_| !is_low_rank(rung)) {
            Some(earlier) if is_low_rank(earlier.rung) => step() + FLUSH_STEPS,
            Some(earlier) => earlier.flush_end,
            None => 0,
        };
        set_metric("rung", (rung + 1) as f64);
        set_metric("rung_since", step() as f64);
        set_metric("flush_end", flush_end as f64);
        Self { rung, since: step(), flush_end }
    }

    pub fn age(self) -> u64 {
        step().saturating_sub(self.since)
    }

    /// The share of the residual that goes with this step's gradient, if any does.
    pub fn flush_share(self) -> Option<f64> {
        match self.flush_end.saturating_sub(step()) {
            0 => None,
            1 => Some(1.0),
            _ => Some(FLUSH_SHARE),
        }
    }
}
