//! Saves a live reducer's state.

use std::collections::BTreeMap;
use std::path::Path;

use super::Reducer;
use crate::checkpoint::{Folder, Generation, Run, Tensor};
use crate::job::state::Role;
use crate::step::Dispatcher;
use crate::{Error, Parameter, Result, Snapshot, Stats, Transport};

pub(crate) type Extras = BTreeMap<String, Tensor>;

/// Gives all ranks the same run.
pub(super) fn start_run(
    transport: &mut dyn Transport,
    group: u64,
    parameters: &[Parameter],
) -> Result<Run> {
    let mut all = vec![[0u64; 2]; transport.world_size()];
    let own = [Run::draw(), group];
    transport.all_gather(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut all))?;
    let [run, group] = all.first().copied().unwrap_or(own);
    Ok(Run::new(run, group, parameters))
}

impl Reducer {
    /// Ends a step that has left some parameters out, so that it can be saved. Otherwise it ends
    /// when one of its parameters comes again.
    pub fn end_step(&mut self) -> Result<()> {
        self.dispatcher.check_idle()?;
        match self.dispatcher.job.steps.is_under_way {
            true => self.deliver(true),
            false => Ok(()),
        }
    }

    /// Whether the hook keeps anything from step to step on this rank.
    pub(crate) fn has_state(&self) -> bool {
        !self.dispatcher.job.state.is_empty()
    }

    pub(crate) fn has_large_residual(&self) -> bool {
        let Dispatcher { job, router, .. } = &self.dispatcher;
        job.state.slots().any(|(_, slot)| {
            let is_small = router.hooks.routes[slot.route].guest.claims.small_residual;
            slot.spec.role == Role::Residual && !slot.is_inherited && !is_small
        })
    }

    pub(crate) fn reads_values(&self) -> bool {
        self.dispatcher.router.hooks.reads_values()
    }

    /// Copies this rank's state, between steps. No other rank takes part.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let _mode = crate::float_mode::standard();
        self.check_whole()?;
        self.dispatcher.note_faults(true);
        let stats = Stats { steps: self.dispatcher.job.steps.next(), ..self.stats() };
        let is_suspect = self.dispatcher.suspects_state();
        let Dispatcher { job, router, group, .. } = &mut self.dispatcher;
        let lane = group.lane()?;
        lane.wait()?;
        let (hook, saver) = (router.hooks.identity.clone(), self.run.saver);
        let mut snapshot = Snapshot::take(job, hook, saver, stats, &mut *lane.backend)?;
        snapshot.header.is_suspect = is_suspect;
        snapshot.header.is_linear = Some(router.hooks.routes[0].guest.claims.is_linear);
        Ok(snapshot)
    }

    /// Writes all ranks' state to a folder. Its last checkpoint stays until this one is whole.
    /// A folder with the checkpoint of another model, group or live reducer is refused.
    pub fn save(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_with(folder.as_ref(), Extras::new())
    }

    pub(crate) fn save_with(&mut self, folder: &Path, extras: Extras) -> Result<()> {
        const DOING: &str = "a save";
        let folder = Folder(folder);
        self.check_whole()?;
        self.synchronize()?;
        let claim = (self.world.rank == 0).then(|| folder.claim(&self.run)).transpose();
        let next = claim.as_ref().map_err(Error::clone).and_then(|_| {
            folder.check_saver(&self.run)?;
            Ok(folder.next_generation())
        });
        let generation = self.share(DOING, next)?.into_iter().max().unwrap_or(1);
        let saving = Generation { generation, world_size: self.world.world_size };

        let written = self.snapshot().and_then(|snapshot| {
            let snapshot = Snapshot { extras, ..snapshot };
            folder.write(saving, &snapshot).map(|()| snapshot.header.version)
        });
        let version = self
            .all_succeed(DOING, written)
            .inspect_err(|_| folder.clear(|other| other == generation))?;
        self.all_succeed(DOING, folder.commit(version, saving, self.run.saver))?;
        folder.clear(|other| other != generation);
        drop(claim);
        // Nobody may copy the folder, or save to it again, while a rank is still clearing up.
        self.all_succeed(DOING, Ok(()))
    }

    /// Fails unless all of the state is from the end of one step.
    fn check_whole(&self) -> Result<()> {
        self.dispatcher.group.lanes.check().map_err(|error| {
            error.reworded(|cause| {
                format!(
                    "the state may be half updated, and is not saved, after this failure: {cause}"
                )
            })
        })?;
        self.dispatcher.check_idle()?;
        match self.dispatcher.job.steps.expects_more() {
            true => Err(Error::Usage(
                "only some of this step's parameters have been reduced; save between steps, and call `end_step` after a step that leaves some out".into(),
            )),
            false => Ok(()),
        }
    }
}
