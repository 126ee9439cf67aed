//! Proposes tasks to the other ranks, and changes them until all can run theirs.

use super::{Batch, Entry, Lane};
use crate::agreement::{Control, Decision, Proposal};
use crate::{Error, Result};

impl Lane {
    /// Takes as many of the first entries as all ranks have, and at least one. Without `asks`,
    /// all ranks are known to have them all. An error is one that all ranks have.
    pub fn agree(
        &mut self,
        control: &mut Control,
        entries: &mut Vec<Entry>,
        small_bytes: usize,
        asks: bool,
    ) -> Result<Batch> {
        let (position, mut count) = (entries[0].position.clone(), entries.len());
        loop {
            // Merging takes memory, so it comes while a shortage can still be agreed on.
            let ordered = match self.transport.world_size {
                1 => self.order_alone(&entries[..count]),
                _ => self.order(&entries[..count], small_bytes),
            };
            let actions = ordered.map_err(|error| control.fail(&position, error))?;
            let proposals = entries[..count].iter().map(proposal);
            let decision = match asks {
                true => control.propose(&position, &proposals.collect::<Vec<_>>())?,
                false => Decision::Run,
            };
            let open = entries[..count].iter_mut().filter(|entry| !entry.is_agreed);
            let mut tasks = open.map(|entry| &mut entry.task);
            let changed = match decision {
                Decision::Run => {
                    return Ok(Batch { entries: entries.drain(..count).collect(), actions });
                }
                Decision::Fewer(fewer) => {
                    count = fewer.clamp(1, count);
                    Ok(())
                }
                Decision::Interpret => {
                    self.backend.follow_peer_to_interpreter();
                    tasks.try_for_each(|task| self.recompile(task))
                }
                Decision::Repack => {
                    let packed: Vec<_> =
                        tasks.filter(|task| !task.plan().packing.one_by_one).collect();
                    if packed.is_empty() {
                        return Err(Error::Mismatch("ranks pack the same collectives differently; all must run the same gradhook version".into()));
                    }
                    packed.into_iter().try_for_each(|task| self.repack(task))
                }
            };
            changed.map_err(|error| control.fail(&position, error))?;
        }
    }
}

fn proposal(Entry { position, task, is_agreed, .. }: &Entry) -> Proposal<'_> {
    let kernels = (!is_agreed).then_some(task.compiled.kernels);
    Proposal { position, plan: task.plan(), calls: task.compiled.calls, kernels }
}
