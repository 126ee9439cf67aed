//! The page of `gradhook compare`.

use super::Measured;
use super::summary::{CAVEAT, RunSetup, tables};
use crate::cli::curve::Sample;
use crate::cli::workload::Outcome;
use crate::compare::cost::in_speed_units;
use crate::compare::page::{Axis, BYTES, Escaped, Page, each};
use crate::compare::{Cells, Comparison, Row, Table};
use crate::text::short;

const STEPS: Axis = Axis {
    title: "Steps",
    is_logarithmic: false,
    label: |step| if step.fract() == 0.0 { short(step) } else { String::new() },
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

pub fn render(comparison: &Comparison<Measured>, setup: &RunSetup) -> String {
    let (rows, page) = (&comparison.rows, Page::new(comparison));
    let [result, stages, estimate] = tables(comparison, setup).map(|table| page.table(table));
    let mut finished = rows.iter().flat_map(|row| &row.figures);
    let is_training = finished.any(|row| matches!(row.report.outcome, Outcome::Trained(_)));
    let (progress, quality) = if is_training { ("Loss", LOSS) } else { ("Error", ERROR) };
    // Its distance from the mean can be hundreds of times the others', and would flatten them.
    let is_left_out = |row: &Measured| !is_training && row.applies_momentum;
    let left_out = each(
        rows.iter().filter(|row| row.figures.as_ref().is_some_and(is_left_out)),
        |row| {
            let label = Escaped(&row.label);
            format!(
                "<p>{label} is not drawn: it applies momentum, so its output is not meant to be the mean.</p>"
            )
        },
    );
    let curves = |across, x: fn(&Sample) -> u64| {
        let point = |sample: &Sample| [x(sample) as f64, sample.value];
        page.plot(across, quality, |row| {
            (!is_left_out(row)).then(|| row.curve.samples.iter().map(point).collect())
        })
    };
    let times = |row: &Measured| {
        let speeds = (70..=120).map(|tenths| 10f64.powf(f64::from(tenths) / 10.0));
        Some(speeds.map(|speed| [speed, 1e3 * row.per_step.seconds_at(speed)]).collect())
    };
    let sections = format!(
        include_str!("page.html"),
        result = result,
        progress = progress,
        legend = page.legend(),
        by_steps = curves(STEPS, |sample| sample.step),
        by_bytes = curves(BYTES, |sample| sample.sent_bytes),
        left_out = left_out,
        caveat = CAVEAT,
        times = page.plot(SPEED, TIME, times),
        estimate = estimate,
        stages = stages,
    );
    let settings = Table::new("Label", rows.iter().map(settings));
    page.render(&sections, error_by_parameter, settings)
}

fn error_by_parameter(row: &Measured) -> Option<&[(String, f64)]> {
    Some(&row.report.outcome.deviation()?.error_by_parameter)
}

fn settings(row: &Row<Measured>) -> Option<Cells> {
    Some(row.settings(match &row.figures.as_ref()?.report.outcome {
        Outcome::Trained(run) => {
            vec![("optimizer".into(), format!("lr {}, momentum {}", short(run.lr), run.momentum))]
        }
        Outcome::Replayed(_) => Vec::new(),
    }))
}
