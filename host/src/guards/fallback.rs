//! Undoes the buckets that a hook has failed in, so that the host can average in its place.

use std::collections::{BTreeMap, BTreeSet};

use super::{Guards, flush};
use crate::backend::Arena;
use crate::comm::{Agreed, Among, Local};
use crate::job::state::{Owner, RESIDUAL, State, Unowned};
use crate::runtime::Runtime;
use crate::{Bucket, Error, Result};

/// Copies from before a step's buckets.
#[derive(Default)]
pub struct Backups {
    /// The address of each one's.
    buckets: Vec<usize>,
    /// With the metrics. It is needed only if another hook or a flush could go on after a failure.
    state: Option<(State, BTreeMap<String, f64>)>,
}

impl Backups {
    /// Copies a bucket that is about to be reduced in place, if that may have to be undone.
    pub fn save(&mut self, rt: &mut Runtime, arena: &mut Arena, bucket: &Bucket) -> Local<()> {
        if !rt.router.may_fall_back() {
            return Ok(());
        }
        let outlasts_failure = rt.router.hooks.working().count() > 1 || flush::may_be_due(&rt.job);
        let (is_first, backend) = (self.buckets.is_empty(), &mut *rt.lanes.lane()?.backend);
        if is_first {
            arena.reset(backend)?;
        }
        let mut copy = |from, bytes| -> Result<usize> {
            let copy = arena.allocate(backend, bytes)?;
            if bytes > 0 {
                // SAFETY: no task has the bucket yet, nor the state before the first bucket.
                unsafe { backend.copy(copy, from, bytes) }?;
            }
            Ok(copy)
        };
        if is_first && outlasts_failure {
            let state = &rt.job.state;
            let state = state
                .copy(|slot| Ok(Box::new(Unowned(copy(slot.address(), slot.spec.bytes())?))))?;
            self.state = Some((state, rt.job.metrics.clone()));
        }
        self.buckets.push(copy(bucket.address, bucket.bytes())?);
        Ok(())
    }

    /// Puts the buckets back as they came. Ranks hear of a failure at different buckets, so all
    /// start again from the first.
    pub fn restore_buckets(&self, rt: &mut Runtime, buckets: &[Bucket]) -> Agreed<()> {
        rt.start("a fallback");
        let restored = rt.lanes.lane().and_then(|lane| {
            for (bucket, &copy) in buckets.iter().zip(&self.buckets).filter(|(to, _)| to.len > 0) {
                // SAFETY: both are live and of this size, and no batch is running.
                unsafe { lane.backend.copy(bucket.address, copy, bucket.bytes()) }?;
            }
            Ok(lane.wait()?)
        });
        rt.report_bad_index(true).facts.has_bad_index = false;
        rt.comm.all_succeed(restored)
    }

    /// Then has the host average for the hooks that any rank has seen fail. Ops of the buckets that
    /// have `begun` may have changed the state.
    pub fn drop_failed_hooks(
        self,
        rt: &mut Runtime,
        guards: &mut Guards,
        begun: &[Bucket],
        error: &Error,
    ) -> Agreed<()> {
        let own = (self.sound_residuals(rt, begun, error), rt.router.culprit.take());
        let (sound, culprits): (Vec<_>, Vec<_>) =
            rt.comm.gather(Among::Peers, own)?.into_iter().unzip();
        let sound = sound.into_iter().reduce(|common, own| &common & &own).unwrap_or_default();
        let culprits =
            rt.comm.gather(Among::Node, culprits)?.concat().into_iter().flatten().collect();

        let restored = self.restore_state(rt);
        let restarted = rt.router.fall_back(&mut rt.job, &culprits, &sound, error);
        let has_fallen_back = |route: usize| rt.router.hooks.routes[route].has_fallen_back;
        guards
            .layers
            .retain(|&index, _| !rt.job.scopes.route_of(index).is_some_and(has_fallen_back));
        guards.backup_memory = Arena::default();
        rt.comm.all_succeed(restored.and_then(|()| Ok(restarted?)))
    }

    /// The parameters whose residual on this rank is, once the state is restored, exactly what is
    /// owed from before the step's buckets.
    fn sound_residuals(&self, rt: &Runtime, begun: &[Bucket], error: &Error) -> BTreeSet<usize> {
        let copy = self.state.as_ref().map(|(state, _)| state);
        let changed = begun.iter().filter(|_| copy.is_none()).flat_map(|each| &*each.parameters);
        let changed = BTreeSet::from_iter(changed);
        let is_sound = |index: &usize| {
            let residual = copy.unwrap_or(&rt.job.state).get(Owner::Parameter(*index), RESIDUAL);
            let route = rt.router.hooks.route_of(&rt.job, *index);
            let conserves = route.is_some_and(|route| route.guest.claims.conserves);
            residual.is_some_and(|slot| slot.is_inherited || conserves && !changed.contains(index))
        };
        // Plain averaging may need the memory that the residuals have.
        let has_room = !matches!(error, Error::OutOfMemory(_));
        (0..rt.job.parameters.len()).filter(|index| has_room && is_sound(index)).collect()
    }

    fn restore_state(self, Runtime { job, lanes, .. }: &mut Runtime) -> Local<()> {
        let Some((state, metrics)) = self.state else { return Ok(()) };
        // The live state goes first, to make room.
        (job.state, job.metrics) = (State::default(), metrics);
        let lane = lanes.lane()?;
        job.state = state.copy(|slot| {
            let memory = lane.backend.allocate(slot.spec.bytes())?;
            // SAFETY: both are live and of this size, and no batch is running.
            unsafe { lane.backend.copy(memory.address(), slot.address(), slot.spec.bytes()) }?;
            Ok(memory)
        })?;
        Ok(lane.wait()?)
    }
}
