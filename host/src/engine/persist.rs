//! Saves a live reducer's state.

use std::collections::BTreeMap;
use std::path::Path;

use super::Reducer;
use crate::checkpoint::{Folder, Generation, Tensor};
use crate::guards::faults;
use crate::job::state::{Role, Slot};
use crate::runtime::Runtime;
use crate::{Error, Result, Snapshot, Stats};

pub(crate) type Extras = BTreeMap<String, Tensor>;

impl Reducer {
    /// Whether the hook keeps anything from step to step on this rank. A spare answers for its
    /// node, so that a front end treats all ranks' steps alike.
    #[doc(hidden)]
    pub fn has_state(&self) -> bool {
        let Runtime { job, comm, .. } = &self.rt;
        if job.topology.is_spare() { !comm.is_stateless } else { !job.state.is_empty() }
    }

    /// Whether a hook keeps a residual on this rank, and doesn't claim that it is small.
    #[doc(hidden)]
    pub fn has_large_residual(&self) -> bool {
        let Runtime { job, router, .. } = &self.rt;
        job.state.slots().any(|(_, slot)| {
            let is_small = router.hooks.routes[slot.route].guest.claims.small_residual;
            slot.spec.role == Role::Residual && !slot.is_inherited && !is_small
        })
    }

    /// Whether the hook has asked for one of the trainer's values.
    #[doc(hidden)]
    pub fn reads_values(&self) -> bool {
        self.rt.router.hooks.reads_values()
    }

    /// Copies this rank's state, between steps. No other rank takes part.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let _mode = crate::float_mode::standard();
        if !self.is_put_back || self.journal.is_spoilt {
            self.check_whole()?;
        }
        self.take_snapshot(|_| true)
    }

    /// Slots whose values are not `wanted` have no bytes.
    pub(super) fn take_snapshot(&mut self, wanted: fn(&Slot) -> bool) -> Result<Snapshot> {
        faults::collect(&mut self.rt, true);
        let stats = Stats { steps: self.rt.job.steps.resumed(), ..self.stats() };
        let Runtime { job, router, lanes, comm } = &mut self.rt;
        let lane = lanes.lane_or_abort(comm)?;
        lane.wait()?;
        let (hook, saver) = (router.hooks.identity.clone(), self.run.saver);
        let mut snapshot = Snapshot::take(job, hook, saver, stats, wanted, &mut *lane.backend)?;
        snapshot.header.is_suspect = comm.suspects_state();
        snapshot.header.upkeep = self.guards.norm_schedule;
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
        let claim = (self.rt.comm.world.rank == 0).then(|| folder.claim(&self.run)).transpose();
        let next = claim.as_ref().map_err(Error::clone).and_then(|_| {
            folder.check_saver(&self.run)?;
            Ok(folder.next_generation())
        });
        let generation = self.share(DOING, next)?.into_iter().max().unwrap_or(1);
        let saving = Generation { generation, world_size: self.rt.comm.world.world_size };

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
        self.rt.comm.check().map_err(|error| {
            Error::from(error).reworded(|cause| {
                format!(
                    "the state may be half updated, and is not saved, after this failure: {cause}"
                )
            })
        })?;
        self.check_idle()?;
        match self.rt.job.steps.expects_more() {
            true => Err(Error::Usage(
                "only some of this step's parameters have been reduced; save between steps, and call `end_step` after a step that leaves some out".into(),
            )),
            false => Ok(()),
        }
    }
}
