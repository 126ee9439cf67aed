//! Moves a live reducer to another group of ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::Reducer;
use super::admission::{Admission, Donor, Standing};
use super::journal::Undo;
use crate::checkpoint::{CheckpointHeader, Run, Snapshot, pass_on};
use crate::comm::{Cluster, Comm, ForDevice, Location, Manifest, share};
use crate::guards::faults;
use crate::job::Job;
use crate::job::splitter::StepBytes;
use crate::job::state::State;
use crate::route::{Hooks, Router, reload_hooks};
use crate::runtime::Runtime;
use crate::topology::Topology;
use crate::transport::SharedTransport;
use crate::{Error, Level, LocalTransport, Result, Transport};

/// How a new group has formed. Ranks that were refused are not counted in it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejoined {
    /// This rank's number from now on.
    pub rank: usize,
    /// Each member's rank in the transport that was given.
    pub members: Vec<usize>,
    /// The member that has come furthest.
    pub source: usize,
    /// The members that need the source's weights and optimizer state: newcomers, and those that
    /// have missed a step.
    pub behind: Vec<usize>,
}

/// What a front end knows of a rank that joins a group.
pub struct Applicant {
    /// Where it is in that group.
    pub location: Location,
    /// What must be alike on all members, beyond the parameters and the config.
    pub facts: BTreeMap<String, String>,
}

/// What a member that can't go on as it is gets from its donor.
type Inheritance = (CheckpointHeader, State);

impl Reducer {
    /// Goes on among the ranks of `transport`, which all call this, also after a failure. A
    /// newcomer first makes its reducer alone.
    ///
    /// Members keep their own state, without any step that has failed. Those that are behind get
    /// the source's step and its state but for the residual, and need its weights: see [`Self::broadcast_from`]. A
    /// rank with other parameters, hook or options gets the error, and the others go on without it.
    /// After any other error, call this again with a new group.
    pub fn rejoin(&mut self, transport: impl Transport + 'static) -> Result<Rejoined> {
        let own = Applicant { location: self.settings.location.clone(), facts: BTreeMap::new() };
        self.rejoin_as(Ok(own), Box::new(transport), &mut Ok)
    }

    /// A rank that is not ready takes part with its error, and is refused.
    #[doc(hidden)]
    pub fn rejoin_as(
        &mut self,
        own: Result<Applicant>,
        world: Box<dyn Transport>,
        for_device: ForDevice,
    ) -> Result<Rejoined> {
        let _mode = crate::float_mode::standard();
        self.put_back();
        let joined = self.form_group(own, world, for_device);
        joined.inspect_err(|error| {
            self.give_up(error.clone());
            // Not the failure of the group before.
            self.rt.comm.stop(error.clone());
        })
    }

    /// Gives the group up, and undoes what is not committed. Until a rejoin, only a snapshot works.
    #[doc(hidden)]
    pub fn leave(&mut self) {
        self.give_up(Error::Transport("this rank has left its group; call rejoin".into()));
        self.put_back();
    }

    /// Waits for the device, which may be the first to learn that the last step has failed.
    #[doc(hidden)]
    pub fn confirm(&mut self) -> Result<()> {
        Ok(self.wait_for_device()?)
    }

    /// Says that the caller has applied all results so far, and is now at this step of its own.
    #[doc(hidden)]
    pub fn commit(&mut self, step: u64) {
        self.journal.close();
        self.membership.commit(step);
    }

    /// Says that the caller has the source's weights, which a committed step would show too.
    #[doc(hidden)]
    pub fn note_caught_up(&mut self) {
        self.membership.catch_up();
    }

    /// Says that a caller that commits has loaded its weights from this step of its own.
    #[doc(hidden)]
    pub fn note_loaded_weights(&mut self, step: u64) {
        self.membership.note_load(step);
    }

    fn give_up(&mut self, error: Error) {
        let _ = self.rt.comm.or_abort(Err::<(), _>(error));
    }

    /// Leaves the job as it was last committed, and its lanes with no link. After a step that has
    /// succeeded it aborts nothing, since other ranks may still be finishing that step.
    fn put_back(&mut self) {
        let undo = self.settings.undo;
        // What is on a device may wait for ranks that are gone, unless it is undone anyway.
        let is_sound = undo == Undo::UntilCommit || self.confirm().is_ok();
        let has_failed = !is_sound || self.step.is_some();
        if has_failed || undo == Undo::UntilCommit {
            self.give_up(Error::Transport("a rank has left for another group".into()));
        }
        let _ = self.rt.lanes.join();
        self.drop_step();
        let mut is_enqueued = false;
        for lane in self.rt.lanes.idle() {
            is_enqueued |= lane.transport.lock().device_link().is_some();
            lane.connect(SharedTransport::new(Box::new(LocalTransport::alone())));
        }
        // Steps that have returned since the failure have left undefined values.
        self.journal.is_spoilt |= has_failed && is_enqueued && undo == Undo::Nothing;

        if has_failed || undo == Undo::UntilCommit || self.rt.job.steps.expects_more() {
            self.journal.undo(&mut self.rt, &mut self.guards);
        } else if self.rt.job.steps.is_under_way {
            self.rt.job.steps.leave(true);
            self.commit(self.rt.job.step());
        }
        if !has_failed {
            faults::collect(&mut self.rt, true);
        }
        self.is_put_back = true;
    }

    fn form_group(
        &mut self,
        own: Result<Applicant>,
        mut world: Box<dyn Transport>,
        for_device: ForDevice,
    ) -> Result<Rejoined> {
        let location = own.as_ref().map(|own| own.location.clone()).unwrap_or_default();
        let described = own.and_then(|own| Ok((self.standing(), self.manifest(own.facts)?)));
        let admission = Admission::hold(&mut *world, described)?;
        let mut world = self.without_refused(world, &admission)?;

        let settings = self.settings.clone().locate(location, admission.source().prefers_nodes);
        let place = (self.rt.router.hooks.config.between, settings.location.clone());
        let cluster = Cluster::gather(&mut *world, Ok(place))??;
        let topology = Arc::new(settings.topology(&cluster, true)?);
        let comm = Comm::connect(world, &topology, self.split_lanes, for_device)?;
        let world = comm.world.clone();
        let joined = self.enter(comm, topology, &admission);
        joined.inspect_err(|error| world.abort(error))?;
        (self.unchosen_nodes, self.settings) = (cluster.unchosen_nodes(), settings);

        let behind = (0..admission.members.len()).filter(|&member| admission.is_behind(member));
        let (rank, source, behind) = (world.rank, admission.source, behind.collect());
        Ok(Rejoined { rank, members: admission.ranks, source, behind })
    }

    fn standing(&self) -> Standing {
        Standing {
            lineage: self.membership.lineage,
            is_sound: !self.journal.is_spoilt && self.membership.offered.is_none(),
            has_state: self.has_state(),
            share: share_digest(&self.rt.job),
            world_size: self.rt.comm.world.world_size,
            saver: self.run.saver,
            prefers_nodes: self.settings.prefers_nodes,
            fallen_back: self
                .rt
                .router
                .hooks
                .routes
                .iter()
                .map(|each| each.has_fallen_back)
                .collect(),
            new_group: Run::draw(),
        }
    }

    /// As a rank that is alone has it, since members come from groups of other sizes.
    fn manifest(&self, mut facts: BTreeMap<String, String>) -> Result<Manifest> {
        let (hooks, alone) = (&self.rt.router.hooks, Topology::flat(0, 1));
        let (.., manifest) = reload_hooks(hooks, self.settings.silent_job(&self.declared, alone))?;
        facts.extend(hooks.config.between.map(|between| ("between".into(), between.to_string())));
        Ok(manifest.with_facts(facts))
    }

    fn without_refused(
        &self,
        mut world: Box<dyn Transport>,
        Admission { ranks, refusals, .. }: &Admission,
    ) -> Result<Box<dyn Transport>> {
        let Some((_, first)) = refusals.first() else { return Ok(world) };
        if let Some((rank, refusal)) = refusals.iter().find(|(rank, _)| *rank == world.rank()) {
            let _ = world.split(&[*rank]);
            return Err(refusal.clone());
        }
        let others = world.split(ranks).map_err(|error| match error {
            Error::Usage(_) => first.clone().reworded(|cause| {
                format!("{cause}\nThis transport can't leave a rank out; rejoin without that one.")
            }),
            of_link => of_link,
        })?;
        for (_, refusal) in refusals {
            (self.settings.logger)(Level::Warning, &format!("{refusal}\nThe others go on."));
        }
        Ok(others)
    }

    /// Nothing changes until every member has what it needs.
    fn enter(&mut self, comm: Comm, topology: Arc<Topology>, admission: &Admission) -> Result<()> {
        let world = &comm.world.clone();
        let job = self.settings.silent_job(&self.rt.job.parameters, (*topology).clone());
        let loaded = reload_hooks(&self.rt.router.hooks, job);
        let own = loaded.as_ref().map(|(_, job, _)| share_digest(job)).map_err(Error::clone);
        let shares = share(&mut **world.lock(), own)??;
        let (hooks, job, _) = loaded?;
        let inherited = self.inherit(world, admission, &shares)?;

        self.connect(comm, hooks, job);
        let keeps_own = admission.keeps_own_state(world.rank, &shares);
        inherited.into_iter().for_each(|inherited| self.adopt(inherited, keeps_own));
        let identity = self.rt.router.hooks.identity.clone();
        self.restart_at(self.rt.job.steps.resumed(), &identity);
        self.cut_losses(admission, &shares);
        let source = admission.source();
        for (route, &has) in self.rt.router.hooks.routes.iter_mut().zip(&source.fallen_back) {
            route.has_fallen_back = has;
        }
        self.run.join(source.saver);
        self.membership.group = source.new_group;
        self.membership.offered = admission.is_behind(world.rank).then_some(source.lineage);
        (self.journal.is_spoilt, self.is_put_back) = (false, false);
        self.agree_on_kernels()
    }

    /// None if this rank goes on as it is.
    fn inherit(
        &mut self,
        world: &SharedTransport,
        admission: &Admission,
        shares: &[u64],
    ) -> Result<Option<Inheritance>> {
        let donors = Vec::from_iter((0..shares.len()).map(|each| admission.donor(each, shares)));
        if donors.iter().all(|&donor| donor == Donor::Itself) {
            return Ok(None);
        }
        let mut received = None;
        for &donor in BTreeSet::from_iter(&donors) {
            let passed = match donor {
                Donor::Itself => continue,
                Donor::Peer(rank) => pass_on(world, rank, || self.bequest())?,
                Donor::Other(rank) => {
                    pass_on(world, rank, || self.bequest().map(Snapshot::without_state))?
                }
            };
            if donor == donors[world.rank] {
                received = Some(passed);
            }
        }
        let built = received.map(|snapshot| {
            let mut snapshot = snapshot?.with_zeros_for_residuals();
            let lane = self.rt.lanes.lane_or_abort(&mut self.rt.comm)?;
            let state = snapshot.build_state(&self.rt.job.parameters, &mut *lane.backend)?;
            Ok((snapshot.header, state))
        });
        let built = built.transpose();
        share(&mut **world.lock(), built.as_ref().map(drop).map_err(Error::clone))??;
        built
    }

    /// The state without its residuals' values. Other per-rank state goes too, since a hook may rely
    /// on its being alike on all ranks, as with the momentum of a tensor that it sends whole.
    fn bequest(&mut self) -> Result<Snapshot> {
        self.take_snapshot(|slot| !slot.is_own_residual())
    }

    fn connect(&mut self, mut comm: Comm, hooks: Hooks, new: Job) {
        let totals = self.rt.stats();
        self.rt.restart_stats(totals);
        self.traffic.skip_step();
        comm.set_suspects_state(self.rt.comm.suspects_state());
        let Runtime { job, lanes, .. } = &mut self.rt;
        lanes.idle().zip(&comm.data).for_each(|(lane, data)| lane.connect(data.clone()));
        job.take_place_of(new);
        job.last_step_bytes = StepBytes::default();
        (self.rt.comm, self.rt.router) = (comm, Router::new(hooks));
    }

    fn adopt(&mut self, (header, mut state): Inheritance, keeps_own: bool) {
        let Runtime { job, comm, .. } = &mut self.rt;
        if keeps_own {
            state.take_residuals_from(&mut job.state);
        }
        (job.state, job.epoch, job.metrics) = (state, header.epoch, header.metrics());
        job.values.extend(header.values());
        job.steps.restart_at(header.step);
        self.guards.norm_schedule = header.upkeep;
        comm.set_suspects_state(header.is_suspect);
    }

    /// Makes do without the state that has gone with a rank, or with a failed step.
    fn cut_losses(&mut self, admission: &Admission, shares: &[u64]) {
        let Runtime { job, router, comm, .. } = &mut self.rt;
        let members = || 0..shares.len();
        let kept = members().filter(|&member| admission.keeps_own_state(member, shares)).count();
        if kept < admission.source().world_size {
            // Under a linear hook each rank's residual is large, and only the mean of all is small.
            job.state.drop_where(|_, slot| {
                let is_linear = router.hooks.routes[slot.route].guest.claims.is_linear;
                is_linear && slot.is_own_residual()
            });
        }
        if kept < shares.len().max(admission.source().world_size) {
            self.guards.norm_schedule.restart();
        }
        let (rank, own) = (comm.world.rank, &admission.members[comm.world.rank]);
        if own.has_state && self.journal.is_spoilt {
            job.warn(
                "the step that failed had begun to change the hook's state, so this rank's residual and the like start anew; an elastic reducer keeps a copy to go back to",
            );
        } else if own.has_state && own.share != shares[rank] {
            job.warn("this rank now compresses other parameters, so its residual and the like start anew");
        }
    }
}

fn share_digest(job: &Job) -> u64 {
    xxh3_64(bytemuck::cast_slice(&job.share))
}
