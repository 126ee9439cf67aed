//! Gives each rank its state from a checkpoint.
//!
//! Ranks may each see other parts of it, and some parts may be lost. So they first tell each other
//! what they hold, and then all follow one plan, in which a rank that has a state passes it on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Reducer, Undo};
use crate::checkpoint::{
    self, CheckpointHeader, Folder, Held, Holdings, Origin, Part, Selected, mixed_origins, pass_on,
};
use crate::comm::Among;
use crate::topology::Inside;
use crate::transport::SharedTransport;
use crate::{Error, Level, Result, Snapshot, Stats, text};

const DOING: &str = "a load";

/// Reads the state of a saved rank that this rank holds.
type Read<'a> = &'a dyn Fn(usize) -> Result<Snapshot>;

/// What one rank has found in the states that it has inspected.
#[derive(Default, Serialize, Deserialize)]
struct Survey {
    /// The digest of the part of the model that this rank has now.
    part: Option<u64>,
    /// The same for each saved rank.
    saved_parts: BTreeMap<usize, Option<u64>>,
    origins: Vec<Origin>,
    has_per_rank_state: bool,
    has_unbalanced_residuals: bool,
    has_lost_a_part: bool,
    has_lost_only_spares: bool,
}

/// Whose state a rank starts from, in a job that is laid out like the one that saved.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SavedRank {
    Own(usize),
    /// Its own is lost, and this rank had the same part of the model.
    Peer(usize),
    /// Those of its peers are lost too.
    Other(usize),
}

impl SavedRank {
    fn rank(self) -> usize {
        let (Self::Own(rank) | Self::Peer(rank) | Self::Other(rank)) = self;
        rank
    }

    fn read(self, read: Read) -> Result<Snapshot> {
        read(self.rank()).map(match self {
            Self::Own(_) => std::convert::identity,
            Self::Peer(_) => Snapshot::for_peer,
            Self::Other(_) => Snapshot::without_state,
        })
    }
}

impl Reducer {
    /// Goes on from a checkpoint, which may be from other buckets, options or ranks, or another
    /// device or hook. A file counts if any rank can see it, and one that none can costs that
    /// rank's own state, with a warning. If it fails, the live state is untouched.
    pub fn load(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let (_mode, folder) = (crate::float_mode::standard(), Folder(folder.as_ref()));
        // After a kill, machines may differ in the last save that they know of. All have the oldest.
        let known = self.share(DOING, folder.index())?;
        let Some(saved) = known.iter().flatten().min().copied() else {
            return self.all_succeed(DOING, Err(folder.no_checkpoint()));
        };
        let held = folder.held(saved, known[self.rt.comm.world.rank]);
        self.load_held(held, folder.no_files(), &|rank| folder.read(saved, rank))
    }

    /// Goes on from the snapshots of any number of saved ranks. Each rank may give its own, all,
    /// some or none: as for [`Self::load`], one counts if any rank gives it. If it fails, the live
    /// state is untouched.
    pub fn restore(&mut self, snapshots: &[Snapshot]) -> Result<()> {
        self.restore_from(Ok(snapshots))
    }

    /// A rank that has no snapshots takes part with its error.
    #[doc(hidden)]
    pub fn restore_from(&mut self, snapshots: Result<&[Snapshot]>) -> Result<()> {
        let _mode = crate::float_mode::standard();
        let held = snapshots.clone().and_then(|all| {
            let Some(first) = all.first().map(|first| &first.header) else {
                return Ok(Held::default());
            };
            let origin = first.origin();
            if all.iter().any(|other| other.header.origin() != origin) {
                return Err(mixed_origins());
            }
            let ranks = all.iter().map(|snapshot| snapshot.header.rank).collect();
            Ok(Held { world_size: first.world_size, ranks })
        });
        let empty = Error::Checkpoint("the list of states is empty".into());
        self.load_held(held, empty.clone(), &|rank| {
            let found = snapshots.clone()?.iter().find(|snapshot| snapshot.header.rank == rank);
            found.cloned().ok_or_else(|| empty.clone())
        })
    }

    fn load_held(&mut self, held: Result<Held>, if_none: Error, read: Read) -> Result<()> {
        let Some(holdings) = Holdings::new(self.share(DOING, held)?)? else {
            return self.all_succeed(DOING, Err(if_none));
        };
        let model = self.rt.job.parameters.clone();
        let read = |rank| {
            let mut snapshot = read(rank)?;
            snapshot.rename_for(&model);
            snapshot.header.check_model(&model)?;
            snapshot.clear_unbalanced_residuals(&holdings.lost);
            Ok(snapshot)
        };

        let mut own = None;
        let survey = self.survey(&holdings, &read, &mut own);
        let surveys = self.share(DOING, survey)?;
        check_origins(surveys.iter().flat_map(|survey| &survey.origins))?;
        let sources = self.sources(&holdings, &surveys);
        let is_as_saved = sources.is_some() && holdings.lost.is_empty();
        let selected = match sources {
            Some(sources) => self.take_places(&sources, &holdings, own, &read),
            None => self.merge(&holdings, &surveys, own, &read),
        };
        let selected = self.rt.comm.or_abort(selected)?;
        self.resume(selected, is_as_saved)?;
        self.report_losses(&holdings, &surveys);
        Ok(())
    }

    /// Keeps this rank's `own` state, which in most loads is all that it needs.
    fn survey(
        &self,
        holdings: &Holdings,
        read: Read,
        own: &mut Option<Snapshot>,
    ) -> Result<Survey> {
        let part = Part::of(&self.rt.job).as_ref().map(Part::digest);
        let mut survey = Survey { part, ..Survey::default() };
        for rank in holdings.to_inspect(self.rt.comm.world.rank) {
            let snapshot = read(rank)?;
            let header = &snapshot.header;
            survey.saved_parts.insert(rank, header.part.as_ref().map(Part::digest));
            survey.origins.push(header.origin());
            survey.origins.dedup();
            survey.has_per_rank_state |= header.has_per_rank_state();
            survey.has_unbalanced_residuals |= header.has_unbalanced_residuals(&holdings.lost);
            survey.has_lost_a_part |= header.has_lost_a_part(&holdings.lost);
            survey.has_lost_only_spares |= header.has_lost_only_spares(&holdings.lost);
            if rank == self.rt.comm.world.rank {
                *own = Some(snapshot);
            }
        }
        Ok(survey)
    }

    /// One for each rank, or None unless each has the place that it saved in.
    fn sources(&self, holdings: &Holdings, surveys: &[Survey]) -> Option<Vec<SavedRank>> {
        let mut saved_parts = surveys.iter().flat_map(|survey| &survey.saved_parts);
        // On a lone node nothing averages what ranks add to their results, so all need one state.
        let is_alike = holdings.saved_world_size == surveys.len()
            && !self.rt.job.topology.is_exact()
            && saved_parts.all(|(&rank, &part)| surveys[rank].part == part);
        let source = |rank: usize| {
            if holdings.found.contains(&rank) {
                return Some(SavedRank::Own(rank));
            }
            let mut found = holdings.found.iter().copied();
            let peer = found.clone().find(|&other| surveys[other].part == surveys[rank].part);
            peer.map(SavedRank::Peer).or(found.next().map(SavedRank::Other))
        };
        is_alike.then(|| (0..surveys.len()).map(source).collect())?
    }

    /// The outer error is the link's.
    fn take_places(
        &self,
        sources: &[SavedRank],
        holdings: &Holdings,
        mut own: Option<Snapshot>,
        read: Read,
    ) -> Result<Result<Selected>> {
        let (wanted, mut received) = (sources[self.rt.comm.world.rank], None);
        let ranks = sources.iter().enumerate();
        let out_of_reach = ranks.filter(|&(rank, source)| !holdings.holds(rank, source.rank()));
        for source in BTreeSet::from_iter(out_of_reach.map(|(_, &source)| source)) {
            let reader = holdings.reader(source.rank());
            let passed = pass_on(&self.rt.comm.world, reader, || source.read(read))?;
            if source == wanted {
                received = Some(passed);
            }
        }
        let snapshot = received.or_else(|| own.take().map(Ok)).unwrap_or_else(|| wanted.read(read));
        Ok(snapshot.map(|mut snapshot| {
            let dropped = snapshot.drop_per_rank_integers(&holdings.lost);
            (snapshot, dropped)
        }))
    }

    /// The outer error is the link's.
    fn merge(
        &self,
        holdings: &Holdings,
        surveys: &[Survey],
        mut own: Option<Snapshot>,
        read: Read,
    ) -> Result<Result<Selected>> {
        let node = self.node_to_merge(holdings, surveys);
        let (among, ranks) = match node {
            Some(node) => (node, BTreeSet::from_iter(node.names.iter().copied())),
            None => (&self.rt.comm.world, holdings.found.clone()),
        };
        let mut link_error = None::<Error>;
        let mut snapshots = ranks.iter().map(|&saved| {
            let mut read =
                || own.take_if(|own| own.header.rank == saved).map_or_else(|| read(saved), Ok);
            if let Some(error) = &link_error {
                return Err(error.clone());
            } else if holdings.all_hold(saved) {
                return read();
            }
            let reader = holdings.reader(saved);
            let root = among.names.iter().position(|&name| name == reader).unwrap_or(0);
            pass_on(among, root, read).inspect_err(|error| link_error = Some(error.clone()))?
        });
        let whole_replicas = node.map_or(holdings.saved_world_size, |node| node.world_size);
        let merged = checkpoint::merge(&self.rt.job, &ranks, whole_replicas, &mut snapshots);
        // A rank that has refused one must still take part for the rest.
        snapshots.for_each(drop);
        link_error.map_or(Ok(merged), Err)
    }

    /// If as many ranks saved between ranks, each node takes the mean of its own. That keeps the
    /// mean of all if the nodes are equal, and leaves the slow links idle.
    fn node_to_merge(&self, holdings: &Holdings, surveys: &[Survey]) -> Option<&SharedTransport> {
        let has_own_whole_state = |(rank, survey): (usize, &Survey)| {
            holdings.holds(rank, rank) && survey.saved_parts.get(&rank) == Some(&None)
        };
        let suffices = self.rt.job.topology.inside == Inside::Host
            && !self.rt.job.topology.has_spares()
            && holdings.saved_world_size == surveys.len()
            && surveys.iter().enumerate().all(has_own_whole_state);
        self.rt.comm.transport(Among::Node).filter(|_| suffices)
    }

    fn resume(&mut self, selected: Result<Selected>, is_as_saved: bool) -> Result<()> {
        let lane = self.rt.lanes.lane_or_abort(&mut self.rt.comm)?;
        let built = selected.and_then(|(mut snapshot, dropped)| {
            let mut state = snapshot.build_state(&self.rt.job.parameters, &mut *lane.backend)?;
            state.dropped = dropped;
            Ok((snapshot, state))
        });
        // A rank may have read its own copy of a file, and not the one that was inspected.
        let origin = built.as_ref().map(|(snapshot, _)| snapshot.header.origin());
        check_origins(self.share(DOING, origin.map_err(Error::clone))?.iter())?;

        let (Snapshot { header, .. }, state) = built?;
        self.report_changes(&header);
        self.run.note_load(header.saver);
        if self.settings.undo != Undo::UntilCommit {
            self.membership.note_load(header.step);
        }
        self.traffic.skip_step();
        self.rt.restart_stats(Stats { payload: header.payload, ..header.stats.clone() });
        let (job, guards) = (&mut self.rt.job, &mut self.guards);
        (job.state, job.epoch, job.metrics) = (state, header.epoch, header.metrics());
        job.values.extend(header.values());
        (job.last_step_bytes, guards.norm_schedule, guards.capture) =
            (header.pace, header.upkeep, None);
        if !is_as_saved {
            // What was lost, dropped or averaged regrows as quickly as new state does.
            guards.norm_schedule.restart();
        }
        self.restart_at(header.step, &header.hook);
        let restarted = self.rt.router.restart_hooks(&mut self.rt.job);
        self.all_succeed(DOING, restarted).map_err(|error| self.rt.comm.stop(error))?;
        self.rt.comm.set_suspects_state(header.is_suspect);

        self.hand_over_loaded_residuals(&header.hook, header.is_linear == Some(true))
    }

    fn report_changes(&self, saved: &CheckpointHeader) {
        let changes = self.rt.router.hooks.identity.changes_from(&saved.hook);
        if !changes.is_empty() {
            self.rt.job.warn(&format!(
                "the checkpoint is resumed with {}; its state is handed over as in a swap",
                text::list(changes)
            ));
        }
        if saved.saver.run != 0 && saved.saver.group != self.run.saver.group {
            self.rt.job.warn(
                "the checkpoint was saved by another group of ranks; if the job has several, give each a folder of its own",
            );
        }
    }

    fn report_losses(&self, holdings: &Holdings, surveys: &[Survey]) {
        if holdings.lost.is_empty() {
            return;
        }
        let (level, cost) = if surveys.iter().any(|survey| survey.has_unbalanced_residuals) {
            let cost = "so the residual starts from zero, since the other ranks' are large and mean nothing without it";
            (Level::Warning, cost)
        } else if surveys.iter().any(|survey| survey.has_lost_only_spares) {
            (Level::Info, "which had no share of the model")
        } else if surveys.iter().any(|survey| survey.has_per_rank_state) {
            (
                Level::Warning,
                "so the residual saved there is lost, and the other ranks' stands in for any other per-rank state",
            )
        } else if surveys.iter().any(|survey| survey.has_lost_a_part) {
            (Level::Warning, "so the state of their part of the model starts anew")
        } else {
            (Level::Info, "and the other ranks' hold no per-rank state")
        };
        let lost = text::ranks(&Vec::from_iter(holdings.lost.iter().copied()));
        let size = holdings.saved_world_size;
        let message = format!("the checkpoint lacks the state of {lost} of {size}, {cost}");
        (self.settings.logger)(level, &message);
    }
}

fn check_origins<'a>(mut origins: impl Iterator<Item = &'a Origin>) -> Result<()> {
    let first = origins.next();
    if origins.all(|other| Some(other) == first) { Ok(()) } else { Err(mixed_origins()) }
}
