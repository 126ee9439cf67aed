//! The buffers that the ops before a read use. Planning those ops over all of a bucket's buffers
//! would make a hook that reads once for each tensor take quadratic time.

use super::{Buffer, BufferId, Buffers, Kind, Op};

pub struct Subset {
    pub buffers: Buffers,
    /// Each one's id among all of the bucket's, in order.
    origins: Vec<usize>,
}

impl Subset {
    /// Renumbers the ops' buffers to those of the subset.
    pub fn take(ops: &mut [Op], all: &Buffers) -> Self {
        let mut origins = vec![Buffers::STATUS.0, Buffers::LOSS_SCALE.0];
        for op in &*ops {
            op.visit(|view, _| match all[view.buffer].kind {
                Kind::Input { output: twin } | Kind::Output { input: twin } => {
                    origins.extend([view.buffer.0, twin.0])
                }
                _ => origins.push(view.buffer.0),
            });
        }
        origins.sort_unstable();
        origins.dedup();

        let renumber = |id: BufferId| BufferId(origins.partition_point(|&other| other < id.0));
        for op in ops {
            op.visit_mut(|view, _| view.buffer = renumber(view.buffer));
        }
        let copy = |&origin: &usize| {
            let buffer = &all[BufferId(origin)];
            let kind = match buffer.kind {
                Kind::Input { output } => Kind::Input { output: renumber(output) },
                Kind::Output { input } => Kind::Output { input: renumber(input) },
                kind => kind,
            };
            Buffer { kind, ..buffer.clone() }
        };
        Self { buffers: Buffers(origins.iter().map(copy).collect()), origins }
    }

    /// Passes on what a plan has done to the subset's buffers, which it has left as `planned`.
    pub fn put_back(&self, planned: &Buffers, all: &mut Buffers) {
        for (&origin, planned) in self.origins.iter().zip(&planned.0) {
            let buffer = &mut all[BufferId(origin)];
            *buffer = Buffer { kind: buffer.kind, ..planned.clone() };
        }
    }
}
