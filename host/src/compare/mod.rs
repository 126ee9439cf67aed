//! Hooks side by side, as tables and as a page. `gradhook compare` measures them on a workload of
//! its own, and [`live`] in a user's job.

mod candidate;
pub(crate) mod cost;
pub mod live;
pub(crate) mod page;
mod table;

use std::collections::BTreeMap;

use crate::Value;
use crate::inspection::as_flags;
pub use candidate::Candidate;
pub(crate) use candidate::{BASELINES, split_options};
pub use page::PageFile;
pub(crate) use table::{Cells, Table};

/// `F` is what has been measured of each candidate.
pub struct Comparison<F> {
    /// What the hooks were compared on.
    pub(crate) subject: String,
    pub(crate) rows: Vec<Row<F>>,
    /// Those that are about no single row.
    pub(crate) general_notes: Vec<String>,
    /// What the user should run, and why.
    pub recommendation: Option<String>,
}

/// How one candidate did.
pub(crate) struct Row<F> {
    pub label: String,
    pub baseline: Option<&'static str>,
    pub options: BTreeMap<String, Value>,
    /// None if it did not finish.
    pub figures: Option<F>,
    /// One that has finished can have failed too, as by diverging.
    pub failure: Option<String>,
    pub notes: Vec<String>,
    /// The hook's own name.
    name: String,
    sha256: String,
}

impl<F> Row<F> {
    pub fn new(candidate: &Candidate, outcome: Result<F, String>) -> Self {
        Self {
            label: candidate.label.clone(),
            baseline: candidate.baseline(),
            options: candidate.hook.settings.clone(),
            failure: outcome.as_ref().err().cloned(),
            figures: outcome.ok(),
            notes: Vec::new(),
            name: candidate.hook.description.name.clone(),
            sha256: candidate.hook.sha256.clone(),
        }
    }

    /// What ran, for the page. `more` goes between the hook and its checksum.
    pub fn settings(&self, more: Cells) -> Cells {
        let hook =
            ("hook and options".into(), format!("{} {}", self.name, as_flags(&self.options)));
        [vec![hook], more, vec![("sha256".into(), self.sha256[..12].into())]].concat()
    }
}

impl<F> Comparison<F> {
    /// None if that baseline did not finish.
    pub(crate) fn baseline(&self, name: &str) -> Option<&F> {
        self.rows.iter().find(|row| row.baseline == Some(name))?.figures.as_ref()
    }

    pub(crate) fn table(&self, title: &str, cells: fn(&F) -> Cells) -> Table {
        Table::new(title, self.rows.iter().map(|row| row.figures.as_ref().map(cells)))
    }

    /// For the terminal.
    pub(crate) fn render_table(&self, table: Table) -> String {
        table.render(self.rows.iter().map(|row| &*row.label))
    }

    pub(crate) fn failures(&self) -> impl Iterator<Item = String> {
        self.rows.iter().filter_map(|row| Some(format!("{}: {}", row.label, row.failure.as_ref()?)))
    }

    pub(crate) fn notes(&self) -> impl Iterator<Item = String> {
        let of_rows = self
            .rows
            .iter()
            .flat_map(|row| row.notes.iter().map(|note| format!("{}: {note}", row.label)));
        of_rows.chain(self.general_notes.iter().cloned())
    }
}
