//! Exchanges values of any size, to tell ranks how they differ.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::transport::Transport;
use crate::{Error, Result, text};

/// More than this from a peer is garbage, such as another program's collective.
const LARGEST: u64 = 1 << 28;

pub fn gather<T: Serialize + DeserializeOwned>(
    transport: &mut dyn Transport,
    own: &T,
) -> Result<Vec<T>> {
    let garbled = || {
        Error::Transport(
            "a rank sent something unreadable; all ranks must run the same gradhook version".into(),
        )
    };
    let mut json = serde_json::to_vec(own).map_err(|_| garbled())?;
    let mut lengths = vec![0u64; transport.world_size()];
    transport
        .all_gather(&(json.len() as u64).to_ne_bytes(), bytemuck::cast_slice_mut(&mut lengths))?;
    let longest = lengths
        .into_iter()
        .max()
        .filter(|longest| (1..=LARGEST).contains(longest))
        .ok_or_else(garbled)?;

    json.resize(longest as usize, b' ');
    let mut all = vec![0; json.len() * transport.world_size()];
    transport.all_gather(&json, &mut all)?;
    all.chunks(json.len()).map(|json| serde_json::from_slice(json).map_err(|_| garbled())).collect()
}

/// Every rank's value, or the error of those that have none. The outer error is the link's.
pub fn share<T: Serialize + DeserializeOwned>(
    transport: &mut dyn Transport,
    own: Result<T>,
) -> Result<Result<Vec<T>>> {
    gather(transport, &own).map(unanimous)
}

/// Each different value with the ranks that have it, the rarest first.
pub fn groups<T: PartialEq>(by_rank: impl IntoIterator<Item = (usize, T)>) -> Vec<(T, Vec<usize>)> {
    let mut groups: Vec<(T, Vec<usize>)> = Vec::new();
    for (rank, value) in by_rank {
        match groups.iter_mut().find(|(other, _)| *other == value) {
            Some((_, ranks)) => ranks.push(rank),
            None => groups.push((value, vec![rank])),
        }
    }
    groups.sort_by_key(|(_, ranks)| ranks.len());
    groups
}

/// "rank 2 has 5 parameters and ranks 0, 1 and 3 have 6", or None if all have the same.
/// `unit` follows the first value only.
pub fn contrast(values: impl ExactSizeIterator<Item = String>, unit: &str) -> Option<String> {
    contrast_among(&Vec::from_iter(0..values.len()), values, unit)
}

/// Fails unless all ranks have the same value.
pub fn require_same(values: impl ExactSizeIterator<Item = String>, fix: &str) -> Result<()> {
    contrast(values, "").map_or(Ok(()), |found| Err(Error::Mismatch(format!("{found}; {fix}"))))
}

/// [`contrast`] for some of a job's ranks.
pub fn contrast_among(
    ranks: &[usize],
    values: impl Iterator<Item = String>,
    unit: &str,
) -> Option<String> {
    let groups = groups(ranks.iter().copied().zip(values));
    let clause = |(position, (value, ranks)): (usize, &(String, Vec<usize>))| {
        let verb = if ranks.len() == 1 { "has" } else { "have" };
        let unit = match (position, value.as_str()) {
            (0, "1") => unit.trim_end_matches('s'),
            (0, _) => unit,
            _ => "",
        };
        format!("{} {verb} {}{unit}", text::ranks(ranks), text::printable(value))
    };
    (groups.len() > 1).then(|| text::list(groups.iter().enumerate().map(clause)))
}

/// One error for all ranks, from each rank's own. `describe(error, ranks)` words one of them.
pub fn merge(
    errors: impl IntoIterator<Item = (usize, Option<Error>)>,
    describe: impl Fn(&Error, &[usize]) -> String,
) -> Option<Error> {
    const SHOWN: usize = 3;
    let mut failures: Vec<_> =
        groups(errors).into_iter().filter_map(|(error, ranks)| Some((error?, ranks))).collect();
    failures.sort_by_key(|(_, ranks)| ranks[0]);
    let mut parts: Vec<String> =
        failures.iter().take(SHOWN).map(|(error, ranks)| describe(error, ranks)).collect();
    if failures.len() > SHOWN {
        parts.push(format!("and {} more errors on other ranks", failures.len() - SHOWN));
    }
    Some(failures.first()?.0.clone().reworded(|_| parts.join("\n")))
}

/// Every rank's value, or one error that names the ranks that failed, unless all failed alike.
fn unanimous<T>(outcomes: Vec<Result<T>>) -> Result<Vec<T>> {
    let errors = outcomes.iter().map(|outcome| outcome.as_ref().err().cloned()).enumerate();
    let describe = |error: &Error, ranks: &[usize]| match ranks.len() == outcomes.len() {
        true => error.to_string(),
        false => format!("on {}: {error}", text::ranks(ranks)),
    };
    let merged = merge(errors, describe);
    merged.map_or_else(|| outcomes.into_iter().collect(), Err)
}
