//! Takes a step's buckets from the caller, through their routes, to their results.

mod capture;
mod closing;
mod fallback;
mod group;
mod layers;
mod node;
mod node_traffic;
mod open;
mod payout;
mod residuals;
mod rollback;
mod script;
mod spikes;
mod suspicion;

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

pub use capture::TraceCapture;
pub use group::{Gate, Group};
pub use node::Node;
pub use rollback::Savepoint;
pub use script::Lookahead;

use crate::agreement::Position;
use crate::checkpoint::Identity;
use crate::executor::Entry;
use crate::job::Job;
use crate::job::bucket::layout_digest;
use crate::job::pace::{Cutter, Pace};
use crate::job::scope::Scopes;
use crate::plan::BytesByParameter;
use crate::route::{Hooks, Router};
use crate::topology::Inside;
use crate::{Bucket, Error, Result, Stats};
use fallback::Backups;
use layers::Measures;
use open::OpenBucket;
use script::Script;

/// A bucket whose result the caller doesn't have yet.
struct Arrival {
    bucket: Bucket<'static>,
    position: Position,
    ends_group: bool,
    /// For each parameter, whether it is of this rank's share, and any rank used it.
    used: Vec<bool>,
    backup: Option<usize>,
    is_captured: bool,
    has_met_node: bool,
    /// Its gradients' norms, in the steps that need them.
    norms: Vec<f64>,
    /// These two are for the steps whose layers are measured.
    sketches: Vec<Vec<f64>>,
    bytes: Arc<BytesByParameter>,
}

pub struct Dispatcher {
    pub job: Job,
    pub router: Router,
    pub group: Group,
    /// None if the rank has its node to itself.
    pub node: Option<Node>,
    pub capture: Option<TraceCapture>,
    arrivals: Vec<Arrival>,
    /// How many of those have been through the route.
    recorded: usize,
    lookahead: Lookahead,
    backups: Backups,
    measures: Measures,
    /// No rank had any state in the last step.
    is_stateless: bool,
    /// A step has begun, and its first bucket has not been through the route.
    is_step_new: bool,
    /// The payload before the first of the arrivals.
    earlier_payload: u64,
}

impl Dispatcher {
    pub fn new(job: Job, hooks: Hooks, group: Group, node: Option<Node>) -> Self {
        Self {
            router: Router::new(hooks),
            job,
            group,
            node,
            capture: None,
            arrivals: Vec::new(),
            recorded: 0,
            lookahead: Lookahead::None,
            backups: Backups::default(),
            measures: Measures::new(),
            is_stateless: false,
            is_step_new: false,
            earlier_payload: 0,
        }
    }

    /// Changes the hooks between steps, and returns the old ones.
    pub fn replace_hooks(&mut self, hooks: Hooks, scopes: Scopes) -> Hooks {
        (self.job.scopes, self.group.hold_bytes) = (scopes, hooks.config.hold_bytes);
        let old = std::mem::replace(&mut self.router, Router::new(hooks)).hooks;
        self.group.lanes.at_home().for_each(|lane| lane.forget_hook());
        self.restart_at(self.job.steps.next(), &old.identity);
        old
    }

    /// Goes on from a step, with the state that `earlier` has left in the job.
    pub fn restart_at(&mut self, step: u64, earlier: &Identity) {
        self.job.steps.restart_at(step);
        let Hooks { identity, routes, .. } = &self.router.hooks;
        if earlier != identity || routes.iter().any(|route| route.has_fallen_back) {
            self.job.pace = Pace::default();
        }
        // What earlier steps did is no longer in the state.
        self.group.lanes.at_home().for_each(|lane| _ = lane.backend.take_faults(true));
        self.router.take_over(&mut self.job, earlier);
        (self.group.script, self.backups, self.is_stateless) = Default::default();
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.group.lanes.stats();
        stats.absorb(&self.group.control.stats);
        stats.seconds.agree +=
            self.node.as_ref().map_or(0.0, |node| node.control.stats.seconds.agree);
        stats.absorb(&self.job.stats);
        stats.absorb(&self.job.earlier_stats);
        Stats { steps: self.job.step(), ..stats }
    }

    pub fn restart_stats(&mut self, earlier: Stats) {
        self.group.lanes.at_home().for_each(|lane| lane.stats = Stats::default());
        (self.group.control.stats, self.job.stats) = Default::default();
        self.node.iter_mut().for_each(|node| node.control.stats = Stats::default());
        (self.job.earlier_stats, self.job.hosts_payload) = (earlier, 0);
    }

    /// For the buckets up to the next delivery.
    pub fn cutter(&self) -> Cutter {
        self.job.pace.cutter(self.group.hold_bytes)
    }

    /// This rank's position when it is doing something other than reducing a bucket.
    pub fn position(&self, doing: &str) -> Position {
        Position {
            hook: self.router.hooks.name(),
            step: self.job.step(),
            epoch: self.job.epoch,
            layout: xxh3_64(doing.as_bytes()),
            bucket: doing.into(),
        }
    }

    /// Fails if the job has, or if some bucket has not been delivered.
    pub fn check_idle(&self) -> Result<()> {
        self.group.lanes.check()?;
        match self.arrivals.is_empty() {
            true => Ok(()),
            false => Err(in_mid_step()),
        }
    }

    /// Takes this rank's turn with an error in place of a bucket, and returns what all ranks get.
    /// If they all do so, the job can go on.
    pub fn refuse<T>(&mut self, error: Error) -> Result<T> {
        self.group.lanes.check()?;
        let position = self.position("a refused bucket");
        let (error, refusals) = self.refuse_everywhere(&position, error);
        match refusals == self.job.topology.world_size() {
            true => Err(error),
            false => self.fail(error),
        }
    }

    /// The bucket must be checked. An error is one that all ranks have.
    ///
    /// # Safety
    ///
    /// The bucket's memory must be live, and used by nothing else, until this or a later call
    /// fails, or [`Self::deliver`] returns.
    pub unsafe fn arrive(
        &mut self,
        bucket: Bucket,
        ends_group: bool,
        lookahead: Lookahead,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the bucket.
        unsafe { self.enqueue(bucket, ends_group, lookahead) }?;
        self.advance_or_fall_back(false)
    }

    /// The same, but work on the bucket starts only with a later call.
    ///
    /// # Safety
    ///
    /// As for [`Self::arrive`].
    pub unsafe fn enqueue(
        &mut self,
        bucket: Bucket,
        ends_group: bool,
        lookahead: Lookahead,
    ) -> Result<()> {
        self.group.lanes.check()?;
        if self.job.steps.has_seen_any(&bucket.parameters) {
            self.deliver(true)?;
        }
        if self.job.steps.enter(&bucket.parameters) {
            let totals = self.stats();
            self.job.recent.begin_step(totals);
            self.router.begin_step(&self.job);
            self.is_step_new = true;
        }
        if self.arrivals.is_empty() {
            (self.lookahead, self.earlier_payload) = (lookahead, self.payload());
        }
        let mut bucket = bucket.into_owned();
        if bucket.discards_unused && self.is_stateless && self.router.promises_to_repeat() {
            // Nothing can be lost in a result that is thrown away.
            bucket.used = None;
        }
        let digest = layout_digest(&bucket.parameters, &self.job.parameters);
        // A node's ranks make one more exchange for a loss scale, so they must agree on having one.
        let shares_scale = self.job.topology.inside == Inside::Host && bucket.loss_scale.is_some();
        let position = Position {
            layout: digest ^ bucket.dtype as u64 ^ u64::from(shares_scale) << 8,
            bucket: bucket.in_words(&self.job.parameters, digest),
            ..self.position("")
        };
        let share =
            bucket.spans(&self.job.parameters, 0).filter(|&(index, _)| self.job.share[index]);
        self.job.stats.dense_bytes += share.map(|(_, span)| span.len() as u64).sum::<u64>();
        // A trace takes exchanges of its own, which must not pass those of held buckets.
        let ends_group = ends_group || self.capture.is_some();
        let used = bucket.parameters.iter().map(|&index| self.job.share[index]).collect();
        self.arrivals.push(Arrival {
            bucket,
            position,
            ends_group,
            used,
            backup: None,
            is_captured: false,
            has_met_node: false,
            norms: Vec::new(),
            sketches: Vec::new(),
            bytes: Arc::default(),
        });
        Ok(())
    }

    /// Leaves every bucket with its result. A step also ends once every parameter has come.
    pub fn deliver(&mut self, ends_step: bool) -> Result<()> {
        self.group.lanes.check()?;
        if !self.arrivals.is_empty() {
            self.advance_or_fall_back(true)?;
            self.group.script.end_step(self.group.control.all_are_repeatable());
            self.forget_arrivals();
        }
        self.report_lost_state();
        if self.job.steps.leave(ends_step) {
            self.job.upkeep.end_step();
            self.group.lanes.at_home().for_each(|lane| lane.end_step(self.job.step()));
            self.router.end_step(&mut self.job);
            self.capture.take_if(|capture| capture.end_step(self.job.step()));
        }
        Ok(())
    }

    /// What hooks have sent.
    fn payload(&self) -> u64 {
        self.group.lanes.stats().payload.total() - self.job.hosts_payload
    }

    fn forget_arrivals(&mut self) {
        self.group.restart();
        self.arrivals.clear();
        self.backups.forget();
        self.measures.clear();
        self.recorded = 0;
    }

    fn fail<T>(&mut self, error: Error) -> Result<T> {
        self.forget_arrivals();
        self.capture = None;
        self.group.lanes.remember(Err(error))
    }

    fn advance_or_fall_back(&mut self, closes: bool) -> Result<()> {
        let mut outcome = self.advance(closes).map_err(|error| self.tell_node(error));
        while let Err(error) = &outcome
            && self.may_fall_back(error)
        {
            let again = self.fall_back(error).and_then(|()| self.advance(closes));
            outcome = again.map_err(|error| self.tell_node(error));
        }
        outcome.or_else(|error| self.fail(error))
    }

    fn advance(&mut self, closes: bool) -> Result<()> {
        while let waiting @ [_, ..] = &self.arrivals[self.recorded..] {
            let last = waiting.iter().position(|arrival| arrival.ends_group);
            let group = &waiting[..last.map_or(waiting.len(), |last| last + 1)];
            let indices = self.recorded..self.recorded + group.len();
            // One exchange of marks serves a group, and no bucket can be recorded before it.
            let has_marks = group.iter().any(|arrival| arrival.bucket.used.is_some());
            indices.clone().try_for_each(|index| self.enter_node(index))?;
            if (has_marks || self.node.is_some()) && last.is_none() && !closes {
                return Ok(());
            }
            if has_marks {
                if last.is_none() {
                    self.lookahead = Lookahead::None;
                }
                self.exchange_marks(indices.clone())?;
            }
            for index in indices {
                self.record(index)?;
                self.recorded += 1;
            }
        }
        if closes { self.close() } else { Ok(()) }
    }

    fn exchange_marks(&mut self, indices: std::ops::Range<usize>) -> Result<()> {
        let (arrivals, mut marks) =
            (&mut self.arrivals[indices], vec![false; self.job.parameters.len()]);
        arrivals.iter().for_each(|arrival| arrival.bucket.mark_used(&mut marks));
        self.group.control(false).marked_anywhere(&arrivals[0].position, &mut marks)?;
        for Arrival { bucket, used, .. } in arrivals {
            *used = bucket
                .parameters
                .iter()
                .map(|&index| marks[index] && self.job.share[index])
                .collect();
        }
        Ok(())
    }

    fn record(&mut self, index: usize) -> Result<()> {
        if std::mem::take(&mut self.is_step_new) {
            let Arrival { position, bucket, .. } = &self.arrivals[index];
            self.tend_state(&position.clone(), bucket.loss_scale.is_some())?;
        }
        let arrival = &mut self.arrivals[index];
        if let Some(capture) = self.capture.as_mut().filter(|_| !arrival.is_captured) {
            capture.add(
                &mut self.group,
                &arrival.position,
                &arrival.bucket,
                &self.job.parameters,
            )?;
            arrival.is_captured = true;
        }
        let backed_up = self.back_up(index).and_then(|()| self.measure_gradients(index));
        let backed_up = backed_up.and_then(|()| self.sketch_inputs(index));
        let Self { job, router, group, .. } = self;
        let Arrival { bucket, position, used, ends_group, bytes, .. } = &mut self.arrivals[index];
        backed_up.map_err(|error| group.fail(position, error))?;
        // SAFETY: see `arrive`. A slot that a task uses is dropped only after the task has run.
        let mut open = unsafe { OpenBucket::new(group, position, bucket) }?;

        let entered = router.enter(job, bucket, used, open.group.script.is_followed, &mut open);
        let recording = open.settle(entered)?;
        let may_repeat = self.lookahead != Lookahead::None && self.capture.is_none();
        if index == 0 && may_repeat && open.group.script.is_likely && router.may_replay(job) {
            let script = open.group.script.digest(router.era(), self.lookahead);
            open.group.script.is_followed = open.group.control(false).open(position, script)?;
        }
        let prepared = router.prepare(job, bucket, used, recording, &mut open);
        let prepared = open.settle(prepared)?;

        // A recording can fail or differ on one rank, and what calls for one is the same on all.
        group.script.is_followed &= prepared.is_replayed;
        group.control.has_state = !job.state.is_empty();
        group.control.scratch_bytes += prepared.task.scratch_bytes() as u64;
        *bytes = prepared.bytes;
        let mut entry = Entry::new(position.clone(), prepared.task);
        group.script.note(bucket, &entry, group.is_empty(), prepared.is_kept.then(|| router.era()));
        group.control.is_repeatable = group.script.is_repeatable();
        entry.is_agreed = group.script.is_followed;
        // SAFETY: as above.
        unsafe { group.hold(entry, !*ends_group) }?;
        if prepared.shares_state {
            group.finish()?;
        }
        if *ends_group { group.release() } else { Ok(()) }
    }
}

pub fn in_mid_step() -> Error {
    Error::Usage("a step is under way, or was interrupted; call this between steps".into())
}
