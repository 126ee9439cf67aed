//! A comparison as one page, with no scripts and nothing to fetch.

mod file;
mod html;
mod live;
mod plot;
mod runs;

use super::table::Table;
use crate::cli::output::figure;
pub use file::PageFile;
use html::{Escaped, each};
pub(super) use live::of_live_job;
use plot::{Axis, Line, plot};
pub(super) use runs::of_runs;

/// As many as `style.css` has.
const COLOURS: usize = 9;

struct Hook<'a> {
    label: &'a str,
    baseline: Option<&'static str>,
    has_finished: bool,
    /// In the model's order, which is the same for all hooks.
    error_by_parameter: Option<&'a [(String, f64)]>,
}

/// Each hook, with the CSS classes that give it one look everywhere.
struct Page<'a>(Vec<(Hook<'a>, String)>);

impl<'a> Page<'a> {
    fn new(hooks: impl Iterator<Item = Hook<'a>>) -> Self {
        let mut coloured = 0..;
        let dress = |(index, hook): (usize, Hook<'a>)| {
            let look = hook.baseline.map(String::from).unwrap_or_else(|| {
                let number = coloured.next().unwrap_or_default();
                format!("colour{} round{}", number % COLOURS, number / COLOURS % 2)
            });
            (hook, format!("hook hook{index} {look}"))
        };
        Self(hooks.enumerate().map(dress).collect())
    }

    /// Only `sections` is markup.
    fn render(
        &self,
        subject: &str,
        errors: impl Iterator<Item = String>,
        sections: &str,
        settings: Table,
        notes: &[String],
    ) -> String {
        format!(
            include_str!("page.html"),
            style = include_str!("style.css"),
            highlights = self.highlights(),
            version = env!("CARGO_PKG_VERSION"),
            subject = Escaped(subject),
            errors = each(errors, |error| format!("<p class=\"error\">{}</p>", Escaped(&error))),
            sections = sections,
            layers = self.layers(),
            settings = self.table(settings),
            notes = each(notes, |note| format!("<li>{}</li>", Escaped(note))),
        )
    }

    /// Pointing at a hook anywhere fades the other hooks' lines.
    fn highlights(&self) -> String {
        each(0..self.0.len(), |index| {
            format!("body:has(.hook{index}:hover) g.hook:not(.hook{index}) {{ opacity: .15 }}\n")
        })
    }

    fn legend(&self) -> String {
        let finished = self.0.iter().filter(|(hook, _)| hook.has_finished);
        each(finished, |(hook, classes)| name(hook, classes))
    }

    /// Takes each hook's points, if it has any.
    fn plot(
        &self,
        across: Axis,
        up: Axis,
        points: impl Iterator<Item = Option<Vec<[f64; 2]>>>,
    ) -> String {
        let lines = self.0.iter().zip(points).filter_map(|((hook, classes), points)| {
            Some(Line { label: hook.label, classes: classes.clone(), points: points? })
        });
        plot(across, up, lines.collect())
    }

    fn table(&self, Table { title, headings, rows }: Table) -> String {
        let headings = each(&headings, |heading| format!("<th>{}</th>", Escaped(heading)));
        let rows = each(self.0.iter().zip(rows), |((hook, classes), cells)| {
            let cells = each(&cells, |cell| format!("<td>{}</td>", Escaped(cell)));
            format!("<tr><th>{}</th>{cells}</tr>\n", name(hook, classes))
        });
        let title = Escaped(&title);
        format!("<table><thead><tr><th>{title}</th>{headings}</tr></thead>\n{rows}</table>")
    }

    /// A row for each parameter, with a bar for each hook.
    fn layers(&self) -> String {
        let columns: Vec<_> = (self.0.iter())
            .filter_map(|(hook, classes)| Some((hook, classes, hook.error_by_parameter?)))
            .collect();
        let Some((.., parameters)) = columns.first() else { return String::new() };
        let headings =
            each(&columns, |(hook, classes, _)| format!("<th>{}</th>", name(hook, classes)));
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

fn name(hook: &Hook, classes: &str) -> String {
    // A long label then breaks between its options.
    let label = Escaped(hook.label).to_string().replace(':', ":<wbr>");
    format!(r#"<span class="name {classes}">{label}</span>"#)
}
