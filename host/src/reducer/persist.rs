//! Checkpoints of a live reducer.

use std::collections::BTreeMap;
use std::path::Path;

use super::Reducer;
use crate::checkpoint::{self, Folder, Generation, Tensor};
use crate::step::Dispatcher;
use crate::{Error, Result, Snapshot, Stats};

pub(crate) type Extras = BTreeMap<String, Tensor>;

impl Reducer {
    /// Copies this rank's state, between steps. No other rank takes part.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        self.check_whole()?;
        self.dispatcher.check_idle()?;
        let stats = Stats { steps: self.dispatcher.job.steps.next(), ..self.stats() };
        let Dispatcher { job, route, group, .. } = &mut self.dispatcher;
        let lane = group.lane()?;
        lane.wait()?;
        Snapshot::take(job, route.hook.identity.clone(), stats, &mut *lane.backend)
    }

    /// Goes on from this rank's own snapshot, or from those of all saved ranks in order, of which
    /// there may be any number. If it fails, the live state is untouched.
    pub fn restore(&mut self, snapshots: &[Snapshot]) -> Result<()> {
        self.restore_from(Ok(snapshots))
    }

    /// Writes all ranks' state to a folder. Its last checkpoint stays until this one is whole.
    pub fn save(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_with(folder.as_ref(), Extras::new())
    }

    /// Goes on from a checkpoint, which may be from other buckets, options or ranks, or another
    /// device or hook. If it fails, the live state is untouched.
    pub fn load(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.load_with(folder.as_ref()).map(drop)
    }

    pub(crate) fn save_with(&mut self, folder: &Path, extras: Extras) -> Result<()> {
        const DOING: &str = "a save";
        self.check_whole()?;
        self.synchronize()?;
        let folder = Folder(folder);
        let generation =
            self.share(DOING, Ok(folder.next_generation()))?.into_iter().max().unwrap_or(1);
        let saving = Generation { generation, world_size: self.dispatcher.job.world_size };

        let written = self
            .snapshot()
            .and_then(|snapshot| folder.write(saving, &Snapshot { extras, ..snapshot }));
        self.all_succeed(DOING, written)
            .inspect_err(|_| folder.clear(|other| other == generation))?;
        self.all_succeed(DOING, folder.commit(saving))?;
        folder.clear(|other| other != generation);
        // Nobody may copy the folder, or save to it again, while a rank is still clearing up.
        self.all_succeed(DOING, Ok(()))
    }

    pub(crate) fn load_with(&mut self, folder: &Path) -> Result<Extras> {
        let folder = Folder(folder);
        // After a kill, machines may differ in the last save that they know of. All have the oldest.
        let known = self.share("a load", folder.current())?;
        let saved = known.into_iter().min().unwrap_or(Generation { generation: 0, world_size: 0 });
        let job = &self.dispatcher.job;
        self.resume(checkpoint::select(job.rank, job.world_size, saved.world_size, |rank| {
            folder.read(saved, rank)
        }))
    }

    pub(crate) fn restore_from(&mut self, snapshots: Result<&[Snapshot]>) -> Result<()> {
        let (rank, world_size) = (self.dispatcher.job.rank, self.dispatcher.job.world_size);
        let selected = snapshots.and_then(|snapshots| {
            let first = &snapshots.first().ok_or_else(|| Error::Checkpoint("the list of states is empty".into()))?.header;
            checkpoint::select(rank, world_size, first.world_size, |wanted| {
                let found = snapshots.iter().find(|snapshot| snapshot.header.rank == wanted);
                found.cloned().ok_or_else(|| {
                    Error::Checkpoint(format!(
                        "this needs the state of rank {wanted}, and got that of rank {} of {}; give each rank its own state, or a list of all ranks' states",
                        first.rank, first.world_size
                    ))
                })
            })
        });
        self.resume(selected).map(drop)
    }

    fn resume(&mut self, selected: Result<(Snapshot, Vec<String>)>) -> Result<Extras> {
        let lane = self.dispatcher.group.lane()?;
        let built = selected.and_then(|(mut snapshot, dropped)| {
            let mut state =
                snapshot.build_state(&self.dispatcher.job.parameters, &mut *lane.backend)?;
            state.dropped = dropped;
            Ok((snapshot, state))
        });
        let origin = built
            .as_ref()
            .map(|(Snapshot { header, .. }, _)| (header.step, header.hook.clone(), header.pace));
        let origins = self.share("a load", origin.map_err(Error::clone))?;
        if origins.iter().any(|origin| *origin != origins[0]) {
            return Err(Error::Checkpoint(
                "the ranks' states are from different steps or runs; load the same checkpoint on every rank".into(),
            ));
        }

        let (Snapshot { header, extras, .. }, state) = built?;
        self.traffic.skip_step();
        let dispatcher = &mut self.dispatcher;
        dispatcher.restart_stats(Stats { payload: header.payload, ..header.stats.clone() });
        dispatcher.capture = None;
        let job = &mut dispatcher.job;
        (job.state, job.epoch, job.metrics, job.pace) =
            (state, header.epoch, header.metrics(), header.pace);
        job.values.extend(header.values());
        dispatcher.restart_at(header.step, &header.hook);
        Ok(extras)
    }

    fn check_whole(&self) -> Result<()> {
        self.dispatcher.group.lanes.check().map_err(|error| {
            error.reworded(|cause| {
                format!(
                    "the state may be half updated, and is not saved, after this failure: {cause}"
                )
            })
        })
    }
}
