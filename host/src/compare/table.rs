//! A table with a row for each hook, for the terminal and for the page.

use crate::text::table;

/// Each with its column's heading.
pub type Cells = Vec<(String, String)>;

pub struct Table {
    pub title: String,
    /// After the hook's label.
    pub headings: Vec<String>,
    /// In the order of the hooks.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// A hook that has failed has no cells.
    pub fn new(title: &str, hooks: impl IntoIterator<Item = Option<Cells>>) -> Self {
        let (mut headings, mut rows) = (Vec::new(), Vec::new());
        for cells in hooks {
            let mut values = vec!["failed".into()];
            if let Some(cells) = cells {
                (headings, values) = cells.into_iter().unzip();
            }
            rows.push(values);
        }
        Self { title: title.into(), headings, rows }
    }

    pub fn render<'a>(self, labels: impl Iterator<Item = &'a str>) -> String {
        let labels = labels.map(|label| format!("  {label}"));
        let lines = [(self.title, self.headings)].into_iter().chain(labels.zip(self.rows));
        table(lines.map(|(first, rest)| [vec![first], rest].concat()))
    }
}
