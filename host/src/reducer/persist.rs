//! Checkpoints of a live reducer.

use std::collections::BTreeMap;
use std::path::Path;

use super::Reducer;
use crate::checkpoint::{Folder, Generation, Header, Run, Selected, Tensor};
use crate::step::Dispatcher;
use crate::{Error, Level, Parameter, Result, Snapshot, Stats, Transport, text};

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

    pub(crate) fn has_residual(&self) -> bool {
        self.dispatcher.job.state.slots().any(|((_, name), _)| name == crate::job::state::RESIDUAL)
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
        snapshot.header.is_linear = router.hooks.routes[0].guest.claims.is_linear;
        Ok(snapshot)
    }

    /// Goes on from this rank's own snapshot, or from those of all saved ranks in order, of which
    /// there may be any number. If it fails, the live state is untouched.
    pub fn restore(&mut self, snapshots: &[Snapshot]) -> Result<()> {
        self.restore_from(Ok(snapshots))
    }

    /// Writes all ranks' state to a folder. Its last checkpoint stays until this one is whole.
    /// A folder with the checkpoint of another model, group or live reducer is refused.
    pub fn save(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_with(folder.as_ref(), Extras::new())
    }

    /// Goes on from a checkpoint, which may be from other buckets, options or ranks, or another
    /// device or hook. If it fails, the live state is untouched.
    pub fn load(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.load_from(Folder(folder.as_ref()))
    }

    pub(crate) fn save_with(&mut self, folder: &Path, extras: Extras) -> Result<()> {
        self.write(Folder(folder), extras, true)
    }

    /// For a folder that a framework has set aside for this model, and writes over at will.
    pub(crate) fn save_over(&mut self, folder: &Path) -> Result<()> {
        self.write(Folder(folder), Extras::new(), false)
    }

    fn write(&mut self, folder: Folder, extras: Extras, spares_others: bool) -> Result<()> {
        const DOING: &str = "a save";
        self.check_whole()?;
        self.synchronize()?;
        let claims = spares_others && self.world.rank == 0;
        let claim = claims.then(|| folder.claim(&self.run)).transpose();
        let next = claim.as_ref().map_err(Error::clone).and_then(|_| {
            if spares_others {
                folder.check_saver(&self.run)?;
            }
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

    fn load_from(&mut self, folder: Folder) -> Result<()> {
        let _mode = crate::float_mode::standard();
        // After a kill, machines may differ in the last save that they know of. All have the oldest.
        let known = self.share("a load", folder.current())?;
        let saved = known.into_iter().min().unwrap_or(Generation { generation: 0, world_size: 0 });
        let selected = self.select(Ok(saved.world_size), |rank| folder.read(saved, rank))?;
        self.resume(selected)
    }

    pub(crate) fn restore_from(&mut self, snapshots: Result<&[Snapshot]>) -> Result<()> {
        let _mode = crate::float_mode::standard();
        let empty = || Error::Checkpoint("the list of states is empty".into());
        let first = snapshots.clone().and_then(|all| Ok(&all.first().ok_or_else(empty)?.header));
        let read = |wanted| {
            let (all, first) = (snapshots.clone()?, first.clone()?);
            all.iter().find(|snapshot| snapshot.header.rank == wanted).cloned().ok_or_else(|| {
                Error::Checkpoint(format!(
                    "this needs the state of rank {wanted}, and got that of rank {} of {}; give each rank its own state, or a list of all ranks' states",
                    first.rank, first.world_size
                ))
            })
        };
        let selected = self.select(first.clone().map(|first| first.world_size), read)?;
        self.resume(selected)
    }

    fn resume(&mut self, selected: Result<Selected>) -> Result<()> {
        let lane = self.dispatcher.group.lane()?;
        let built = selected.and_then(|(mut snapshot, dropped)| {
            let mut state =
                snapshot.build_state(&self.dispatcher.job.parameters, &mut *lane.backend)?;
            state.dropped = dropped;
            Ok((snapshot, state))
        });
        let origin = built.as_ref().map(|(snapshot, _)| snapshot.header.origin());
        let origins = self.share("a load", origin.map_err(Error::clone))?;
        if origins.iter().any(|origin| *origin != origins[0]) {
            return Err(Error::Checkpoint(
                "the ranks' states are from different steps or runs; load the same checkpoint on every rank".into(),
            ));
        }

        let (Snapshot { header, .. }, state) = built?;
        self.report_changes(&header);
        self.run.note_load(header.saver);
        self.traffic.skip_step();
        let dispatcher = &mut self.dispatcher;
        dispatcher.restart_stats(Stats { payload: header.payload, ..header.stats.clone() });
        dispatcher.capture = None;
        let job = &mut dispatcher.job;
        (job.state, job.epoch, job.metrics, job.pace) =
            (state, header.epoch, header.metrics(), header.pace);
        job.values.extend(header.values());
        job.upkeep = header.upkeep;
        dispatcher.set_suspects_state(header.is_suspect);
        dispatcher.restart_at(header.step, &header.hook);
        self.hand_over_loaded_residuals(&header.hook, header.is_linear)
    }

    fn report_changes(&self, saved: &Header) {
        let warn = |message: &str| (self.settings.logger)(Level::Warning, message);
        let changes = self.dispatcher.router.hooks.identity.changes_from(&saved.hook);
        if !changes.is_empty() {
            warn(&text::printable(&format!(
                "the checkpoint is resumed with {}; its state is handed over as in a swap",
                text::list(changes)
            )));
        }
        if saved.saver.run != 0 && saved.saver.group != self.run.saver.group {
            warn(
                "the checkpoint was saved by another group of ranks; if the job has several, give each a folder of its own",
            );
        }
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
