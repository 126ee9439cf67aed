//! A comparison as one page, with no scripts and nothing to fetch.

mod file;
mod html;
mod plot;

use super::{Comparison, Row, Table};
use crate::text::{self, figure};
pub use file::PageFile;
pub use html::{Escaped, each};
pub use plot::Axis;
use plot::{Line, plot};

pub const BYTES: Axis = Axis {
    title: "Bytes sent by each rank",
    is_logarithmic: true,
    label: |bytes| text::bytes(bytes).replace(".00", ""),
};

/// As many as `style.css` has.
const COLOURS: usize = 9;

/// In the model's order, which is the same for all hooks.
type ErrorByParameter<F> = fn(&F) -> Option<&[(String, f64)]>;

pub struct Page<'a, F> {
    comparison: &'a Comparison<F>,
    /// Each row, with the CSS classes that give it one look everywhere.
    rows: Vec<(&'a Row<F>, String)>,
}

impl<'a, F> Page<'a, F> {
    pub fn new(comparison: &'a Comparison<F>) -> Self {
        let mut coloured = 0..;
        let dress = |(index, row): (usize, &'a Row<F>)| {
            let look = row.baseline.map(String::from).unwrap_or_else(|| {
                let number = coloured.next().unwrap_or_default();
                format!("colour{} round{}", number % COLOURS, number / COLOURS % 2)
            });
            (row, format!("hook hook{index} {look}"))
        };
        Self { comparison, rows: comparison.rows.iter().enumerate().map(dress).collect() }
    }

    /// Only `sections` is markup.
    pub fn render(&self, sections: &str, errors: ErrorByParameter<F>, settings: Table) -> String {
        let failure = |failure: String| format!("<p class=\"error\">{}</p>", Escaped(&failure));
        format!(
            include_str!("page.html"),
            style = include_str!("style.css"),
            highlights = self.highlights(),
            version = env!("CARGO_PKG_VERSION"),
            subject = Escaped(&self.comparison.subject),
            errors = each(self.comparison.failures(), failure),
            sections = sections,
            layers = self.layers(errors),
            settings = self.table(settings),
            notes = each(self.comparison.notes(), |note| format!("<li>{}</li>", Escaped(&note))),
        )
    }

    /// Pointing at a hook anywhere fades the other hooks' lines.
    fn highlights(&self) -> String {
        each(0..self.rows.len(), |index| {
            format!("body:has(.hook{index}:hover) g.hook:not(.hook{index}) {{ opacity: .15 }}\n")
        })
    }

    pub fn legend(&self) -> String {
        let finished = self.rows.iter().filter(|(row, _)| row.figures.is_some());
        each(finished, |(row, classes)| name(row, classes))
    }

    /// Draws each hook that has finished, and has points.
    pub fn plot(
        &self,
        across: Axis,
        up: Axis,
        points: impl Fn(&F) -> Option<Vec<[f64; 2]>>,
    ) -> String {
        let lines = self.rows.iter().filter_map(|(row, classes)| {
            let points = points(row.figures.as_ref()?)?;
            Some(Line { label: &row.label, classes: classes.clone(), points })
        });
        plot(across, up, lines.collect())
    }

    pub fn table(&self, Table { title, headings, rows }: Table) -> String {
        let headings = each(&headings, |heading| format!("<th>{}</th>", Escaped(heading)));
        let rows = each(self.rows.iter().zip(rows), |((row, classes), cells)| {
            let cells = each(&cells, |cell| format!("<td>{}</td>", Escaped(cell)));
            format!("<tr><th>{}</th>{cells}</tr>\n", name(row, classes))
        });
        let title = Escaped(&title);
        format!("<table><thead><tr><th>{title}</th>{headings}</tr></thead>\n{rows}</table>")
    }

    /// A row for each parameter, with a bar for each hook.
    fn layers(&self, errors: ErrorByParameter<F>) -> String {
        let columns: Vec<_> = (self.rows.iter())
            .filter_map(|(row, classes)| Some((row, classes, errors(row.figures.as_ref()?)?)))
            .collect();
        let Some((.., parameters)) = columns.first() else { return String::new() };
        let headings =
            each(&columns, |(row, classes, _)| format!("<th>{}</th>", name(row, classes)));
        let rows = each(parameters.iter().enumerate(), |(index, (parameter, _))| {
            let cells = each(&columns, |(_, classes, errors)| {
                let error = errors[index].1;
                let percent = if error.is_nan() { 0.0 } else { 100.0 * error.min(1.0) };
                let shown = if error.is_nan() { "-".into() } else { figure(error) };
                format!(r#"<td class="bar {classes}" style="--share:{percent:.1}%">{shown}</td>"#)
            });
            format!("<tr><th>{}</th>{cells}</tr>\n", Escaped(parameter))
        });
        format!("<table><thead><tr><th>Parameter</th>{headings}</tr></thead>\n{rows}</table>")
    }
}

fn name<F>(row: &Row<F>, classes: &str) -> String {
    // A long label then breaks between its options.
    let label = Escaped(&row.label).to_string().replace(':', ":<wbr>");
    format!(r#"<span class="name {classes}">{label}</span>"#)
}
