//! What `gradhook run` prints.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::profile::Profile;
use crate::cli::digits::Trained;
use crate::cli::ranks::Finished;
use crate::cli::replay::Replayed;
use crate::cli::workload::{Outcome, Workload};
use crate::inspection::Inspection;
use crate::text::{self, short, table};
use crate::{Kernels, Stats, Value};

#[derive(Serialize)]
pub struct RunReport {
    pub hook: String,
    pub sha256: String,
    options: BTreeMap<String, Value>,
    ranks: usize,
    /// With it, byte counts are those of a whole node.
    ranks_per_node: Option<usize>,
    seed: u64,
    /// Above 0 in a resumed run, whose counts and stages include the steps before.
    first_step: u64,
    #[serde(flatten)]
    pub outcome: Outcome,
    replicas_identical: bool,
    #[serde(flatten)]
    pub stats: Stats,
    wall_seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) profile: Option<Profile>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl RunReport {
    pub fn new(
        hook: &Inspection,
        workload: &Workload,
        finished: Finished<Outcome>,
        elapsed: Duration,
    ) -> Self {
        let Finished { result: outcome, stats, replicas_identical, warnings, .. } = finished;
        let error = match &outcome {
            _ if !replicas_identical => {
                Some("the replicas differ, so the hook does not give every rank the same result")
            }
            Outcome::Trained(trained) if !trained.loss.is_finite() => {
                Some("training diverged; set a lower `lr` under [run]")
            }
            _ => None,
        };
        Self {
            hook: hook.description.name.clone(),
            sha256: hook.sha256.clone(),
            options: hook.settings.clone(),
            ranks: workload.ranks,
            ranks_per_node: workload.ranks_per_node,
            seed: workload.seed,
            first_step: workload.steps.start,
            notes: workload.notes(hook, &outcome),
            outcome,
            replicas_identical,
            stats,
            wall_seconds: elapsed.as_secs_f64(),
            profile: None,
            warnings,
            error: error.map(String::from),
        }
    }

    pub fn render(&self, workload: &Workload) -> String {
        let options: String =
            self.options.iter().map(|(name, value)| format!(", {name} = {value}")).collect();
        let extent = workload.extent();
        let mut rows = vec![("hook", text::printable(&format!("{}{options}", self.hook)))];
        match &self.outcome {
            Outcome::Trained(Trained {
                parameters,
                lr,
                momentum,
                loss,
                accuracy,
                held_out,
                ..
            }) => rows.extend([
                (
                    "workload",
                    format!(
                        "digits, {parameters} parameters, {extent}, lr {}, momentum {momentum}",
                        short(*lr)
                    ),
                ),
                ("training loss", format!("{loss:.4}")),
                ("accuracy", format!("{:.1}% of {held_out} held-out images", 100.0 * accuracy)),
            ]),
            Outcome::Replayed(Replayed { trace, deviation, .. }) => rows.extend([
                ("workload", format!("{trace}, {extent}")),
                ("error", format!("{} of the exact mean's norm", short(deviation.relative_error))),
                (
                    "error of the sum",
                    format!("{} over all steps", short(deviation.cumulative_error)),
                ),
            ]),
        }
        rows.extend([
            ("replicas", if self.replicas_identical { "identical" } else { "DIFFERENT" }.into()),
            (self.ranks_per_node.map_or("sent per rank", |_| "sent per node"), self.savings()),
            ("received", text::bytes(self.stats.received_bytes as f64)),
            ("control", text::bytes(self.stats.control_bytes as f64)),
            ("time", self.times()),
        ]);
        let inside = text::bytes(self.stats.intra_node_bytes as f64);
        rows.extend(self.ranks_per_node.map(|_| ("inside a node", inside)));
        rows.extend(match self.stats.kernels {
            Kernels::Cpu => None,
            Kernels::Generated => Some(("GPU kernels", "generated".into())),
            Kernels::Interpreted => Some(("GPU kernels", "interpreted".into())),
        });
        let metrics =
            self.stats.metrics.iter().map(|(name, value)| format!("{name} = {}", short(*value)));
        rows.extend(
            metrics
                .enumerate()
                .map(|(index, metric)| (if index == 0 { "hook's metrics" } else { "" }, metric)),
        );
        let summary = table(rows.into_iter().map(|(label, value)| [label.into(), value]));
        match &self.profile {
            Some(profile) => format!("{summary}\n{}", profile.render()),
            None => summary,
        }
    }

    fn savings(&self) -> String {
        let (sent, dense) = (self.stats.sent_bytes as f64, self.stats.dense_bytes as f64);
        let verdict = match dense / sent {
            _ if sent == 0.0 => "nothing was sent".into(),
            ratio if ratio >= 1.05 => format!("{ratio:.1} times fewer bytes"),
            ratio if ratio <= 0.95 => format!("{:.1} times MORE bytes", ratio.recip()),
            _ => "no saving".into(),
        };
        format!("{} for {} of gradients: {verdict}", text::bytes(sent), text::bytes(dense))
    }

    fn times(&self) -> String {
        let per_step = 1e3 / self.stats.steps.max(1) as f64;
        let stages = self
            .stats
            .seconds
            .by_stage()
            .map(|(stage, seconds)| format!("{stage} {:.2}", seconds * per_step));
        format!("{:.1} s; ms per step: {}", self.wall_seconds, stages.join(", "))
    }
}
