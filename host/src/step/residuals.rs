//! Replaces the ranks' residuals by their mean, which conserves the gradient.
//!
//! Under a linear hook only that mean stays small. Each rank's own residual grows without bound,
//! until in f32 it swallows the gradient, and a hook that isn't linear can't take it over.

use std::collections::{BTreeMap, BTreeSet};

use super::Dispatcher;
use crate::agreement::Position;
use crate::backend::LossScale;
use crate::job::state::{Owner, RESIDUAL, Role, Slot, SlotSpec};
use crate::plan::Buffer;
use crate::{DType, Result};

/// Steps between looks. Averaging all residuals each time would add 0.95% to the dense traffic of
/// 16-bit gradients. It is prime, so that a parameter that is used in turns is not always missed.
const PERIOD: u64 = 211;
/// In norms of the gradient. A residual grows by about one of those a step at most, so it stays
/// under this plus the period.
const LARGEST_RESIDUAL: f64 = 88.0;

impl Dispatcher {
    /// Before a bucket is reduced in place.
    pub(super) fn measure_gradients(&mut self, index: usize) -> Result<()> {
        if !self.looks_at_residuals() {
            return Ok(());
        }
        let bucket = &self.arrivals[index].bucket;
        let buffers = bucket.buffers(&self.job.parameters);
        let loss_scale = bucket.loss_scale.unwrap_or(LossScale::Value(1.0));
        // SAFETY: the bucket is live, and no task has it yet.
        self.arrivals[index].norms = unsafe { self.group.begin()?.norms(buffers, loss_scale) }?;
        Ok(())
    }

    /// After the buckets have run. An error is one that all ranks have.
    pub(super) fn bound_residuals(&mut self, position: &Position) -> Result<()> {
        if !self.looks_at_residuals() {
            return Ok(());
        }
        let gradients = self.arrivals.iter().flat_map(|arrival| {
            let owners = arrival.bucket.parameters.iter().map(|&index| Owner::Parameter(index));
            owners.zip(arrival.norms.iter().copied()).filter(|&(_, norm)| norm > 0.0)
        });
        let gradients = gradients.filter(|&(owner, _)| {
            let Owner::Parameter(index) = owner else { return false };
            let route = self.router.hooks.route_of(&self.job, index);
            route.is_some_and(|route| route.guest.claims.is_linear)
        });
        let gradients: BTreeMap<Owner, f64> = gradients.collect();
        let residuals = self
            .measure(position, |(owner, name)| name == RESIDUAL && gradients.contains_key(owner))?;
        let large = residuals
            .iter()
            .filter(|((owner, _), norm)| *norm > LARGEST_RESIDUAL * gradients[owner]);
        self.average_residuals(position, large.map(|((owner, _), _)| *owner).collect())
    }

    /// For other hooks to take these parameters over, between steps.
    pub fn level_residuals(&mut self, parameters: &BTreeSet<usize>) -> Result<()> {
        if parameters.is_empty() {
            return Ok(());
        }
        let is_own =
            |&index: &usize| self.job.slot(index, RESIDUAL).is_some_and(|slot| !slot.is_mean);
        let owners = parameters.iter().copied().filter(is_own).map(Owner::Parameter).collect();
        let position = self.position("a residual to hand over");
        let averaged = self.average_residuals(&position, owners);
        self.group.restart();
        self.conclude(&position, averaged)
    }

    pub(super) fn looks_at_residuals(&self) -> bool {
        let is_linear = self.router.hooks.working().any(|claims| claims.is_linear);
        is_linear && self.job.world_size > 1 && self.job.step() % PERIOD == PERIOD - 1
    }

    /// Those that any rank names.
    pub(super) fn average_residuals(&mut self, position: &Position, own: Vec<Owner>) -> Result<()> {
        if self.job.world_size == 1 {
            return Ok(());
        }
        let owners: BTreeSet<Owner> = self.group.pool(position, own)?;
        let buffers =
            owners.into_iter().filter_map(|owner| self.residual_to_average(owner).transpose());
        let buffers = buffers
            .collect::<Result<Vec<_>>>()
            .map_err(|error| self.group.fail(position, error))?;
        let before = self.payload();
        // SAFETY: the slots are the job's own, and idle.
        unsafe { self.group.average(position, buffers) }?;
        self.job.hosts_payload += self.payload() - before;
        Ok(())
    }

    /// Zeros, if only other ranks have one.
    fn residual_to_average(&mut self, owner: Owner) -> Result<Option<Buffer>> {
        let Owner::Parameter(index) = owner else { return Ok(None) };
        let Some(parameter) = self.job.parameters.get(index) else { return Ok(None) };
        let key = (owner, RESIDUAL.to_owned());
        if self.job.state.get(owner, RESIDUAL).is_none() {
            let spec = SlotSpec {
                role: Role::Residual,
                dtype: DType::F32,
                shape: parameter.memory_shape().into(),
            };
            let backend = &self.group.lane()?.backend;
            let mut slot = Slot::new(spec, |bytes| backend.allocate(bytes))?;
            (slot.route, slot.is_inherited) = (self.job.scopes.route_of(index).unwrap_or(0), true);
            self.job.state.insert(key.clone(), slot);
        }
        Ok(self.job.state.get_mut(&key).map(|slot| {
            slot.is_mean = slot.is_inherited;
            slot.buffer()
        }))
    }
}
