//! What `gradhook check` finds, and prints.

use std::collections::BTreeMap;

use serde::Serialize;

use super::tendencies::Tendencies;
use super::usage::PeakUsage;
use crate::Value;
use crate::inspection::as_flags;
use crate::text::{self, figure, table};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    Loading,
    Finishing,
    Finiteness,
    Agreement,
    Averaging,
    Repeatability,
    Conservation,
    Resuming,
    Training,
    Promise,
}

impl Check {
    const ALL: [(Self, &str); 10] = [
        (Self::Loading, "loading"),
        (Self::Finishing, "finishing"),
        (Self::Finiteness, "finiteness"),
        (Self::Agreement, "agreement"),
        (Self::Averaging, "averaging"),
        (Self::Repeatability, "repeatability"),
        (Self::Conservation, "conservation"),
        (Self::Resuming, "resuming"),
        (Self::Training, "training"),
        (Self::Promise, "promise"),
    ];
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pass,
    Fail,
    Skipped,
}

#[derive(Serialize)]
pub struct Finding {
    name: &'static str,
    status: Status,
    reason: String,
}

/// Checks start as skipped, and the first failure of each stands.
#[derive(Serialize)]
#[serde(transparent)]
pub struct CheckResults([Finding; Check::ALL.len()]);

impl Default for CheckResults {
    fn default() -> Self {
        let reason = "an earlier check failed";
        Self(Check::ALL.map(|(_, name)| Finding {
            name,
            status: Status::Skipped,
            reason: reason.into(),
        }))
    }
}

impl CheckResults {
    pub fn note(&mut self, check: Check, status: Status, reason: impl Into<String>) {
        let finding = &mut self.0[check as usize];
        if finding.status != Status::Fail {
            (finding.status, finding.reason) = (status, reason.into());
        }
    }

    pub fn fail_on(&mut self, check: Check, verdict: Result<(), String>) {
        if let Err(reason) = verdict {
            self.note(check, Status::Fail, reason);
        }
    }

    pub fn failed(&self) -> Vec<&'static str> {
        let failures = self.0.iter().filter(|finding| finding.status == Status::Fail);
        failures.map(|finding| finding.name).collect()
    }
}

/// From training the digits.
#[derive(Serialize)]
pub struct TrainingFigures {
    pub accuracy: f64,
    pub lr: f64,
    /// Dense bytes for each byte sent.
    pub compression: f64,
    pub relative_error: f64,
    pub cumulative_error: f64,
}

#[derive(Default, Serialize)]
pub struct CheckReport {
    pub hook: String,
    pub sha256: Option<String>,
    pub options: BTreeMap<String, Value>,
    pub passed: bool,
    pub checks: CheckResults,
    #[serde(flatten)]
    pub figures: Option<TrainingFigures>,
    #[serde(flatten)]
    pub tendencies: Option<Tendencies>,
    pub usage: Vec<PeakUsage>,
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl CheckReport {
    pub fn conclude(&mut self) {
        let failed = self.checks.failed();
        self.passed = failed.is_empty();
        self.error = (!self.passed).then(|| format!("{} fails {}", self.hook, text::list(failed)));
    }

    pub fn render(&self) -> String {
        let mut sections =
            vec![format!("{} {}", self.hook, as_flags(&self.options)).trim_end().to_owned() + "\n"];
        sections.push(table(self.checks.0.iter().flat_map(|Finding { name, status, reason }| {
            let status = ["pass", "FAIL", "skip"][*status as usize];
            // A traceback keeps its lines.
            let labels = [[status, *name]].into_iter().chain(std::iter::repeat(["", ""]));
            labels.zip(reason.split('\n')).map(|([a, b], line)| [a, b, line].map(String::from))
        })));
        if let Some(TrainingFigures { compression, relative_error, cumulative_error, .. }) =
            self.figures
        {
            let ratio = match compression.is_finite() {
                true => {
                    format!(
                        "{} times fewer bytes on 4 ranks' links than dense, on the digits",
                        figure(compression)
                    )
                }
                false => "nothing was sent".into(),
            };
            sections.push(table([
                ["compression".into(), ratio],
                ["error".into(), format!("{} of the exact mean's norm", figure(relative_error))],
                ["error of the sum".into(), format!("{} over all steps", figure(cumulative_error))],
            ]));
        }
        sections.extend(self.tendencies.as_ref().map(|tendencies| table(tendencies.rows())));
        if !self.usage.is_empty() {
            let headings = ["limit", "peak", "allowed", "share", "at size"].map(String::from);
            sections
                .push(table([headings].into_iter().chain(self.usage.iter().map(PeakUsage::cells))));
        }
        if self.passed {
            sections.push(format!("{} passes.", self.hook));
        }
        sections.join("\n")
    }
}
