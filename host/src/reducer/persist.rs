//! Checkpoints of a live reducer.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Reducer, handover};
use crate::checkpoint::{self, Folder, Generation, Tensor};
use crate::{Error, Result, Snapshot, Stats};

pub(crate) type Extras = BTreeMap<String, Tensor>;

impl Reducer {
    /// Copies this rank's state, between steps. No other rank takes part.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        self.check_whole()?;
        let stats = Stats { steps: self.director.steps.next(), ..self.stats() };
        let lane = self.lanes.first()?;
        lane.backend.wait(&mut *lane.transport)?;
        Snapshot::take(
            self.director.job(),
            self.director.hook.identity.clone(),
            stats,
            &mut *lane.backend,
        )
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
        let saving = Generation { generation, world_size: self.director.job().world_size };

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
        let job = self.director.job();
        self.resume(checkpoint::select(job.rank, job.world_size, saved.world_size, |rank| {
            folder.read(saved, rank)
        }))
    }

    pub(crate) fn restore_from(&mut self, snapshots: Result<&[Snapshot]>) -> Result<()> {
        let (rank, world_size) = (self.director.job().rank, self.director.job().world_size);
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
        let lane = self.lanes.first()?;
        let built = selected.and_then(|(mut snapshot, dropped)| {
            let mut state =
                snapshot.build_state(&self.director.job().parameters, &mut *lane.backend)?;
            state.misfits = dropped;
            Ok((snapshot, state))
        });
        let origin =
            built.as_ref().map(|(snapshot, _)| (snapshot.step(), snapshot.header.hook.clone()));
        let origins = self.share("a load", origin.map_err(Error::clone))?;
        if origins.iter().any(|origin| *origin != origins[0]) {
            return Err(Error::Checkpoint(
                "the ranks' states are from different steps or runs; load the same checkpoint on every rank".into(),
            ));
        }

        let (Snapshot { header, extras, .. }, state) = built?;
        self.lanes.restart_stats(Stats { payload: header.payload, ..header.stats.clone() });
        self.traffic.skip_step();
        let director = &mut self.director;
        director.steps.restart_at(header.step);
        (director.has_fallen_back, director.recording) = (false, None);
        let job = director.hook.guest.job_mut();
        (job.state, job.epoch, job.metrics) = (state, header.epoch, header.metrics());
        job.values.extend(header.values());
        handover::report_misfits(job);
        director.is_taking_over = handover::begin(job, &header.hook, &director.hook.identity)
            || job.state.may_hold_inherited;
        Ok(extras)
    }

    fn check_whole(&self) -> Result<()> {
        self.lanes.check().map_err(|error| {
            error.reworded(|cause| {
                format!(
                    "the state may be half updated, and is not saved, after this failure: {cause}"
                )
            })
        })
    }
}
