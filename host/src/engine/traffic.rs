//! Warns once about a hook that loads the links as much as no hook would, or more.

use crate::job::Job;
use crate::route::Hooks;
use crate::stats::Payload;
use crate::{Stats, text};

/// Padding and scales may add this much without it being worth a word.
const TOLERATED: f64 = 1.02;

#[derive(Default)]
pub struct TrafficWatch {
    /// Some totals of bytes when the last step ended.
    mark: Option<[u64; 4]>,
    has_warned: bool,
}

impl TrafficWatch {
    /// Ignores the step under way, in which the host may send a residual on its own account.
    pub fn skip_step(&mut self) {
        self.mark = None;
    }

    pub fn from_start() -> Self {
        Self { mark: Some([0; 4]), has_warned: false }
    }

    pub fn step_ended(&mut self, stats: &Stats, job: &Job, hooks: &Hooks) -> Option<String> {
        let now = [stats.link_bytes, stats.sent_bytes, stats.dense_bytes, job.hosts_payload];
        let before = self.mark.replace(now)?;
        let [moved, sent, dense, by_host] = std::array::from_fn(|at| now[at] - before[at]);
        if self.has_warned
            || job.topology.is_exact()
            || dense == 0
            || by_host > 0
            || job.state.may_hold_inherited
        {
            return None;
        }
        let (name, claims, world_size) = (&hooks.name, hooks.claims(), job.world_size);
        let plain = Payload::dense(dense).link_bytes(world_size);
        let warning = if moved as f64 > TOLERATED * plain {
            format!(
                "on {world_size} ranks the hook {name} moves more bytes than plain averaging would: {} over each rank's links in a step, against {}; set its options to compress more, and if it all-gathers, whose traffic grows with the ranks, use another hook",
                text::bytes(moved as f64),
                text::bytes(plain.round())
            )
        } else if claims.compresses && job.step() > claims.first_compressed_step && sent >= dense {
            format!(
                "the hook {name} has compressed nothing in step {}; its options may leave out tensors as small or as thin as these, such as LoRA's, so lower its rank or use a hook that quantises",
                job.step() - 1
            )
        } else {
            return None;
        };
        self.has_warned = true;
        Some(warning)
    }
}
