//! Finds scratch tensors that need no memory, since one pass makes and uses each element in turn.
//! A backend keeps them in registers, or in a strip that stays in the cache.

use super::fusion::walks;
use super::schedule::Round;
use super::{Buffers, Kind, LONGEST_FUSED_ROW, Op, Pass};

/// Unless the ops `are_final`, later ones may use all but the temporary buffers.
pub fn mark(ops: &[Op], rounds: &[Round], buffers: &mut Buffers, are_final: bool) {
    if !are_final && !buffers.0.iter().any(|buffer| buffer.is_temporary) {
        return;
    }
    let mut uses = vec![0; buffers.len()];
    ops.iter().for_each(|op| op.visit(|view, _| uses[view.buffer.0] += 1));

    for pass in rounds.iter().flat_map(|round| &round.passes) {
        let Some(walk) = pass.walk.filter(|_| takes_any_strips(pass, ops)) else { continue };
        let mut in_step = Vec::new();
        for op in pass.ops.iter().map(|&index| &ops[index]) {
            op.visit(|view, access| {
                let buffer = &buffers[view.buffer];
                let is_free = buffer.kind == Kind::Scratch
                    && buffer.address.is_none()
                    && (are_final || buffer.is_temporary);
                let is_whole = view.is_contiguous() && [view.len(), buffer.len] == [walk.len; 2];
                if is_free && is_whole && walks(op, access, walk) && !buffer.dtype.is_index() {
                    in_step.push(view.buffer.0);
                }
            });
        }
        in_step.sort_unstable();
        let wholly_used =
            in_step.chunk_by(|a, b| a == b).filter(|same| same.len() == uses[same[0]]);
        for (same, number) in wholly_used.zip(0..=u8::MAX) {
            buffers.0[same[0]].transient = Some(number);
        }
    }
}

/// Whether it has several ops, whose results don't depend on where the walk is cut.
fn takes_any_strips(pass: &Pass, ops: &[Op]) -> bool {
    let is_local = |op: &Op| match *op {
        Op::Reduce { length, .. } => length <= LONGEST_FUSED_ROW,
        Op::Random { law, .. } => law.fuses(),
        Op::Hadamard { .. } | Op::Table { .. } => true,
        _ => matches!(op, Op::Assign { .. } | Op::Pack { .. } | Op::Unpack { .. }),
    };
    pass.ops.len() > 1 && pass.ops.iter().all(|&index| is_local(&ops[index]))
}
