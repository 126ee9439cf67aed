//! Passes one saved rank's state from a live rank to the others.

use std::collections::BTreeMap;

use super::{CheckpointHeader, Snapshot, Tensor};
use crate::transport::SharedTransport;
use crate::{DType, Error, Result};

/// More than this from a peer is garbage, such as another program's collective.
const LARGEST_DESCRIPTION: u64 = 1 << 28;
/// Smaller ones travel together, since each broadcast takes a round trip.
const SMALL_TENSOR_BYTES: usize = 1 << 20;

/// A snapshot's header, and each tensor's key, dtype, shape and size in bytes.
type SnapshotOutline = (CheckpointHeader, Vec<(String, DType, Vec<usize>, usize)>);

/// Gives all ranks what `read` gives on the `root`. The outer error is the link's.
pub fn pass_on(
    among: &SharedTransport,
    root: usize,
    read: impl FnOnce() -> Result<Snapshot>,
) -> Result<Result<Snapshot>> {
    let garbled = || {
        Error::Transport(
            "a rank sent an unreadable state; all ranks must run the same gradhook version".into(),
        )
    };
    let broadcast = |mut bytes: Vec<u8>, size: usize| {
        bytes.resize(size, 0);
        match among.lock().broadcast(&mut bytes, root) {
            Ok(()) => Ok(bytes),
            Err(error) => {
                // Gloo may go on using the memory of a collective that was given up.
                std::mem::forget(bytes);
                Err(error)
            }
        }
    };

    let (mut json, mut own) = (Vec::new(), BTreeMap::new());
    if among.rank == root {
        let described: Result<SnapshotOutline> =
            read().map(|Snapshot { header, tensors, .. }| {
                own = tensors;
                let form = |(key, tensor): (&String, &Tensor)| {
                    (key.clone(), tensor.dtype, tensor.shape.clone(), tensor.bytes.len())
                };
                (header, own.iter().map(form).collect())
            });
        json = serde_json::to_vec(&described).unwrap_or_default();
    }
    let size = broadcast((json.len() as u64).to_le_bytes().into(), size_of::<u64>())?;
    let size = size.try_into().ok().map(u64::from_le_bytes);
    let size = size.filter(|size| (1..=LARGEST_DESCRIPTION).contains(size)).ok_or_else(garbled)?;
    let json = broadcast(json, size as usize)?;
    let described: Result<SnapshotOutline> =
        serde_json::from_slice(&json).map_err(|_| garbled())?;
    let (header, forms) = match described {
        Ok(description) => description,
        Err(error) => return Ok(Err(error)),
    };

    let small = own.values().filter(|tensor| tensor.bytes.len() < SMALL_TENSOR_BYTES);
    let small = Vec::from_iter(small.map(|tensor| &tensor.bytes[..])).concat();
    let size = forms.iter().map(|form| form.3).filter(|&size| size < SMALL_TENSOR_BYTES).sum();
    let small = if size == 0 { small } else { broadcast(small, size)? };
    let (mut tensors, mut small) = (BTreeMap::new(), &small[..]);
    for (key, dtype, shape, size) in forms {
        let own = own.remove(&key).map(|tensor| tensor.bytes).unwrap_or_default();
        let bytes = match size < SMALL_TENSOR_BYTES {
            true => small.split_off(..size).ok_or_else(garbled)?.into(),
            false => broadcast(own, size)?,
        };
        tensors.insert(key, Tensor { dtype, shape, bytes });
    }
    Ok(Ok(Snapshot { header, tensors, extras: BTreeMap::new() }))
}
