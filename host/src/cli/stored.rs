//! `gradhook inspect` of a checkpoint or a trace.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::output::print;
use crate::checkpoint::{CheckpointHeader, Folder, Identity};
use crate::text::{self, table};
use crate::trace::Trace;
use crate::{Parameter, Result};

#[derive(Serialize)]
#[serde(tag = "kind", rename = "checkpoint")]
struct StoredCheckpoint {
    version: u64,
    hook: Identity,
    step: u64,
    epoch: u64,
    ranks: usize,
    /// How many copies of the state the ranks have between them.
    replicas: usize,
    parameters: BTreeMap<String, Vec<usize>>,
    /// By slot name, over all ranks.
    state_bytes: BTreeMap<String, u64>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename = "trace")]
struct StoredTrace {
    steps: usize,
    ranks: usize,
    parameters: Vec<Described>,
}

#[derive(Serialize)]
struct Described {
    name: String,
    shape: Vec<usize>,
    dtype: String,
}

/// Reads every rank's file, and so finds one that is missing or damaged.
pub fn checkpoint(path: &Path, json: bool) -> anyhow::Result<()> {
    let folder = Folder(path);
    let saved = folder.current()?;
    let mut state_bytes = BTreeMap::new();
    let mut read = |rank| -> Result<CheckpointHeader> {
        let snapshot = folder.read(saved, rank)?;
        for (key, slot) in &snapshot.header.slots {
            let bytes = snapshot.tensors.get(key).map_or(0, |tensor| tensor.bytes.len() as u64);
            *state_bytes.entry(slot.name.clone()).or_default() += bytes;
        }
        Ok(snapshot.header)
    };
    let first = read(0)?;
    (1..saved.world_size).try_for_each(|rank| read(rank).map(drop))?;
    let replicas = first.replicas();
    let CheckpointHeader { version, hook, step, epoch, world_size: ranks, parameters, .. } = first;
    let found =
        StoredCheckpoint { version, hook, step, epoch, ranks, replicas, parameters, state_bytes };
    print(&found, json, StoredCheckpoint::render)
}

impl StoredCheckpoint {
    fn render(&self) -> String {
        let Identity { name, version, sha256, options, rules, .. } = &self.hook;
        let mut rows = vec![
            (
                "checkpoint",
                format!("version {}, step {}, epoch {}", self.version, self.step, self.epoch),
            ),
            (
                "ranks",
                format!("{}, in {}", self.ranks, text::count(self.replicas as u64, "replica")),
            ),
            ("model", text::count(self.parameters.len() as u64, "parameter")),
            ("hook", format!("{name} {version}")),
            ("sha256", sha256.clone()),
        ];
        let options = options.iter().map(|(name, value)| format!("{name} = {value}"));
        let slots = self
            .state_bytes
            .iter()
            .map(|(name, &bytes)| format!("{name}, {}", text::bytes(bytes as f64)));
        let rules = rules.iter().map(|rule| {
            format!(
                "{} for {}",
                rule.hook.name,
                text::count(rule.parameters.len() as u64, "parameter")
            )
        });
        rows.extend(labelled("options", options).chain(labelled("rules", rules)));
        rows.extend(labelled("state", slots));
        table(rows.into_iter().map(|(label, value)| [label.into(), text::printable(&value)]))
    }
}

/// Only the first line has the label.
fn labelled(
    label: &str,
    lines: impl Iterator<Item = String>,
) -> impl Iterator<Item = (&str, String)> {
    std::iter::once(label).chain(std::iter::repeat("")).zip(lines)
}

pub fn trace(path: &Path, json: bool) -> anyhow::Result<()> {
    let Trace { steps, ranks, parameters, .. } = Trace::open(path)?;
    let describe = |parameter: &Parameter| Described {
        name: parameter.name().into(),
        shape: parameter.shape().into(),
        dtype: parameter.dtype().to_string(),
    };
    let found = StoredTrace { steps, ranks, parameters: parameters.iter().map(describe).collect() };
    print(&found, json, |found| {
        let row = |Described { name, shape, dtype }: &Described| {
            [text::printable(name), dtype.clone(), format!("{shape:?}")]
        };
        let [steps, ranks] =
            [(steps, "step"), (ranks, "rank")].map(|(n, unit)| text::count(n as u64, unit));
        format!("A trace of {steps} on {ranks}.\n\n{}", table(found.parameters.iter().map(row)))
    })
}
