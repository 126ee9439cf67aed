//! Cheap random numbers fuse with the op that follows them. A hook may draw them long before that
//! op is recorded, as for a formula with several costly steps.

use std::collections::BTreeMap;

use crate::plan::{Buffers, Kind, Op};

/// Puts each such draw into a scratch tensor right before the next op on that tensor.
pub fn move_to_users(ops: Vec<Op>, buffers: &Buffers) -> Vec<Op> {
    let drawn_into = |op: &Op| {
        let id = op.drawn()?.buffer;
        (buffers[id].kind == Kind::Scratch && buffers[id].address.is_none()).then_some(id.0)
    };
    if !ops.iter().any(|op| drawn_into(op).is_some()) {
        return ops;
    }
    let (mut moved, mut waiting) = (Vec::with_capacity(ops.len()), BTreeMap::new());
    for op in ops {
        op.visit(|view, _| moved.extend(waiting.remove(&view.buffer.0)));
        match drawn_into(&op) {
            Some(buffer) => _ = waiting.insert(buffer, op),
            None => moved.push(op),
        }
    }
    moved.extend(waiting.into_values());
    moved
}
