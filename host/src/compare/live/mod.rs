//! A comparison in a user's own job. The front end runs each candidate there, and this does the rest.

mod measurement;
mod page;
mod summary;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Serialize, Serializer};

use super::{Candidate, Comparison, PageFile, Row};
use crate::inspection::Inspection;
use crate::{Between, Config, Error, OnFailure, Result, Value, text};
pub use measurement::{Figures, Measurement};

/// What every other candidate is held against.
pub const BASELINE: &str = "dense";

impl Candidate {
    /// A hook as it would run if the job swapped to it, but without the job's rules or a fallback.
    ///
    /// Takes a built-in's name, a `.wasm` file or a config. `between` is where the job compresses.
    /// Unless that `is_chosen`, each candidate compresses where it would in a job of its own.
    pub fn in_job(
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
                let mut config = job.clone();
                config.rules.clear();
                config = config.replaced_by(own);
                config.between = is_chosen.then_some(between).or(other);
                Ok(config.on_failure(OnFailure::Raise).measure_every(0))
            }
        };
        let candidate = Self::new(hook, &[], adapt)?.with_options(options)?;
        // A mistake in a rule should not wait for this candidate's turn.
        candidate.config.of_rules().try_for_each(|rule| Inspection::new(&rule).map(drop))?;
        Ok(candidate)
    }
}

#[derive(Serialize)]
struct JsonRow<'a> {
    hook: &'a str,
    options: &'a BTreeMap<String, Value>,
    failure: Option<&'a str>,
    notes: &'a [String],
    #[serde(flatten, serialize_with = "figures_or_nulls")]
    figures: Option<&'a Figures>,
}

impl Comparison<Figures> {
    /// Takes each candidate with every rank's measurement of `steps` steps.
    pub fn in_job(
        trials: &[(&Candidate, Vec<Measurement>)],
        parameters: &[String],
        steps: u64,
    ) -> Self {
        let ranks = trials.first().map_or(0, |(_, ranks)| ranks.len());
        let (ranks, steps) = (text::count(ranks as u64, "rank"), text::count(steps, "step"));
        let rows = trials.iter().map(|(candidate, ranks)| row(candidate, ranks, parameters));
        let mut comparison = Self {
            subject: format!("this job's {ranks}, with {steps} timed for each"),
            rows: rows.collect(),
            general_notes: Vec::new(),
            recommendation: None,
        };
        if let Some(dense) = comparison.baseline(BASELINE).cloned() {
            let finished = comparison.rows.iter_mut().flat_map(|row| &mut row.figures);
            finished.for_each(|own| own.relate_to(&dense));
        }
        comparison
    }

    /// A list of objects, in which a failed candidate's figures are null.
    pub fn rows_as_json(&self) -> String {
        let rows = self.rows.iter().map(|row| JsonRow {
            hook: &row.label,
            options: &row.options,
            failure: row.failure.as_deref(),
            notes: &row.notes,
            figures: row.figures.as_ref(),
        });
        serde_json::to_string(&Vec::from_iter(rows)).unwrap_or_default()
    }

    /// Writes it as one page.
    pub fn write(&self, file: PageFile) -> Result<()> {
        file.write(&page::render(self))
    }
}

fn row(candidate: &Candidate, ranks: &[Measurement], parameters: &[String]) -> Row<Figures> {
    let outcome = Figures::new(ranks, parameters).map_err(|failure| text::printable(&failure));
    let warnings = ranks.iter().take(1).flat_map(|first| &first.warnings);
    let mut row = Row::new(candidate, outcome);
    row.notes.extend(candidate.trial_options_note());
    row.notes.extend(row.figures.iter().flat_map(|figures| figures.why_no_error.clone()));
    row.notes.extend(warnings.map(|warning| text::printable(warning)));
    row
}

/// So that all rows have the same keys.
fn figures_or_nulls<S: Serializer>(figures: &Option<&Figures>, to: S) -> Result<S::Ok, S::Error> {
    match figures {
        Some(figures) => figures.serialize(to),
        None => {
            let empty = serde_json::to_value(Figures::default()).unwrap_or_default();
            to.collect_map(empty.as_object().into_iter().flatten().map(|(key, _)| (key, ())))
        }
    }
}
