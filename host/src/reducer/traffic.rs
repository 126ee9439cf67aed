//! Warns once about a hook that loads the links more than no hook would.

use crate::stats::Payload;
use crate::{Stats, text};

/// Padding and scales may add this much without it being worth a word.
const TOLERATED: f64 = 1.02;

#[derive(Default)]
pub struct TrafficWatch {
    /// Link bytes and dense bytes when the last step ended.
    mark: Option<(u64, u64)>,
    has_warned: bool,
}

impl TrafficWatch {
    /// Ignores the step under way, in which the host may send a residual on its own account.
    pub fn skip_step(&mut self) {
        self.mark = None;
    }

    pub fn from_start() -> Self {
        Self { mark: Some((0, 0)), has_warned: false }
    }

    pub fn step_ended(&mut self, stats: &Stats, hook: &str, world_size: usize) -> Option<String> {
        let (link_before, dense_before) =
            self.mark.replace((stats.link_bytes, stats.dense_bytes))?;
        let moved = (stats.link_bytes - link_before) as f64;
        let plain = Payload::dense(stats.dense_bytes - dense_before).link_bytes(world_size);
        if self.has_warned || plain == 0.0 || moved <= TOLERATED * plain {
            return None;
        }
        self.has_warned = true;
        Some(format!(
            "on {world_size} ranks the hook {hook} moves more bytes than plain averaging would: {} over each rank's links in a step, against {}; compress more, or use a hook that all-reduces, as an all-gather's traffic grows with the ranks",
            text::bytes(moved.round()),
            text::bytes(plain.round())
        ))
    }
}
