//! The page of a comparison in a user's own job.

use super::Figures;
use super::summary::{CAVEAT, result, stages};
use crate::compare::page::{Axis, BYTES, Escaped, Page, each};
use crate::compare::{Comparison, Table};
use crate::text::short;

const ERROR: Axis = Axis { title: "Error", is_logarithmic: false, label: short };
const TIME: Axis = Axis { title: "Measured ms per step", is_logarithmic: false, label: short };
const LINK_BYTES: Axis = Axis { title: "Bytes on a rank's links per step", ..BYTES };

pub fn render(comparison: &Comparison<Figures>) -> String {
    let page = Page::new(comparison);
    let errors_against = |across, x: fn(&Figures) -> f64| {
        page.plot(across, ERROR, |figures| Some(vec![[x(figures), figures.error?]]))
    };
    let sections = format!(
        include_str!("page.html"),
        result = page.table(comparison.table("Result", result)),
        caveat = CAVEAT,
        recommendation = each(
            comparison.recommendation.iter().flat_map(|all| all.lines()),
            |line| format!("<p>{}</p>", Escaped(line))
        ),
        legend = page.legend(),
        by_time = errors_against(TIME, |figures| 1e3 * figures.step_seconds),
        by_bytes = errors_against(LINK_BYTES, |figures| figures.link_bytes),
        stages = page.table(comparison.table("Time per step, in ms", stages)),
    );
    let settings = comparison.rows.iter().map(|row| Some(row.settings(Vec::new())));
    page.render(&sections, error_by_parameter, Table::new("Label", settings))
}

fn error_by_parameter(figures: &Figures) -> Option<&[(String, f64)]> {
    figures.error.map(|_| &*figures.error_by_parameter)
}
