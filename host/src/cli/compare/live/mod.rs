//! A comparison in a user's own job. The front end runs each entrant there, and this does the rest.

mod measurement;
pub(super) mod summary;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Serialize, Serializer};

use super::entrants;
pub use super::page::PageFile;
use crate::cli::arguments::OptionFlags;
use crate::cli::inspect::{Inspection, as_flags};
use crate::{Between, Config, Error, OnFailure, Result, Value, frontend, text};
pub(super) use measurement::Figures;
pub use measurement::Measurement;

/// What every other entrant is held against.
pub const BASELINE: &str = "dense";

/// A hook as it would run if the job swapped to it, but without the job's rules or a fallback.
pub struct Entrant(entrants::Entrant);

impl Entrant {
    /// Takes a built-in's name, a `.wasm` file or a config. `between` is where the job compresses.
    /// Unless that `is_chosen`, each entrant compresses where it would in a job of its own.
    pub fn new(
        hook: &Path,
        options: &[(String, Value)],
        job: &Config,
        between: Between,
        is_chosen: bool,
    ) -> Result<Self> {
        let adapt = |own: Config| match own.between {
            // Any job can run one between ranks, and only some have nodes.
            Some(other) if other != between && (is_chosen || other == Between::Nodes) => {
                Err(Error::Config(format!(
                    "{}it is \"{other}\", and the job's is \"{between}\"; hooks are compared on the job's own links, so leave it out",
                    own.cite("hook.between")
                )))
            }
            other => {
                let mut config = frontend::with_rules(job.clone(), Vec::new()).replaced_by(own);
                config.between = is_chosen.then_some(between).or(other);
                Ok(config.on_failure(OnFailure::Raise).measure_every(0))
            }
        };
        let entrant = entrants::Entrant::new(hook, &OptionFlags { pairs: Vec::new() }, adapt)?;
        let entrant = entrant.with_options(options)?;
        // A mistake in a rule should not wait for this entrant's turn.
        entrant.config.of_rules().try_for_each(|rule| Inspection::new(&rule).map(drop))?;
        Ok(Self(entrant))
    }

    /// As the user gave it, with its options.
    pub fn label(&self) -> &str {
        &self.0.label
    }

    /// What its trial runs.
    pub fn config(&self) -> &Config {
        &self.0.config
    }
}

/// The same on all ranks.
pub struct Comparison {
    pub(super) rows: Vec<Row>,
    ranks: usize,
    steps: u64,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub hook: String,
    options: BTreeMap<String, Value>,
    failure: Option<String>,
    notes: Vec<String>,
    #[serde(flatten, serialize_with = "figures_or_nulls")]
    pub figures: Option<Figures>,
    /// The hook's own name, and its options as flags.
    #[serde(skip)]
    pub description: String,
    #[serde(skip)]
    pub sha256: String,
    #[serde(skip)]
    pub baseline: Option<&'static str>,
}

impl Comparison {
    /// Takes each entrant with every rank's measurement of `steps` steps.
    pub fn new(trials: &[(&Entrant, Vec<Measurement>)], parameters: &[String], steps: u64) -> Self {
        let row = |(entrant, ranks): &(&Entrant, Vec<_>)| Row::new(&entrant.0, ranks, parameters);
        let mut rows: Vec<Row> = trials.iter().map(row).collect();
        let dense = rows.iter().find(|row| row.hook == BASELINE);
        if let Some(dense) = dense.and_then(|row| row.figures.clone()) {
            rows.iter_mut().flat_map(|row| &mut row.figures).for_each(|own| own.relate_to(&dense));
        }
        Self { rows, ranks: trials.first().map_or(0, |(_, ranks)| ranks.len()), steps }
    }

    /// A list of objects, in which a failed entrant's figures are null.
    pub fn rows_as_json(&self) -> String {
        serde_json::to_string(&self.rows).unwrap_or_default()
    }

    /// Writes it as one page.
    pub fn write(&self, file: PageFile) -> Result<()> {
        file.write(&super::page::of_live_job(self))
    }
}

impl Row {
    fn new(entrant: &entrants::Entrant, ranks: &[Measurement], parameters: &[String]) -> Self {
        let (hook, outcome) = (&entrant.hook, Figures::new(ranks, parameters));
        let warnings = ranks.iter().take(1).flat_map(|first| &first.warnings);
        let mut notes: Vec<_> = entrant.trial_options_note().into_iter().collect();
        notes.extend(outcome.iter().flat_map(|figures| figures.why_no_error.clone()));
        notes.extend(warnings.map(|warning| text::printable(warning)));
        Self {
            hook: entrant.label.clone(),
            options: hook.settings.clone(),
            failure: outcome.as_ref().err().map(|failure| text::printable(failure)),
            notes,
            figures: outcome.ok(),
            description: format!("{} {}", hook.description.name, as_flags(&hook.settings)),
            sha256: hook.sha256.clone(),
            baseline: entrant.baseline(),
        }
    }
}

/// So that all rows have the same keys.
fn figures_or_nulls<S: Serializer>(figures: &Option<Figures>, to: S) -> Result<S::Ok, S::Error> {
    match figures {
        Some(figures) => figures.serialize(to),
        None => {
            let empty = serde_json::to_value(Figures::default()).unwrap_or_default();
            to.collect_map(empty.as_object().into_iter().flatten().map(|(key, _)| (key, ())))
        }
    }
}
