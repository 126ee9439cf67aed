//! Proposes tasks to the other ranks, and changes them until all can run theirs.

use super::{Batch, Lane, Task};
use crate::Error;
use crate::comm::{Agreed, Among, Comm, Decision, Proposal};

impl Lane {
    /// Takes as many of the first tasks as all ranks have, and at least one.
    pub fn negotiate_batch(
        &mut self,
        comm: &mut Comm,
        tasks: &mut Vec<Task>,
        small_bytes: usize,
    ) -> Agreed<Batch> {
        let mut count = tasks.len();
        loop {
            // Merging takes memory, so it comes while a shortage can still be agreed on.
            let ordered = match self.transport.world_size {
                1 => self.order_alone(&tasks[..count]),
                _ => self.order(&tasks[..count], small_bytes),
            };
            let actions = comm.agree(Among::Peers, ordered)?;
            let decision = match comm.is_step_agreed {
                true => Decision::Run,
                false => comm.propose(&Vec::from_iter(tasks[..count].iter().map(proposal)))?,
            };
            let mut open = tasks[..count].iter_mut().filter(|task| !task.is_agreed);
            let changed = match decision {
                Decision::Run => {
                    comm.facts.batches += u64::from(comm.is_step_agreed);
                    return Ok(Batch { tasks: tasks.drain(..count).collect(), actions });
                }
                Decision::Fewer(fewer) => {
                    count = fewer.clamp(1, count);
                    Ok(())
                }
                Decision::Interpret => {
                    self.backend.follow_peer_to_interpreter();
                    open.try_for_each(|task| self.recompile(task))
                }
                Decision::Repack => {
                    let mut packed = open.filter(|task| !task.plan().packing.one_by_one).peekable();
                    match packed.peek() {
                        Some(_) => packed.try_for_each(|task| self.repack(task)),
                        None => Err(Error::Mismatch("ranks pack the same collectives differently; all must run the same gradhook version".into())),
                    }
                }
            };
            comm.agree(Among::Peers, changed)?;
        }
    }
}

fn proposal(task: &Task) -> Proposal<'_> {
    let kernels = (!task.is_agreed).then_some(task.compiled.kernels);
    Proposal { position: &task.position, plan: task.plan(), calls: task.compiled.calls, kernels }
}
