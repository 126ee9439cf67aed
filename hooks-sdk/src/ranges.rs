//! The ranges that [`hook!`](crate::hook!) holds options to.

use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;

use crate::{OptionError, OptionType, Value, ensure};

/// A range for an option that leaves out its lower end: `above(0.0, ..)` or `above(0.0, ..=1.0)`.
pub fn above(low: f64, rest: impl RangeBounds<f64>) -> (Bound<f64>, Bound<f64>) {
    (Excluded(low), rest.end_bound().cloned())
}

#[allow(missing_docs)]
pub fn check_range<N: Copy + Into<f64>>(
    name: &str,
    option: impl OptionType,
    range: impl RangeBounds<N>,
) -> Result<(), OptionError> {
    let range = (range.start_bound().map(|&x| x.into()), range.end_bound().map(|&x| x.into()));
    let numbers = match option.into_value() {
        Some(Value::Integer(number)) => vec![number as f64],
        Some(Value::Number(number)) => vec![number],
        Some(Value::Numbers(numbers)) => numbers,
        _ => Vec::new(),
    };
    ensure(numbers.iter().all(|number| range.contains(number)), name, &requirement(range))
}

fn requirement(range: (Bound<f64>, Bound<f64>)) -> String {
    let end = |bound, including: &str, excluding: &str| match bound {
        Included(number) => Some(format!("{including} {number}")),
        Excluded(number) => Some(format!("{excluding} {number}")),
        Unbounded => None,
    };
    match range {
        (Included(0.0), Unbounded) => "must not be negative".into(),
        (Included(low), Included(high)) => format!("must be from {low} to {high}"),
        (low, high) => {
            let ends = [end(low, "at least", "above"), end(high, "at most", "below")];
            format!("must be {}", Vec::from_iter(ends.into_iter().flatten()).join(" and "))
        }
    }
}
