//! Takes a step's buckets from the caller, through their hooks, to their results.

mod node;
mod node_traffic;

use std::ops::Range;

use crate::Bucket;
use crate::comm::{Activity, Agreed, Among};
use crate::executor::{Lookahead, PendingTasks};
use crate::guards::fallback::Backups;
use crate::guards::layers::{LayerSketches, Measures};
use crate::guards::residuals::{self, GradientNorms};
use crate::guards::{Guards, flush, results, spikes};
use crate::job::bucket::layout_digest;
use crate::job::splitter::StepBytes;
use crate::route::Planner;
use crate::runtime::Runtime;
use crate::topology::Inside;
use node::NodeLevel;

/// The buckets whose results the caller doesn't have yet. That is all of a training step's, unless
/// the caller asks for results in between.
///
/// After an error, the lanes must be joined and the step dropped.
pub struct Step {
    buckets: Vec<Bucket<'static>>,
    lookahead: Option<Lookahead>,
    /// These are a training step's first buckets, and none has been recorded.
    is_new: bool,
    /// What hooks had sent before them.
    earlier_payload: u64,
    node: NodeLevel,
    /// How many of the buckets are in the trace.
    captured: usize,
    attempt: Attempt,
}

/// What a fallback starts again.
struct Attempt {
    /// How many of the buckets have their task.
    recorded: usize,
    pending: PendingTasks,
    backups: Backups,
    norms: GradientNorms,
    sketches: LayerSketches,
}

impl Attempt {
    fn begin(rt: &mut Runtime) -> Self {
        rt.lanes.rewind();
        rt.comm.facts.scratch_bytes = 0;
        let last = std::mem::take(&mut rt.router.last_signature);
        let pending = PendingTasks::new(last, rt.router.hooks.config.hold_bytes);
        let (recorded, backups, norms, sketches) = Default::default();
        Self { recorded, pending, backups, norms, sketches }
    }
}

impl Step {
    pub fn begin(rt: &mut Runtime, lookahead: Option<Lookahead>) -> Self {
        let is_new = !rt.job.steps.is_under_way;
        if is_new {
            let totals = rt.stats();
            rt.job.recent.begin_step(totals);
            rt.router.begin_step(&rt.job);
        }
        let (earlier_payload, attempt) = (rt.payload(), Attempt::begin(rt));
        let (buckets, node, captured) = Default::default();
        Self { buckets, lookahead, is_new, earlier_payload, node, captured, attempt }
    }

    /// Takes a bucket that is checked. Work on it starts with a later call.
    ///
    /// # Safety
    ///
    /// Its memory must be live, and used by nothing else, until the step fails or is finished.
    pub unsafe fn push(&mut self, rt: &mut Runtime, guards: &Guards, bucket: Bucket) {
        if self.is_new && self.buckets.is_empty() && rt.comm.has_node() {
            // The node's first header must tell of them.
            spikes::collect_faults(rt, &guards.norm_schedule, &bucket);
        }
        // SAFETY: the caller vouches for the memory.
        let (mut bucket, job) = (unsafe { bucket.into_owned() }, &mut rt.job);
        job.steps.enter(&bucket.parameters);
        bucket.layout = layout_digest(&bucket.parameters, &job.parameters);
        if bucket.discards_unused && rt.comm.is_stateless && rt.router.promises_to_repeat() {
            // Nothing can be lost in a result that is thrown away.
            bucket.used = None;
        }
        // A trace takes exchanges of its own, which must not pass those of held buckets.
        bucket.ends_group |= guards.capture.is_some();
        bucket.active = bucket.parameters.iter().map(|&index| job.share[index]).collect();
        let share = bucket.only_active(bucket.spans(&job.parameters, 0));
        job.stats.dense_bytes += share.map(|(_, span)| span.len() as u64).sum::<u64>();
        self.buckets.push(bucket);
    }

    /// Whether any op may have changed the state.
    pub fn has_run(&self) -> bool {
        self.attempt.pending.has_run
    }

    /// Does what it can before more buckets come.
    pub fn advance(&mut self, rt: &mut Runtime, guards: &mut Guards) -> Agreed<()> {
        self.run_or_fall_back(rt, guards, false)
    }

    /// Leaves every bucket with its result. The step must then be dropped.
    pub fn finish(&mut self, rt: &mut Runtime, guards: &mut Guards) -> Agreed<()> {
        self.run_or_fall_back(rt, guards, true)?;
        rt.router.last_signature = std::mem::take(&mut self.attempt.pending.signature);
        rt.router.last_signature.is_kept_everywhere = rt.comm.all_are_repeatable();
        Ok(())
    }

    /// If finishing would wait for the device, and would launch no collective, this launches the
    /// buckets, and says true. Another thread may then finish.
    pub fn launch(&mut self, rt: &mut Runtime, guards: &mut Guards) -> Agreed<bool> {
        self.advance(rt, guards)?;
        let waits = rt.router.is_check_due(&rt.job) || rt.router.is_measuring(&rt.job);
        let may_launch_more = self.attempt.recorded < self.buckets.len()
            || rt.comm.has_node()
            || rt.router.may_fall_back()
            || residuals::is_norm_check_due(rt)
            || flush::may_be_due(&rt.job);
        if !waits || may_launch_more {
            return Ok(false);
        }
        self.attempt.pending.finish(&mut rt.lanes, &mut rt.comm).map(|()| true)
    }

    /// The whole way of a step. Unless it `closes`, it returns when it needs more buckets.
    fn run(&mut self, rt: &mut Runtime, guards: &mut Guards, closes: bool) -> Agreed<()> {
        let is_spare = rt.job.topology.is_spare();
        while let Some(group) = self.next_group(rt, closes)? {
            for index in group {
                let (bucket, attempt) = (&self.buckets[index], &mut self.attempt);
                move_to(rt, bucket);
                if std::mem::take(&mut self.is_new) {
                    spikes::before_step(rt, &mut guards.norm_schedule, bucket)?;
                }
                if is_spare {
                    attempt.recorded += 1;
                    continue;
                }
                if let Some(capture) = guards.capture.as_mut().filter(|_| index == self.captured) {
                    capture.add(rt, bucket)?;
                    self.captured += 1;
                }
                rt.locally(|rt| {
                    attempt.backups.save(rt, &mut guards.backup_memory, bucket)?;
                    attempt.norms.measure(rt, bucket)?;
                    attempt.sketches.sketch_inputs(rt, &self.buckets, index)
                })?;
                let may_repeat = index == 0 && guards.capture.is_none();
                attempt.record(rt, bucket, self.lookahead.filter(|_| may_repeat))?;
            }
        }
        if !closes {
            return Ok(());
        }

        let (buckets, Attempt { pending, norms, sketches, .. }) =
            (&self.buckets, &mut self.attempt);
        pending.finish(&mut rt.lanes, &mut rt.comm)?;
        rt.comm.is_step_agreed = false;
        rt.start("the end of its buckets");
        let mut measures = Measures::default();
        if !is_spare {
            norms.bound_residuals(rt)?;
            flush::add_to_results(rt, buckets)?;
            results::check(rt, buckets)?;
            measures = sketches.measure(rt, buckets)?;
        }
        let sizes = buckets.iter().map(|bucket| bucket.whole_bytes(&rt.job.parameters) as u64);
        rt.job.last_step_bytes = StepBytes {
            dense_bytes: sizes.sum(),
            sent_bytes: rt.payload() - self.earlier_payload,
            scratch_bytes: pending.signature.scratch_bytes,
        };
        rt.comm.is_stateless = !rt.comm.any_has_state();
        node::gather_results(rt, buckets, &mut measures)?;
        measures.publish(rt, &mut guards.layers);
        Ok(())
    }

    fn run_or_fall_back(
        &mut self,
        rt: &mut Runtime,
        guards: &mut Guards,
        closes: bool,
    ) -> Agreed<()> {
        let mut outcome = self.run(rt, guards, closes);
        while let Err(error) = outcome {
            if !(error.allows_fallback() && rt.router.may_fall_back()) {
                return Err(error);
            }
            rt.locally(|rt| rt.lanes.join())?;
            rt.comm.recover();
            self.attempt.backups.restore_buckets(rt, &self.buckets)?;
            let begun = if self.attempt.pending.has_run { self.attempt.recorded + 1 } else { 0 };
            // The rest is dropped here, since the retry may need the memory of its tasks.
            let Attempt { backups, .. } = std::mem::replace(&mut self.attempt, Attempt::begin(rt));
            let begun = &self.buckets[..begun.min(self.buckets.len())];
            rt.job.last_step_bytes = StepBytes::default();
            let dropped = backups.drop_failed_hooks(rt, guards, begun, error.error());
            outcome = dropped.and_then(|()| self.run(rt, guards, closes));
        }
        Ok(())
    }

    /// The buckets that can be recorded next. They have their node's mean, and it is known which of
    /// their parameters any rank has used.
    fn next_group(&mut self, rt: &mut Runtime, closes: bool) -> Agreed<Option<Range<usize>>> {
        let start = self.attempt.recorded;
        let last = self.buckets[start..].iter().position(|bucket| bucket.ends_group);
        let end = last.map_or(self.buckets.len(), |last| start + last + 1);
        if start == end {
            return Ok(None);
        }
        let has_unused = self.buckets[start..end].iter().any(|bucket| bucket.used.is_some());
        self.node.average(rt, &mut self.buckets[..end])?;
        // One exchange serves a whole group. Between nodes, a rank that went ahead of its group could
        // wait for its peers while they wait for their nodes.
        if (has_unused || rt.comm.has_node()) && last.is_none() && !closes {
            return Ok(None);
        }
        if has_unused {
            if last.is_none() {
                self.lookahead = None;
            }
            let (group, mut used) =
                (&mut self.buckets[start..end], vec![false; rt.job.parameters.len()]);
            group.iter().for_each(|bucket| bucket.mark_used(&mut used));
            move_to(rt, &group[0]);
            rt.report_bad_index(false).used_anywhere(Among::Peers, &mut used)?;
            for Bucket { parameters, active, .. } in group {
                *active =
                    parameters.iter().map(|&index| used[index] && rt.job.share[index]).collect();
            }
        }
        Ok(Some(start..end))
    }
}

impl Attempt {
    /// Replays a bucket or has its hooks record it, and adds its task to those that are pending.
    /// With a `lookahead`, ranks may first agree on the whole step.
    fn record(
        &mut self,
        rt: &mut Runtime,
        bucket: &Bucket,
        lookahead: Option<Lookahead>,
    ) -> Agreed<()> {
        let placement = rt.locally(|rt| {
            // SAFETY: the bucket borrows its loss scale.
            Ok(unsafe { rt.lanes.lane_with_scratch()?.begin(bucket.address, bucket.scale()) }?)
        })?;
        let Runtime { job, router, lanes, comm } = rt;
        let mut planner = Planner { lanes, comm, pending: &mut self.pending, placement };
        let entered = router.enter(job, bucket, &mut planner);
        let recording = planner.comm.agree(Among::Peers, entered)?;
        let last = &planner.pending.last;
        if let Some(lookahead) =
            lookahead.filter(|_| last.is_kept_everywhere && router.may_replay(job))
        {
            planner.lanes.report_bad_index(planner.comm, false);
            let signature = last.digest(router.cache_generation(), lookahead);
            planner.comm.propose_step(signature, router.may_fall_back())?;
        }
        let prepared = router.prepare(job, bucket, recording, &mut planner);
        let task = comm.agree(Among::Peers, prepared)?;

        comm.facts.has_state = !job.state.is_empty();
        self.sketches.bytes.extend(task.bytes.clone().filter(|_| router.is_measuring(job)));
        // SAFETY: see `Step::push`. A slot that a task uses is dropped only after the task has run.
        unsafe { self.pending.push(bucket, task, lanes, comm) }?;
        self.recorded += 1;
        Ok(())
    }
}

/// Makes the next headers be about this bucket.
fn move_to(rt: &mut Runtime, bucket: &Bucket) {
    let &Bucket { ref parameters, dtype, layout, .. } = bucket;
    let ends = [parameters.first(), parameters.last()].map(|end| end.copied().unwrap_or(0));
    let (model, count) = (rt.job.parameters.clone(), parameters.len());
    // A node's ranks make one more exchange for a loss scale, so they must agree on having one.
    let shares_scale = rt.job.topology.inside == Inside::Host && bucket.loss_scale.is_some();
    let digest = layout ^ dtype as u64 ^ u64::from(shares_scale) << 8;
    rt.move_to(digest, Activity::Bucket { model, ends, count, dtype, layout });
}
