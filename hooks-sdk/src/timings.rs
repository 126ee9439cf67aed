//! Trainer values under reserved names, which the host keeps the same on all ranks.

use crate::trainer_value;

/// What the host has lately measured, for a hook that [claims](crate::Claims::reads_timings) it.
///
/// The figures are the same on all ranks, and are for one rank and one step. New ones don't end a
/// replay, so call [`calls_change`](crate::calls_change) when you act on them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Timings {
    /// The bytes that the link carries in a second.
    pub link_rate: f64,
    /// The seconds that a collective of a few bytes takes.
    pub link_latency: f64,
    /// What exact averaging would put on the link.
    pub dense_link_bytes: f64,
    /// The mean size of a gradient's element, in bytes.
    pub element_bytes: f64,
    /// The seconds that the device takes to copy the gradients once.
    pub copy_seconds: f64,
    /// None in the first steps after a start, a swap or a load.
    pub steps: Option<StepTimings>,
}

/// A typical one of the last steps.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepTimings {
    /// The first of those steps. It changes when there are new figures.
    pub first_step: u64,
    /// From one step's first bucket to the next one's.
    pub step_seconds: f64,
    /// How long the trainer stands still for its results, on the rank that waits least.
    pub wait_seconds: f64,
    /// What hooks put on the link.
    pub link_bytes: f64,
}

/// The kinds of optimizer that differ in how much compression costs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Optimizer {
    /// With or without momentum.
    Sgd,
    /// Or any other that scales each element's step by its gradient's size.
    Adam,
    /// Or any other that orthogonalises its update.
    Muon,
    /// That of `LocalSGD`. The hook's steps are rounds, and its input is a change of weights.
    Outer,
}

fn reserved(name: &str) -> Option<f64> {
    trainer_value(&format!("gradhook/{name}"))
}

/// The latest timings. A job with one rank, or with one node, has none.
pub fn timings() -> Option<Timings> {
    let steps = || {
        Some(StepTimings {
            first_step: reserved("first_step")? as u64,
            step_seconds: reserved("step_seconds")?,
            wait_seconds: reserved("wait_seconds")?,
            link_bytes: reserved("link_bytes")?,
        })
    };
    Some(Timings {
        link_rate: reserved("link_rate")?,
        link_latency: reserved("link_latency")?,
        dense_link_bytes: reserved("dense_link_bytes")?,
        element_bytes: reserved("element_bytes")?,
        copy_seconds: reserved("copy_seconds")?,
        steps: steps(),
    })
}

/// The trainer's optimizer, if that is known. It comes with the [`timings`].
pub fn optimizer() -> Option<Optimizer> {
    match reserved("optimizer")? {
        0.0 => Some(Optimizer::Sgd),
        1.0 => Some(Optimizer::Adam),
        2.0 => Some(Optimizer::Muon),
        3.0 => Some(Optimizer::Outer),
        _ => None,
    }
}
