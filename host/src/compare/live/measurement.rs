//! What each rank has measured of a candidate, and the figures that come of them all.

use std::ops::Add;

use serde::{Deserialize, Serialize};

use crate::deviation::{SquaredNorms, as_map, why_no_error};
use crate::{Claims, Seconds};

type ByParameter = Vec<(String, f64)>;

/// One rank's.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Measurement {
    failure: Option<String>,
    pub(super) warnings: Vec<String>,
    claims: Claims,
    /// If it has no error to measure.
    why_no_error: Option<String>,
    /// For each parameter, summed over the steps in which it had a finite result.
    squares: Vec<Option<SquaredNorms>>,
    /// Of each timed step.
    seconds: Vec<f64>,
    /// Statistics from around the timed steps.
    before: Totals,
    after: Totals,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Totals {
    dense_bytes: f64,
    sent_bytes: f64,
    link_bytes: f64,
    messages: f64,
    wait_seconds: f64,
    seconds: Seconds,
}

/// Counts and times are for one step, and are means over ranks unless they say otherwise.
#[derive(Clone, Default, Serialize)]
pub struct Figures {
    pub(super) error: Option<f64>,
    /// The median, on the rank where that is longest.
    pub(super) step_seconds: f64,
    /// That rank's shortest and longest step.
    pub(super) step_seconds_range: [f64; 2],
    pub(super) speedup: Option<f64>,
    pub(super) wait_seconds: f64,
    pub(super) compression: Option<f64>,
    pub(super) link_bytes: f64,
    sent_bytes: f64,
    dense_bytes: f64,
    messages: f64,
    /// NaN for one that had no gradient.
    #[serde(serialize_with = "as_map")]
    pub(super) error_by_parameter: ByParameter,
    #[serde(skip)]
    pub(super) stages: Vec<(&'static str, f64)>,
    #[serde(skip)]
    pub(super) why_no_error: Option<String>,
}

impl Figures {
    /// Or else the candidate's failure.
    pub(super) fn new(ranks: &[Measurement], parameters: &[String]) -> Result<Self, String> {
        if let Some(failure) = ranks.iter().find_map(|rank| rank.failure.clone()) {
            return Err(failure);
        }
        let times = ranks.iter().filter_map(|rank| shortest_median_longest(&rank.seconds));
        let slowest = times.max_by(|a, b| a[1].total_cmp(&b[1]));
        let [shortest, step_seconds, longest] = slowest.ok_or("no step was timed")?;
        let per_step = |total: &dyn Fn(&Totals) -> f64| {
            let own = |rank: &Measurement| {
                (total(&rank.after) - total(&rank.before)) / rank.seconds.len() as f64
            };
            ranks.iter().map(own).sum::<f64>() / ranks.len() as f64
        };
        let stages = Seconds::default().by_stage().into_iter().enumerate();
        let stages = stages
            .map(|(at, (name, _))| (name, per_step(&|totals| totals.seconds.by_stage()[at].1)));
        let errors = errors(ranks, parameters);
        let why_no_error = errors.as_ref().err().cloned();
        let (error, error_by_parameter) = errors.ok().unzip();
        Ok(Self {
            error,
            step_seconds,
            step_seconds_range: [shortest, longest],
            speedup: None,
            wait_seconds: per_step(&|totals| totals.wait_seconds),
            compression: None,
            link_bytes: per_step(&|totals| totals.link_bytes),
            sent_bytes: per_step(&|totals| totals.sent_bytes),
            dense_bytes: per_step(&|totals| totals.dense_bytes),
            messages: per_step(&|totals| totals.messages),
            error_by_parameter: error_by_parameter.unwrap_or_default(),
            stages: stages.collect(),
            why_no_error,
        })
    }

    pub(super) fn relate_to(&mut self, dense: &Self) {
        let ratio =
            |of_dense: f64, own: f64| Some(of_dense / own).filter(|ratio| ratio.is_finite());
        self.speedup = ratio(dense.step_seconds, self.step_seconds);
        // Between nodes, a rank's bytes are of its share of the gradients.
        let share = ratio(self.dense_bytes, dense.dense_bytes).unwrap_or(1.0);
        self.compression = ratio(dense.link_bytes * share, self.link_bytes);
    }

    /// The parameter with the largest error, if any has one.
    pub(super) fn worst_layer(&self) -> Option<&(String, f64)> {
        let wrong = self.error_by_parameter.iter().filter(|(_, error)| *error > 0.0);
        wrong.max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

fn shortest_median_longest(seconds: &[f64]) -> Option<[f64; 3]> {
    let mut sorted = seconds.to_vec();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    Some([sorted[0], sorted[last / 2].midpoint(sorted[last.div_ceil(2)]), sorted[last]])
}

/// The whole model's and each parameter's, or why there are none. A parameter's shards add up.
fn errors(ranks: &[Measurement], parameters: &[String]) -> Result<(f64, ByParameter), String> {
    if let Some(reason) = ranks.iter().find_map(|rank| rank.why_no_error.as_ref()) {
        return Err(format!("it has no error: {reason}"));
    }
    for Measurement { claims, .. } in ranks {
        if let Some(reason) = why_no_error(*claims) {
            let caveat = claims
                .applies_momentum
                .then_some("; the optimizer would have to go without momentum");
            return Err(format!("it has no error: {reason}{}", caveat.unwrap_or_default()));
        }
    }
    let of_parameter = |at| ranks.iter().filter_map(|rank| *rank.squares.get(at)?).reduce(Add::add);
    let squares: Vec<Option<SquaredNorms>> = (0..parameters.len()).map(of_parameter).collect();
    let whole = (squares.iter().flatten().copied().reduce(Add::add))
        .ok_or("it has no error, since no result was finite; with a loss scale, lower that")?;
    let relative = squares.iter().map(|squares| squares.map_or(f64::NAN, SquaredNorms::relative));
    Ok((whole.relative(), parameters.iter().cloned().zip(relative).collect()))
}
