//! Finds the products that ranks may round differently, while their replicas stay identical.
//!
//! An element *must match* if a hook may count on its having the same bits on all ranks. That is
//! whatever outlasts the plan, apart from per-rank state that has this rank's own gradient in it, and
//! whatever those are computed from. It stops at a collective: ranks get the same from one, whatever
//! each has put in.

use std::ops::Range;

use rangemap::RangeSet;
use smallvec::SmallVec;

use super::{Buffers, Dim, Kind, Op, View};

/// A view is not followed if it has more runs than this, and they are shorter than that. It only
/// leaves more products that must match.
const MANY_RUNS: usize = 1 << 12;
const SHORT_RUN: usize = 32;

/// Some elements of each buffer.
struct Elements(Vec<RangeSet<usize>>);

impl Elements {
    fn new(buffers: &Buffers) -> Self {
        Self(vec![RangeSet::new(); buffers.len()])
    }

    fn of(&mut self, view: &View) -> &mut RangeSet<usize> {
        &mut self.0[view.buffer.0]
    }
}

/// An op's views that have any elements.
#[derive(Default)]
struct Uses<'a> {
    sources: SmallVec<[&'a View; 8]>,
    /// Each with whether the op keeps some of what it held.
    targets: SmallVec<[(&'a View, bool); 2]>,
}

impl<'a> Uses<'a> {
    fn of(op: &'a Op) -> Self {
        let mut uses = Self::default();
        op.visit(|view, access| match access.writes {
            _ if view.len() == 0 => {}
            true => uses.targets.push((view, access.reads)),
            false => uses.sources.push(view),
        });
        uses
    }
}

/// Sets [`may_differ`](super::Matmul::may_differ). `is_final` says that no later op uses the scratch tensors.
pub fn mark_products(ops: &mut [Op], buffers: &Buffers, is_final: bool) {
    if !ops.iter().any(|op| matches!(op, Op::Matmul(_))) {
        return;
    }
    let (own, mut must_match) = (from_own_gradient(ops, buffers), Elements::new(buffers));
    for id in buffers.ids().filter(|&id| buffers[id].len > 0) {
        let (buffer, whole) = (&buffers[id], 0..buffers[id].len);
        match buffer.kind {
            Kind::Scratch if is_final && buffer.address.is_none() => {}
            Kind::PerRankState => must_match.0[id.0].extend(own.0[id.0].gaps(&whole)),
            _ => must_match.0[id.0].insert(whole),
        }
    }

    for op in ops.iter_mut().rev() {
        let Uses { sources, targets } = Uses::of(op);
        let matters = targets.iter().any(|(view, _)| must_match.of(view).overlaps(&view.span()));
        for (target, is_kept) in targets {
            let elements = must_match.of(target);
            if is_kept && matters {
                elements.insert(target.span());
            } else if matters {
                runs(target).for_each(|run| elements.remove(run));
            }
        }
        for source in sources {
            if matters && !matches!(op, Op::Collective(_)) {
                must_match.of(source).insert(source.span());
            }
        }
        if let Op::Matmul(matmul) = op {
            matmul.may_differ = !matters;
        }
    }
}

/// What the ops leave depending on this rank's gradients, by no collective.
fn from_own_gradient(ops: &[Op], buffers: &Buffers) -> Elements {
    let mut own = Elements::new(buffers);
    for op in ops {
        let Uses { sources, targets } = Uses::of(op);
        let is_own = |view: &&View| {
            matches!(buffers[view.buffer].kind, Kind::Input { .. })
                || own.of(view).gaps(&view.span()).next().is_none()
        };
        let gives_own = !matches!(op, Op::Collective(_)) && sources.iter().any(is_own);
        for (target, is_kept) in targets {
            let elements = own.of(target);
            match (gives_own, is_kept) {
                (true, false) => elements.extend(runs(target)),
                (true, true) => {}
                (false, _) => elements.remove(target.span()),
            }
        }
    }
    own
}

/// The stretches of memory that a target fills, or none if they are too many.
fn runs(target: &View) -> impl Iterator<Item = Range<usize>> {
    let mut dims = target.merged_dims();
    dims.sort_unstable_by_key(|dim| dim.stride);
    let mut len = 1;
    dims.retain(|dim| {
        let continues = dim.stride == len;
        len *= if continues { dim.size } else { 1 };
        !continues
    });
    let count = Some(target.len() / len).filter(|&count| count <= MANY_RUNS || len >= SHORT_RUN);
    (0..count.unwrap_or(0)).map(move |mut index| {
        let mut start = target.offset;
        for &Dim { size, stride } in &dims {
            start += index % size * stride;
            index /= size;
        }
        start..start + len
    })
}

#[cfg(test)]
mod tests;
