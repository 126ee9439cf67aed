//! The comparison as one page, with no scripts and nothing to fetch.

mod html;
mod plot;

use super::cost::in_speed_units;
use super::summary::{CAVEAT, Table};
use super::{Comparison, Measured, Row};
use crate::cli::curve::Sample;
use crate::cli::output::{figure, short};
use crate::cli::workload::Outcome;
use html::{Escaped, each};
use plot::{Axis, Line, plot};

/// As many as `style.css` has.
const COLOURS: usize = 9;

const STEPS: Axis = Axis {
    title: "Steps",
    is_logarithmic: false,
    label: |step| if step.fract() == 0.0 { short(step) } else { String::new() },
};
const BYTES: Axis = Axis {
    title: "Bytes sent by each rank",
    is_logarithmic: true,
    label: |bytes| crate::text::bytes(bytes).replace(".00", ""),
};
const LOSS: Axis = Axis { title: "Training loss", is_logarithmic: true, label: short };
const ERROR: Axis =
    Axis { title: "Error of the sum of outputs", is_logarithmic: false, label: short };
const TIME: Axis = Axis { title: "Estimated ms per step", is_logarithmic: true, label: short };
const SPEED: Axis = Axis {
    title: "Link speed",
    is_logarithmic: true,
    label: |speed| {
        let (number, unit) = in_speed_units(speed);
        format!("{number} {unit}")
    },
};

pub fn render(comparison: &Comparison) -> String {
    let page = Page::new(comparison);
    let [result, stages, estimate] = comparison.tables().map(|table| page.table(table));
    let is_training =
        page.finished().any(|(.., row)| matches!(row.report.outcome, Outcome::Trained(_)));
    let (progress, quality) = if is_training { ("Loss", LOSS) } else { ("Error", ERROR) };
    // Its distance from the mean can be hundreds of times the others', and would flatten them.
    let is_left_out = |row: &Measured| !is_training && row.applies_momentum;
    let left_out = each(page.finished().filter(|(.., row)| is_left_out(row)), |(row, ..)| {
        let label = Escaped(&row.label);
        format!(
            "<p>{label} is not drawn: it applies momentum, so its output is not meant to be the mean.</p>"
        )
    });
    let curves = |across, x: fn(&Sample) -> u64| {
        let point = |sample: &Sample| [x(sample) as f64, sample.value];
        page.plot(across, quality, |row| match is_left_out(row) {
            true => Vec::new(),
            false => row.curve.samples.iter().map(point).collect(),
        })
    };
    let times = page.plot(SPEED, TIME, |row| {
        let speeds = (70..=120).map(|tenths| 10f64.powf(f64::from(tenths) / 10.0));
        speeds.map(|speed| [speed, 1e3 * row.per_step.seconds_at(speed)]).collect()
    });
    format!(
        include_str!("page.html"),
        style = include_str!("style.css"),
        highlights = page.highlights(),
        version = env!("CARGO_PKG_VERSION"),
        subject = Escaped(&comparison.subject()),
        errors = each(comparison.errors(), |error| format!(
            "<p class=\"error\">{}</p>",
            Escaped(&error)
        )),
        result = result,
        progress = progress,
        legend = page.legend(),
        by_steps = curves(STEPS, |sample| sample.step),
        by_bytes = curves(BYTES, |sample| sample.sent_bytes),
        left_out = left_out,
        caveat = CAVEAT,
        times = times,
        estimate = estimate,
        stages = stages,
        layers = page.layers(),
        options = page.options(),
        notes = each(&comparison.notes, |note| format!("<li>{}</li>", Escaped(note))),
    )
}

/// Each hook, with the CSS classes that give it one look everywhere.
struct Page<'a>(Vec<(&'a Row, String)>);

impl<'a> Page<'a> {
    fn new(comparison: &'a Comparison) -> Self {
        let mut coloured = 0..;
        let dress = |(index, row): (usize, &'a Row)| {
            let look = row.baseline.map(String::from).unwrap_or_else(|| {
                let number = coloured.next().unwrap_or_default();
                format!("colour{} round{}", number % COLOURS, number / COLOURS % 2)
            });
            (row, format!("hook hook{index} {look}"))
        };
        Self(comparison.hooks.iter().enumerate().map(dress).collect())
    }

    fn finished(&self) -> impl Iterator<Item = (&'a Row, &str, &'a Measured)> {
        self.0.iter().filter_map(|(row, classes)| Some((*row, classes.as_str(), row.measured()?)))
    }

    /// Pointing at a hook anywhere fades the other hooks' lines.
    fn highlights(&self) -> String {
        each(0..self.0.len(), |index| {
            format!("body:has(.hook{index}:hover) g.hook:not(.hook{index}) {{ opacity: .15 }}\n")
        })
    }

    fn legend(&self) -> String {
        each(self.finished(), |(row, classes, _)| name(row, classes))
    }

    fn plot(&self, across: Axis, up: Axis, points: impl Fn(&Measured) -> Vec<[f64; 2]>) -> String {
        let line = |(row, classes, measured): (&'a Row, &str, _)| Line {
            label: &row.label,
            classes: classes.into(),
            points: points(measured),
        };
        plot(across, up, self.finished().map(line).collect())
    }

    fn table(&self, Table { title, headings, rows }: Table) -> String {
        let headings = each(&headings, |heading| format!("<th>{}</th>", Escaped(heading)));
        let rows = each(self.0.iter().zip(rows), |((row, classes), cells)| {
            let cells = each(&cells, |cell| format!("<td>{}</td>", Escaped(cell)));
            format!("<tr><th>{}</th>{cells}</tr>\n", name(row, classes))
        });
        let title = Escaped(&title);
        format!("<table><thead><tr><th>{title}</th>{headings}</tr></thead>\n{rows}</table>")
    }

    /// A row for each parameter, with a bar for each hook.
    fn layers(&self) -> String {
        let columns: Vec<_> = self
            .finished()
            .filter_map(|(row, classes, measured)| {
                Some((row, classes, &measured.report.outcome.deviation()?.error_by_parameter))
            })
            .collect();
        let Some((.., parameters)) = columns.first() else { return String::new() };
        let headings =
            each(&columns, |(row, classes, _)| format!("<th>{}</th>", name(row, classes)));
        let rows = each(parameters.iter().enumerate(), |(index, (parameter, _))| {
            let cells = each(&columns, |(_, classes, errors)| {
                let error = errors[index].1;
                let percent = if error.is_nan() { 0.0 } else { 100.0 * error.min(1.0) };
                format!(
                    r#"<td class="bar {classes}" style="--share:{percent:.1}%">{}</td>"#,
                    figure(error)
                )
            });
            format!("<tr><th>{}</th>{cells}</tr>\n", Escaped(parameter))
        });
        format!("<table><thead><tr><th>Parameter</th>{headings}</tr></thead>\n{rows}</table>")
    }

    fn options(&self) -> String {
        each(self.finished(), |(row, classes, Measured { report, .. })| {
            let optimizer = match &report.outcome {
                Outcome::Trained(run) => format!("lr {}, momentum {}", short(run.lr), run.momentum),
                Outcome::Replayed(_) => String::new(),
            };
            format!(
                "<tr><th>{}</th><td><code>{} {}</code></td><td>{optimizer}</td><td><code>{}</code></td></tr>\n",
                name(row, classes),
                Escaped(&report.hook),
                Escaped(&row.options),
                &report.sha256[..12],
            )
        })
    }
}

fn name(row: &Row, classes: &str) -> String {
    format!(r#"<span class="name {classes}">{}</span>"#, Escaped(&row.label))
}
