//! The page of `gradhook compare`.

use super::html::{Escaped, each};
use super::plot::Axis;
use super::{Hook, Page};
use crate::cli::compare::cost::in_speed_units;
use crate::cli::compare::summary::CAVEAT;
use crate::cli::compare::table::{Cells, Table};
use crate::cli::compare::{Comparison, Measured, Row};
use crate::cli::curve::Sample;
use crate::cli::output::short;
use crate::cli::workload::Outcome;

const STEPS: Axis = Axis {
    title: "Steps",
    is_logarithmic: false,
    label: |step| if step.fract() == 0.0 { short(step) } else { String::new() },
};
pub const BYTES: Axis = Axis {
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

pub(in crate::cli::compare) fn of_runs(comparison: &Comparison) -> String {
    let rows = &comparison.hooks;
    let page = Page::new(rows.iter().map(hook));
    let measured = || rows.iter().map(Row::measured);
    let [result, stages, estimate] = comparison.tables().map(|table| page.table(table));
    let is_training =
        measured().flatten().any(|row| matches!(row.report.outcome, Outcome::Trained(_)));
    let (progress, quality) = if is_training { ("Loss", LOSS) } else { ("Error", ERROR) };
    // Its distance from the mean can be hundreds of times the others', and would flatten them.
    let is_left_out = |row: &Measured| !is_training && row.applies_momentum;
    let left_out = each(rows.iter().filter(|row| row.measured().is_some_and(is_left_out)), |row| {
        let label = Escaped(&row.label);
        format!(
            "<p>{label} is not drawn: it applies momentum, so its output is not meant to be the mean.</p>"
        )
    });
    let curves = |across, x: fn(&Sample) -> u64| {
        let point = |sample: &Sample| [x(sample) as f64, sample.value];
        let curve = |row: &Measured| row.curve.samples.iter().map(point).collect();
        page.plot(
            across,
            quality,
            measured().map(|row| row.filter(|row| !is_left_out(row)).map(curve)),
        )
    };
    let times = |row: &Measured| {
        let speeds = (70..=120).map(|tenths| 10f64.powf(f64::from(tenths) / 10.0));
        speeds.map(|speed| [speed, 1e3 * row.per_step.seconds_at(speed)]).collect()
    };
    let sections = format!(
        include_str!("runs.html"),
        result = result,
        progress = progress,
        legend = page.legend(),
        by_steps = curves(STEPS, |sample| sample.step),
        by_bytes = curves(BYTES, |sample| sample.sent_bytes),
        left_out = left_out,
        caveat = CAVEAT,
        times = page.plot(SPEED, TIME, measured().map(|row| row.map(times))),
        estimate = estimate,
        stages = stages,
    );
    let settings = Table::new("Label", rows.iter().map(settings));
    page.render(&comparison.subject(), comparison.errors(), &sections, settings, &comparison.notes)
}

fn hook(row: &Row) -> Hook<'_> {
    let deviation = row.measured().and_then(|row| row.report.outcome.deviation());
    Hook {
        label: &row.label,
        baseline: row.baseline,
        has_finished: row.measured().is_some(),
        error_by_parameter: deviation.map(|deviation| &*deviation.error_by_parameter),
    }
}

fn settings(row: &Row) -> Option<Cells> {
    let report = &row.measured()?.report;
    let mut cells = vec![("hook and options".into(), format!("{} {}", report.hook, row.options))];
    if let Outcome::Trained(run) = &report.outcome {
        let optimizer = format!("lr {}, momentum {}", short(run.lr), run.momentum);
        cells.push(("optimizer".into(), optimizer));
    }
    cells.push(("sha256".into(), report.sha256[..12].into()));
    Some(cells)
}
