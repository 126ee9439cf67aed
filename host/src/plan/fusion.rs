//! Whether an op can join a pass, and so take its turn on each piece of the pass's walk.

use super::op::Access;
use super::{Buffers, Dims, Op, Pass, View, Walk};

/// More would not stay in the cache, and checking for conflicts is quadratic in this.
pub const MAX_FUSED_OPS: usize = 8;

/// The pass's walk with `op` at its end, if that gives the same results as running `op` after it.
pub fn fused_walk(pass: &Pass, op: &Op, ops: &[Op], buffers: &Buffers) -> Option<Walk> {
    let members = || pass.ops.iter().map(|&index| &ops[index]);
    if pass.ops.len() == MAX_FUSED_OPS || matches!(members().next_back(), Some(Op::TopK { .. })) {
        return None;
    }
    let (walk, own) = (pass.walk?, op.walk()?);
    let row = members().find_map(Op::reduced_row);
    let is_for_each_row = matches!(op, Op::Assign { .. }) && row == Some(walk.len / own.len.max(1));
    let walk =
        if is_for_each_row && own.len * walk.row == walk.len { walk } else { walk.merge(own)? };

    let mut is_in_step = true;
    for earlier in members() {
        earlier.visit(|first, first_use| {
            op.visit(|second, second_use| {
                if !(first_use.writes || second_use.writes) || !buffers.may_overlap(first, second) {
                    return;
                }
                let by_element = first_use.streamed && second_use.streamed;
                is_in_step &= by_element && first.same_walk(second)
                    || row.is_some() && first.offset == second.offset && {
                        let first = by_row(earlier, first, first_use, walk);
                        first.is_some() && first == by_row(op, second, second_use, walk)
                    };
            });
        });
    }
    is_in_step.then_some(walk)
}

/// If the op touches one element of the view for each row of the walk, the axes of those elements.
fn by_row(op: &Op, view: &View, access: Access, walk: Walk) -> Option<Dims> {
    let mut dims = view.merged_dims();
    if view.len() != walk.len {
        let is_result = access.writes && op.reduced_row().is_some();
        return (access.streamed || is_result).then_some(dims);
    }
    let is_broadcast = |last: &mut super::Dim| last.stride == 0 && last.size == walk.row;
    let has_columns = access.streamed && dims.last_mut().is_some_and(is_broadcast);
    has_columns.then(|| dims.pop()).map(|_| dims)
}
