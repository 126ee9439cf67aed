//! Lets a buffer with a part for each rank live in a message, where other calls lie between its
//! parts. That spares copying it in or out.

use super::{Buffers, Collective, Kind, Op, View};
use crate::message::Pattern;

#[derive(Clone, Copy)]
struct Parts {
    len: usize,
    /// From one part to the next, once the buffer is in a message.
    stride: Option<usize>,
}

/// By buffer, for those whose every view still has plain strides with the parts moved apart.
#[derive(Default)]
pub struct Spread(Vec<Option<Parts>>);

impl Spread {
    /// `ops` must be the last to use these buffers.
    pub fn survey(ops: &[Op], buffers: &Buffers, ranks: usize) -> Self {
        let mut parts = Vec::new();
        for op in ops {
            let views = match op {
                Op::Collective(Collective { pattern, source, target, .. }) => match pattern {
                    Pattern::AllGather => [target, target],
                    Pattern::AllToAll => [source, target],
                    _ => continue,
                },
                _ => continue,
            };
            parts.resize(buffers.len(), None);
            for view in views.into_iter().filter(|view| can_move(view, buffers)) {
                parts[view.buffer.0] = Some(Parts { len: view.len() / ranks, stride: None });
            }
        }
        for op in ops.iter().filter(|_| !parts.is_empty()).collect::<Vec<_>>() {
            op.visit(|view, _| {
                parts[view.buffer.0].take_if(|parts| !keeps_plain_strides(view, parts.len));
            });
        }
        Self(parts)
    }

    /// Moves the parts of the view's buffer `stride` elements apart, if it can.
    pub fn claim(&mut self, view: &View, stride: usize) -> bool {
        let parts = self.0.get_mut(view.buffer.0).and_then(Option::as_mut);
        parts.map(|parts| parts.stride = Some(stride)).is_some()
    }

    pub fn apply(self, ops: &mut [Op], buffers: &mut Buffers) {
        let moved = |index: usize| {
            let parts = (*self.0.get(index)?)?;
            Some((parts.len, parts.stride?))
        };
        let mut has_any = false;
        for id in buffers.ids() {
            if let Some((len, stride)) = moved(id.0) {
                buffers[id].len = (buffers[id].len / len - 1) * stride + len;
                has_any = true;
            }
        }
        for op in ops.iter_mut().filter(|_| has_any) {
            op.visit_mut(|view, _| {
                let Some((len, stride)) = moved(view.buffer.0) else { return };
                view.offset = view.offset / len * stride + view.offset % len;
                for dim in view.dims.iter_mut().filter(|dim| dim.stride.is_multiple_of(len)) {
                    dim.stride = dim.stride / len * stride;
                }
            });
        }
    }
}

/// Whether the view is all of a scratch buffer that has no memory yet.
pub fn can_move(view: &View, buffers: &Buffers) -> bool {
    let buffer = &buffers[view.buffer];
    let is_whole = view.is_contiguous() && view.len() == buffer.len && buffer.len > 0;
    is_whole && buffer.kind == Kind::Scratch && buffer.address.is_none()
}

/// Whether each axis either steps whole parts or stays inside one.
fn keeps_plain_strides(view: &View, part: usize) -> bool {
    let inside = view.dims.iter().filter(|dim| !dim.stride.is_multiple_of(part));
    let reach: usize = inside.map(|dim| dim.size.saturating_sub(1) * dim.stride).sum();
    view.offset % part + reach < part
}
