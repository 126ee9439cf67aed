//! Finds what one rank starts from, among the saved ranks' snapshots.

use std::collections::BTreeMap;

use super::{Snapshot, Tensor, refusal};
use crate::Result;
use crate::job::state::Role;

/// With as many ranks as were saved, each takes its own. Otherwise each takes the mean of the
/// per-rank state, which keeps the mean residual. Also returns the names of slots that have no mean.
pub fn select(
    rank: usize,
    world_size: usize,
    saved_ranks: usize,
    mut read: impl FnMut(usize) -> Result<Snapshot>,
) -> Result<(Snapshot, Vec<String>)> {
    if saved_ranks == world_size {
        return Ok((read(rank)?, Vec::new()));
    }
    let mut merged = read(0)?;
    // None once two ranks disagree on a slot's form.
    let mut means: BTreeMap<String, Option<Vec<f32>>> = BTreeMap::new();
    let mut add = |merged: &Snapshot, key: &String, tensor: &Tensor| {
        let first = &merged.tensors[key];
        let fits =
            tensor.dtype.is_float() && (first.dtype, &first.shape) == (tensor.dtype, &tensor.shape);
        let count = tensor.bytes.len() / tensor.dtype.size();
        match means.entry(key.clone()).or_insert_with(|| Some(vec![0.0; count])) {
            Some(mean) if fits => {
                let shares =
                    tensor.dtype.decode(&tensor.bytes).map(|value| value / saved_ranks as f32);
                mean.iter_mut().zip(shares).for_each(|(mean, share)| *mean += share);
            }
            mean => *mean = None,
        }
    };
    let is_per_rank = |snapshot: &Snapshot, key: &String| {
        snapshot.header.slots.get(key).is_some_and(|slot| slot.role != Role::Shared)
    };
    for (key, tensor) in merged.tensors.iter().filter(|(key, _)| is_per_rank(&merged, key)) {
        add(&merged, key, tensor);
    }
    for other in 1..saved_ranks {
        let other = read(other)?;
        if other.header.origin() != merged.header.origin() {
            return Err(refusal(
                "the ranks' states are from different steps or runs; load one whole checkpoint",
            ));
        }
        for (key, tensor) in other.tensors.iter().filter(|(key, _)| is_per_rank(&other, key)) {
            if !merged.tensors.contains_key(key) {
                merged.header.slots.insert(key.clone(), other.header.slots[key].clone());
                merged.tensors.insert(key.clone(), tensor.clone());
            }
            add(&merged, key, tensor);
        }
    }

    let mut dropped = Vec::new();
    for (key, mean) in means {
        match (merged.tensors.remove(&key), mean) {
            (Some(tensor), Some(mean)) => {
                let bytes = tensor.dtype.encode(mean.into_iter());
                merged.tensors.insert(key, Tensor { bytes, ..tensor });
            }
            _ => dropped.extend(merged.header.slots.remove(&key).map(|slot| slot.name)),
        }
    }
    Ok((merged, dropped))
}
