//! Finds what one rank starts from, among the saved ranks' snapshots.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::part::{Part, Region};
use super::state::take_tensor;
use super::{CheckpointHeader, SavedOwner, SlotInfo, Snapshot, Tensor, mixed_origins, refusal};
use crate::job::Job;
use crate::{DType, Result};

/// A rank's state, and the names of slots that could not pass to it.
pub type Selected = (Snapshot, Vec<String>);

/// Takes the replicas' mean of this rank's part, which keeps the mean residual. The `snapshots` are
/// those of the saved `ranks`. A missing rank's residual counts as zeros: if each has the whole
/// model's, the mean is over `whole_replicas`. Other state is the mean of the ranks that are there.
pub fn merge(
    job: &Job,
    ranks: &BTreeSet<usize>,
    whole_replicas: usize,
    snapshots: &mut dyn Iterator<Item = Result<Snapshot>>,
) -> Result<Selected> {
    let first = snapshots.next().ok_or_else(|| refusal("there is no state to load"))??;
    let (slots, layouts, part) = (BTreeMap::new(), BTreeMap::new(), Part::of(job));
    let mut merge = Merge {
        header: CheckpointHeader { slots, layouts, part, ..first.header.clone() },
        ranks,
        whole_replicas,
        slots: BTreeMap::new(),
        unfit: BTreeSet::new(),
        has_twin: job.topology.is_spare(),
    };
    merge.add(first)?;
    for snapshot in snapshots {
        merge.add(snapshot?)?;
    }
    if job.topology.is_spare() {
        // No hook runs here to keep them up to date.
        merge.header.metrics.clear();
    }
    Ok(merge.finish())
}

struct Merge<'a> {
    header: CheckpointHeader,
    ranks: &'a BTreeSet<usize>,
    whole_replicas: usize,
    slots: BTreeMap<String, (SlotInfo, Content)>,
    /// The names of slots of a model or a layout, from ranks that had another part.
    unfit: BTreeSet<String>,
    /// Some saved rank had the same part of the model, or this rank has none.
    has_twin: bool,
}

enum Content {
    Copy(Tensor),
    Mean {
        dtype: DType,
        shape: Vec<usize>,
        values: Vec<f32>,
    },
    /// It has no mean, or can't be cut as its parameter is.
    Dropped,
}

/// The bounds of what a saved tensor has, and of what the new one has.
type Overlap = [Vec<Range<usize>>; 2];

impl Merge<'_> {
    fn add(&mut self, Snapshot { header: saved, mut tensors, .. }: Snapshot) -> Result<()> {
        if saved.origin() != self.header.origin() {
            return Err(mixed_origins());
        }
        let (ours, theirs) = (self.header.part.clone(), saved.part.as_ref());
        let is_twin = ours.as_ref().map(|part| &part.regions) == theirs.map(|part| &part.regions);
        let peers =
            Vec::from_iter(saved.peers().into_iter().filter(|peer| self.ranks.contains(peer)));
        let is_first = peers.first() == Some(&saved.rank);
        let replicas = theirs.map_or(self.whole_replicas, |part| part.replicas.len());
        if is_twin {
            self.has_twin = true;
            self.header.layouts.extend(saved.layouts.clone());
        }
        self.header.is_suspect |= saved.is_suspect;
        if self.header.metrics.is_empty() {
            // The first may be a spare's, whose hook has never run.
            self.header.metrics.clone_from(&saved.metrics);
        }

        for (key, info) in &saved.slots {
            let tensor = take_tensor(key, &mut tensors)?;
            let regions = match &info.owner {
                _ if info.is_replicated() && !is_first => continue,
                SavedOwner::Parameter(name) => {
                    let shape = self.header.parameters.get(name).cloned().unwrap_or_default();
                    let regions = Part::region(theirs, name).zip(Part::region(ours.as_ref(), name));
                    regions.map(|(theirs, ours)| (theirs, ours, shape))
                }
                _ if is_twin => Some((Region::Whole, Region::Whole, Vec::new())),
                _ => {
                    self.unfit.insert(info.name.clone());
                    None
                }
            };
            let Some((theirs, ours, shape)) = regions else { continue };
            let overlap = [theirs, ours].map(|region| region.bounds(&shape));
            let replicas = match info {
                _ if info.is_replicated() => 1,
                _ if info.is_own_residual() => replicas,
                _ => peers.len(),
            };
            if theirs == ours {
                self.add_slot(key, info, tensor, None, replicas);
            } else if overlap[0].iter().zip(&overlap[1]).all(|(a, b)| !common(a, b).is_empty()) {
                self.add_slot(key, info, tensor, Some(overlap), replicas);
            }
        }
        Snapshot::check_all_taken(&tensors)
    }

    /// With no `overlap`, the saved tensor is of the same part as the new one.
    fn add_slot(
        &mut self,
        key: &str,
        info: &SlotInfo,
        tensor: Tensor,
        overlap: Option<Overlap>,
        replicas: usize,
    ) {
        let is_recut = overlap.is_some();
        let whole = Vec::from_iter(tensor.shape.iter().map(|&size| 0..size));
        let [from, to] = overlap.unwrap_or([whole.clone(), whole]);
        let [given, needed] =
            [&from, &to].map(|bounds| Vec::from_iter(bounds.iter().map(Range::len)));
        let claimed = match &info.shape {
            Some(claimed) if is_recut => recut_claim(claimed, &given, &needed).map(Some),
            claimed => Some(claimed.clone()),
        };
        let bytes =
            given.iter().try_fold(tensor.dtype.size(), |bytes, &size| bytes.checked_mul(size));
        let has_mean = tensor.dtype.is_float()
            && tensor.shape == given
            && claimed.is_some()
            && bytes == Some(tensor.bytes.len());

        let (merged, content) = self.slots.entry(key.into()).or_insert_with(|| {
            // The hook may leave a tensor of another shape uncompressed, and the host must then pay it out.
            let inherited = info.inherited || is_recut;
            let info =
                SlotInfo { shape: claimed.flatten(), inherited, usual_norm: 0.0, ..info.clone() };
            let zeros = || Content::Mean {
                dtype: tensor.dtype,
                shape: needed.clone(),
                values: vec![0.0; needed.iter().product()],
            };
            (info, if has_mean { zeros() } else { Content::Dropped })
        });
        // At least the norm of this rank's part of the mean.
        merged.usual_norm = merged.usual_norm.hypot(info.usual_norm / (replicas as f64).sqrt());
        match content {
            _ if info.is_replicated() && !is_recut => *content = Content::Copy(tensor),
            Content::Mean { dtype, shape, values }
                if has_mean && (*dtype, &*shape) == (tensor.dtype, &needed) =>
            {
                let shares =
                    tensor.dtype.decode(&tensor.bytes).map(|value| value / replicas as f32);
                add_overlap(values, &to, &Vec::from_iter(shares), &from);
            }
            _ => *content = Content::Dropped,
        }
    }

    fn finish(mut self) -> Selected {
        let mut dropped = Vec::from_iter(self.unfit.into_iter().filter(|_| !self.has_twin));
        let mut tensors = BTreeMap::new();
        for (key, (info, content)) in self.slots {
            let tensor = match content {
                Content::Copy(tensor) => tensor,
                Content::Mean { dtype, shape, values } => {
                    Tensor { dtype, shape, bytes: dtype.encode(values.into_iter()) }
                }
                Content::Dropped => {
                    dropped.push(info.name);
                    continue;
                }
            };
            tensors.insert(key.clone(), tensor);
            self.header.slots.insert(key, info);
        }
        (Snapshot { header: self.header, tensors, extras: BTreeMap::new() }, dropped)
    }
}

/// How a hook will claim a slot that it keeps flat or as a matrix, once its shape has changed.
fn recut_claim(claimed: &[usize], old: &[usize], new: &[usize]) -> Option<Vec<usize>> {
    match claimed {
        [_] => Some(vec![new.iter().product()]),
        [rows, _] if old.first() == Some(rows) => Some(vec![new[0], new[1..].iter().product()]),
        _ => None,
    }
}

fn common(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Both are row-major, and have the elements within their bounds.
fn add_overlap(
    to: &mut [f32],
    to_bounds: &[Range<usize>],
    from: &[f32],
    from_bounds: &[Range<usize>],
) {
    match (to_bounds, from_bounds) {
        ([rows, rest @ ..], [from_rows, from_rest @ ..]) if to_bounds != from_bounds => {
            let (width, from_width) = (to.len() / rows.len(), from.len() / from_rows.len());
            for row in common(rows, from_rows) {
                let to = &mut to[(row - rows.start) * width..][..width];
                let from = &from[(row - from_rows.start) * from_width..][..from_width];
                add_overlap(to, rest, from, from_rest);
            }
        }
        _ => to.iter_mut().zip(from).for_each(|(to, from)| *to += from),
    }
}
