//! The page of a comparison in a user's own job.

use super::plot::Axis;
use super::runs::BYTES;
use super::{Hook, Page};
use crate::cli::compare::live::summary::CAVEAT;
use crate::cli::compare::live::{Comparison, Figures, Row};
use crate::cli::compare::table::Table;
use crate::cli::output::short;

const ERROR: Axis = Axis { title: "Error", is_logarithmic: false, label: short };
const TIME: Axis = Axis { title: "Measured ms per step", is_logarithmic: false, label: short };
const LINK_BYTES: Axis = Axis { title: "Bytes on a rank's links per step", ..BYTES };

pub fn of_live_job(comparison: &Comparison) -> String {
    let rows = &comparison.rows;
    let page = Page::new(rows.iter().map(hook));
    let errors_against = |across, x: fn(&Figures) -> f64| {
        let point = |figures: &Figures| Some(vec![[x(figures), figures.error?]]);
        page.plot(across, ERROR, rows.iter().map(|row| row.figures.as_ref().and_then(point)))
    };
    let sections = format!(
        include_str!("live.html"),
        result = page.table(comparison.result()),
        caveat = CAVEAT,
        legend = page.legend(),
        by_time = errors_against(TIME, |figures| 1e3 * figures.step_seconds),
        by_bytes = errors_against(LINK_BYTES, |figures| figures.link_bytes),
        stages = page.table(comparison.stages()),
    );
    let settings = rows.iter().map(|row| {
        let (hook, sha256) = (row.description.clone(), row.sha256[..12].into());
        Some(vec![("hook and options".into(), hook), ("sha256".into(), sha256)])
    });
    let (settings, notes) = (Table::new("Label", settings), comparison.notes());
    page.render(&comparison.subject(), comparison.failures(), &sections, settings, &notes)
}

fn hook(row: &Row) -> Hook<'_> {
    let with_error = row.figures.as_ref().filter(|figures| figures.error.is_some());
    Hook {
        label: &row.hook,
        baseline: row.baseline,
        has_finished: row.figures.is_some(),
        error_by_parameter: with_error.map(|figures| &*figures.error_by_parameter),
    }
}
