//! `gradhook quality`. This checks the hook, and then becomes the Python that trains with it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::Context;
use serde::Serialize;

use super::arguments::QualityArguments;
use crate::compare::{Candidate, split_options};
use crate::config::{RunSection, is_config, pinned};
use crate::inspection::Inspection;
use crate::{Between, Error, OnFailure, Result, Value, interpreter};

const TRAINING: &str = "from gradhook._quality._command import main; main()";
const NO_PYTHON: &str = "`quality` trains with PyTorch, and this program was built without Python; run `pip install '.[quality]'` in gradhook's checkout, and use the `gradhook` command that it installs";

/// What `gradhook._quality._request` reads. Paths may not be UTF-8, and go beside it.
#[derive(Serialize)]
struct Request<'a> {
    #[serde(flatten)]
    arguments: &'a QualityArguments,
    json: bool,
    label: &'a str,
    /// As `-o` takes them.
    options: BTreeMap<&'a str, String>,
    inspection: &'a Inspection,
    notes: Vec<String>,
}

/// Returns only if it fails.
///
/// The ranks are forked, which this process can't do safely once the sandbox's clock is running.
pub fn quality(arguments: &QualityArguments, json: bool) -> anyhow::Result<u8> {
    let python = interpreter::path().ok_or_else(|| Error::Usage(NO_PYTHON.into()))?;
    let candidate = load(arguments)?;
    let options = candidate.config.options.iter();
    let request = Request {
        arguments,
        json,
        label: &candidate.label,
        options: options.map(|(name, value)| (name.as_str(), value.unquoted())).collect(),
        inspection: &candidate.hook,
        notes: notes(&candidate, arguments.steps),
    };
    let error = interpreter::running(python, TRAINING)
        .arg(serde_json::to_string(&request)?)
        .arg(name_for_ranks(&arguments.hook, &candidate.hook))
        .args((!arguments.no_plot).then_some(&arguments.plot))
        .exec();
    Err(error).with_context(|| format!("{} can't be started", python.display()))
}

fn load(arguments: &QualityArguments) -> Result<Candidate> {
    let pairs = arguments.options.pairs.iter();
    let options: Vec<(String, Value)> =
        pairs.map(|(name, value)| (name.clone(), value.as_str().into())).collect();
    let candidate = Candidate::new(&arguments.hook, &[], Ok)?.with_options(&options)?;
    candidate.config.of_rules().try_for_each(|rule| Inspection::new(&rule).map(drop))?;
    Ok(candidate)
}

/// Each run loads the hook anew, and the pin keeps an edit from changing it between them.
fn name_for_ranks(given: &Path, hook: &Inspection) -> OsString {
    let (name, _) = split_options(given);
    if is_config(name) { name.into() } else { pinned(name, &hook.sha256) }
}

fn notes(candidate: &Candidate, steps: u64) -> Vec<String> {
    let (config, claims) = (&candidate.config, candidate.hook.claims);
    let start = claims.first_compressed_step;
    let of_the_job = [
        (claims.reads_timings, "it chooses by timing, and ranks here have no slow link between them; fix its choice with its options".into()),
        (start >= steps, format!("it starts to compress at step {start}, after this run's end; start it sooner with its options, or raise --steps")),
        ((1..steps).contains(&start), format!("it starts to compress at step {start}, and its bytes include the steps before that")),
        (config.run != RunSection::default(), "the config's [run] table is for `run` and `compare`; here only the flags count".into()),
        (config.on_failure == OnFailure::Dense, "the config's `on_failure` would hide a failure, and is not used here".into()),
        (config.between == Some(Between::Nodes), "the config compresses between nodes, and here each rank stands for a node".into()),
    ];
    let applying = of_the_job.into_iter().filter_map(|(applies, note)| applies.then_some(note));
    candidate.trial_options_note().into_iter().chain(applying).collect()
}
