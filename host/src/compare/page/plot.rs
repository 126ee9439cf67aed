//! Line plots as SVG.

use super::html::{Escaped, each};

const SIZE: [f64; 2] = [520.0, 330.0];
/// The plot's area, from where each axis starts to where it ends.
const ACROSS: [f64; 2] = [62.0, 490.0];
const UP: [f64; 2] = [284.0, 12.0];
const MOST_TICKS: f64 = 7.0;

#[derive(Clone, Copy)]
pub struct Axis {
    pub title: &'static str,
    pub is_logarithmic: bool,
    pub label: fn(f64) -> String,
}

pub struct Line<'a> {
    pub label: &'a str,
    /// The CSS classes that draw it.
    pub classes: String,
    pub points: Vec<[f64; 2]>,
}

/// An axis fitted to its data, with a tick at each end.
struct AxisScale {
    axis: Axis,
    ticks: Vec<f64>,
    pixels: [f64; 2],
}

impl Axis {
    fn shows(self, value: f64) -> bool {
        value.is_finite() && (value > 0.0 || !self.is_logarithmic)
    }

    /// Round values that enclose `low` and `high`. A linear axis starts at 0.
    fn ticks(self, low: f64, high: f64) -> Vec<f64> {
        if self.is_logarithmic {
            let (low, high) = (low.log10().floor(), high.log10().ceil());
            let decades = (high - low).max(1.0);
            let stride = (decades / MOST_TICKS).ceil();
            let tick = |index: i32| 10f64.powi(low as i32 + index * stride as i32);
            return (0..=(decades / stride).ceil() as i32).map(tick).collect();
        }
        let high = if high > 0.0 { high } else { 1.0 };
        let power = 10f64.powf((high / MOST_TICKS).log10().floor());
        let strides = [1.0, 2.0, 5.0].map(|factor| factor * power);
        let stride = strides.into_iter().find(|stride| high / stride <= MOST_TICKS);
        let stride = stride.unwrap_or(10.0 * power);
        (0..=(high / stride).ceil() as i32).map(|index| f64::from(index) * stride).collect()
    }
}

impl AxisScale {
    fn new(axis: Axis, values: impl Iterator<Item = f64>, pixels: [f64; 2]) -> Self {
        let extent = values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let (low, high) = extent.unwrap_or((1.0, 1.0));
        Self { axis, ticks: axis.ticks(low, high), pixels }
    }

    fn place(&self, value: f64) -> f64 {
        let ends = [self.ticks[0], self.ticks[self.ticks.len() - 1], value];
        let [low, high, value] = if self.axis.is_logarithmic { ends.map(f64::log10) } else { ends };
        self.pixels[0] + (self.pixels[1] - self.pixels[0]) * (value - low) / (high - low)
    }

    /// Each tick's place and label.
    fn marks(&self) -> impl Iterator<Item = (f64, String)> {
        self.ticks.iter().map(|&tick| (self.place(tick), (self.axis.label)(tick)))
    }
}

/// Points that an axis can't show, such as those of a run that diverged, are left out.
pub fn plot(across: Axis, up: Axis, mut lines: Vec<Line>) -> String {
    lines.iter_mut().for_each(|line| line.points.retain(|&[x, y]| across.shows(x) && up.shows(y)));
    let values = |axis: usize| lines.iter().flat_map(|line| &line.points).map(move |at| at[axis]);
    let (x, y) = (AxisScale::new(across, values(0), ACROSS), AxisScale::new(up, values(1), UP));

    let ([width, height], [left, right], [bottom, top]) = (SIZE, ACROSS, UP);
    let columns = each(x.marks(), |(at, label)| {
        format!(
            r#"<path class="grid" d="M{at:.1} {top}V{bottom}"/><text x="{at:.1}" y="{}" text-anchor="middle">{label}</text>"#,
            bottom + 18.0
        )
    });
    let rows = each(y.marks(), |(at, label)| {
        format!(
            r#"<path class="grid" d="M{left} {at:.1}H{right}"/><text x="{}" y="{at:.1}" dy="4" text-anchor="end">{label}</text>"#,
            left - 7.0
        )
    });
    let paths = each(&lines, |Line { label, classes, points }| {
        let place = |&[a, b]: &[f64; 2]| [x.place(a), y.place(b)];
        let Some([end_x, end_y]) = points.last().map(place) else { return String::new() };
        let points = each(points.iter().map(place), |[a, b]| format!("{a:.1},{b:.1} "));
        format!(
            r#"<g class="{classes}"><title>{}</title><polyline points="{points}"/><circle cx="{end_x:.1}" cy="{end_y:.1}" r="3"/></g>"#,
            Escaped(label)
        )
    });
    format!(
        r#"<svg viewBox="0 0 {width} {height}" role="img" aria-label="{1} against {0}">{columns}{rows}
<text class="axis" x="{2}" y="{3}" text-anchor="middle">{0}</text>
<text class="axis" transform="translate(12 {4}) rotate(-90)" text-anchor="middle">{1}</text>
{paths}</svg>"#,
        across.title,
        up.title,
        (left + right) / 2.0,
        height - 6.0,
        (top + bottom) / 2.0,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINEAR: Axis = Axis { title: "", is_logarithmic: false, label: |x| x.to_string() };
    const LOG: Axis = Axis { is_logarithmic: true, ..LINEAR };

    #[test]
    fn ticks_are_round_and_enclose_the_data() {
        assert_eq!(LINEAR.ticks(1.0, 450.0), [0.0, 100.0, 200.0, 300.0, 400.0, 500.0]);
        assert_eq!(LOG.ticks(2.0, 300.0), [1.0, 10.0, 100.0, 1000.0]);
        assert_eq!(LOG.ticks(10.0, 10.0), [10.0, 100.0]);
        assert_eq!(LOG.ticks(1.0, 1e9), [1.0, 1e2, 1e4, 1e6, 1e8, 1e10]);
    }

    #[test]
    fn points_that_cannot_be_shown_are_left_out() {
        let points = vec![[1.0, f64::NAN], [2.0, 0.0], [3.0, f64::INFINITY], [4.0, 10.0]];
        let svg = plot(LINEAR, LOG, vec![Line { label: "", classes: String::new(), points }]);
        assert!(svg.contains(r#"points="490.0,284.0 ""#), "{svg}");
    }
}
