use serde::Serialize;

/// What a hook did to one parameter's gradient in one step. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Layer {
    /// The parameter's.
    pub name: String,
    /// The name of its hook, or `dense` where the host averages it.
    pub hook: String,
    /// The step that was measured, counted from 0.
    pub step: u64,
    /// The norm of (result − exact mean) over the norm of the exact mean, estimated from a sketch.
    pub error: Option<f64>,
    /// The norm of the ranks' mean residual after the step, over that of the exact mean. None if
    /// there is none.
    pub residual: Option<f64>,
    /// The gradient as given.
    pub dense_bytes: u64,
    /// Its part of [`Stats::sent_bytes`](crate::Stats::sent_bytes) in that step.
    pub sent_bytes: u64,
    /// Its part of [`Stats::link_bytes`](crate::Stats::link_bytes) in that step.
    pub link_bytes: u64,
    /// Why there is no `error`.
    pub note: Option<String>,
}
