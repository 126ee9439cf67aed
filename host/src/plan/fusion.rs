//! Whether an op can join a pass, and so take its turn on each piece of the pass's walk.

use super::op::Access;
use super::{Buffers, Dim, Dims, Op, Pass, Unfused, View, Walk, merged_dims};

/// More would not stay in the cache, and checking for conflicts is quadratic in this.
pub const MAX_FUSED_OPS: usize = 12;

/// What an op of a pass has one result for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Each {
    Element,
    Row,
    /// Of each tile.
    Column,
}

impl Walk {
    /// For an op of its pass. A reduction of rows is counted by the elements that it takes in.
    pub fn each(self, op: &Op) -> Each {
        match op {
            Op::Reduce { inner: 2.., .. } if self.height > 1 => Each::Column,
            Op::Assign { target, .. } if target.len() < self.len => {
                let is_flat = target.shape().ends_with(&[1, self.row]);
                let has_columns = is_flat && target.len() * self.height == self.len;
                if has_columns { Each::Column } else { Each::Row }
            }
            _ => Each::Element,
        }
    }
}

/// The pass's walk with `op` at its end, if that gives the same results as running `op` after it.
pub fn fused_walk(pass: &Pass, op: &Op, ops: &[Op], buffers: &Buffers) -> Result<Walk, Unfused> {
    let members = || pass.ops.iter().map(|&index| &ops[index]);
    if pass.ops.len() == MAX_FUSED_OPS {
        return Err(Unfused::Full);
    }
    let walk = pass.walk.filter(|_| !matches!(members().next_back(), Some(Op::TopK { .. })));
    let walk = walk.ok_or(Unfused::AfterUnfusable)?;
    let has_rows = members().any(|member| member.reduced_row().is_some());
    let walk = joined(walk, op, members(), has_rows).ok_or(Unfused::OtherShape)?;

    // Tiles side by side have overlapping spans, and nothing to gain from one pass.
    let (mut is_in_step, mut is_related) =
        (true, matches!(op, Op::Random { .. } | Op::Unpack { .. }));
    for earlier in members() {
        earlier.visit(|first, first_use| {
            op.visit(|second, second_use| {
                if !buffers.may_overlap(first, second) {
                    return;
                }
                is_related |= first.offset == second.offset;
                if !(first_use.writes || second_use.writes) {
                    return;
                }
                let by_element = first.len() == walk.len
                    && walks(earlier, first_use, walk)
                    && walks(op, second_use, walk);
                is_in_step &= by_element && first.same_walk(second)
                    || has_rows && first.offset == second.offset && {
                        let first = by_line(earlier, first, first_use, walk);
                        first.is_some() && first == by_line(op, second, second_use, walk)
                    };
            });
        });
    }
    match (is_in_step, is_related) {
        (true, true) => Ok(walk),
        (true, false) => Err(Unfused::Unrelated),
        (false, _) => Err(Unfused::OutOfStep),
    }
}

/// The walk with `op`, going by shapes alone.
fn joined<'a>(
    walk: Walk,
    op: &Op,
    mut members: impl Iterator<Item = &'a Op>,
    has_rows: bool,
) -> Option<Walk> {
    if let Some((len, [height, row])) = op.reduced_tiles()
        && has_rows
        && (len, row) == (walk.len, walk.row)
    {
        let tiled = Walk { height, ..walk };
        let stays = |member: &Op| fits_tiles(member) && walk.each(member) == tiled.each(member);
        return (walk == tiled || walk.height == 1 && members.all(stays)).then_some(tiled);
    }
    let own = op.walk()?;
    match walk.each(op) {
        _ if walk.height > 1 && !fits_tiles(op) => None,
        Each::Element => walk.merge(own),
        Each::Row => (has_rows && own.len * walk.row == walk.len).then_some(walk),
        Each::Column => Some(walk),
    }
}

/// Apart from the reductions of their columns.
fn fits_tiles(op: &Op) -> bool {
    matches!(op, Op::Assign { .. } | Op::Table { .. } | Op::Pack { .. })
        || op.drawn().is_some()
        || op.reduced_row().is_some()
}

/// Whether the op goes through the view in step with the pass, if the view is as long as that.
pub fn walks(op: &Op, access: Access, walk: Walk) -> bool {
    access.streamed || matches!(op, Op::Reduce { .. }) && walk.each(op) == Each::Column
}

/// If the op touches one element of the view for each row, or for each column of a tile: which
/// of the two, and the axes of those elements.
fn by_line(op: &Op, view: &View, access: Access, walk: Walk) -> Option<(Each, Dims)> {
    let mut dims = view.merged_dims();
    if view.len() != walk.len {
        return match walk.each(op) {
            Each::Element if access.writes && op.reduced_row().is_some() => Some((Each::Row, dims)),
            Each::Element => None,
            each => Some((each, dims)),
        };
    }
    let repeats = |size| Dim { size, stride: 0 };
    let (each, axis) = match dims[..] {
        _ if !walks(op, access, walk) => return None,
        [.., along] if along == repeats(walk.row) => (Each::Row, dims.len() - 1),
        [.., down, along] if down == repeats(walk.height) && along.size == walk.row => {
            (Each::Column, dims.len() - 2)
        }
        _ => return None,
    };
    dims.remove(axis);
    Some((each, merged_dims(&dims)))
}
