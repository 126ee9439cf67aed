//! A store with gaps has its whole span zeroed first. This drops such zeroing again where later
//! stores fill the gaps before anything loads them.

use std::collections::{HashMap, VecDeque};

use crate::plan::coverage::Coverage;
use crate::plan::{BufferId, Op, Term, View};

/// A buffer's fills since it was last loaded from.
struct Unread {
    /// Their ops' indices, and their ends.
    fills: VecDeque<(usize, usize)>,
    stored: Coverage,
    /// No store since the first fill has gone past this.
    reach: usize,
}

pub fn drop_overwritten(ops: &mut Vec<Op>) {
    let (mut unread, mut is_kept) = (HashMap::<BufferId, Unread>::new(), vec![true; ops.len()]);
    for (index, op) in ops.iter().enumerate() {
        if let Some(target) = zeroed_by(op) {
            let (reach, stored) = (target.offset, Coverage::starting_at(target.offset));
            let earlier = unread.remove(&target.buffer).filter(|earlier| earlier.reach <= reach);
            let mut buffer = earlier.unwrap_or(Unread { fills: VecDeque::new(), stored, reach });
            buffer.fills.push_back((index, target.span().end));
            unread.insert(target.buffer, buffer);
            continue;
        }
        op.visit(|view, access| {
            if access.reads {
                unread.remove(&view.buffer);
            } else if let Some(Unread { fills, stored, reach }) = unread.get_mut(&view.buffer) {
                stored.add(view);
                *reach = view.span().end.max(*reach);
                while let Some((fill, _)) = fills.pop_front_if(|(_, end)| *end <= stored.end) {
                    is_kept[fill] = false;
                }
            }
        });
    }
    let mut is_kept = is_kept.into_iter();
    ops.retain(|_| is_kept.next().unwrap_or(true));
}

fn zeroed_by(op: &Op) -> Option<&View> {
    match op {
        Op::Assign { target, source } if source.terms == [Term::Constant(0.0)] => Some(target),
        _ => None,
    }
}
