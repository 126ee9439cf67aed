//! Copies between live state and a snapshot. Nothing in a snapshot is trusted.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::part::Part;
use super::{
    CheckpointHeader, FORMAT, Identity, SavedOwner, Saver, SlotInfo, Snapshot, Tensor, VERSION,
    refusal,
};
use crate::backend::Backend;
use crate::job::Job;
use crate::job::splitter::StepBytes;
use crate::job::state::{Owner, PAYOUT, RESIDUAL, Role, Slot, SlotSpec, State, is_slot_name};
use crate::plan::element_count;
use crate::{DType, Error, Parameter, Result, Stats};

/// What the states in one checkpoint have in common.
pub type Origin = (Saver, u64, usize, Identity, StepBytes);

impl Snapshot {
    /// No plan may be running. `stats.steps` is the step. Slots that are not `wanted` get no bytes.
    pub(crate) fn take(
        job: &Job,
        hook: Identity,
        saver: Saver,
        stats: Stats,
        wanted: fn(&Slot) -> bool,
        backend: &mut dyn Backend,
    ) -> Result<Self> {
        let (mut slots, mut tensors, mut layouts) =
            (BTreeMap::new(), BTreeMap::new(), HashSet::new());
        for ((owner, name), slot) in job.state.slots().chain(&job.state.payouts) {
            let SlotSpec { role, dtype, ref shape } = slot.spec;
            let mut tensor = Tensor { dtype, shape: shape.to_vec(), bytes: Vec::new() };
            if wanted(slot) {
                tensor.bytes = vec![0; slot.spec.bytes()];
                // SAFETY: the slot has this size, and no plan is running.
                unsafe { backend.copy_out(slot.address(), &mut tensor.bytes) }?;
            }
            let mut shape = Some(shape.to_vec());
            let owner = match *owner {
                Owner::Model => SavedOwner::Model,
                Owner::Rule(digest) => SavedOwner::Rule(digest),
                Owner::Layout(digest) => {
                    layouts.insert(digest);
                    SavedOwner::Layout(digest)
                }
                Owner::Parameter(index) => {
                    let parameter = &job.parameters[index];
                    if slot.spec.len() == parameter.numel() {
                        shape = shape.filter(|shape| *shape != parameter.memory_shape());
                        tensor.shape = parameter.shape().into();
                        if wanted(slot) {
                            tensor.bytes = parameter.to_logical(tensor.bytes);
                        }
                    }
                    SavedOwner::Parameter(parameter.name().into())
                }
            };
            let info = SlotInfo {
                owner,
                name: name.clone(),
                role,
                shape,
                inherited: slot.is_inherited,
                is_mean: slot.is_mean,
                shares_left: slot.shares_left,
                has_equal_shares: slot.has_equal_shares,
                usual_norm: slot.usual_norm,
                age: slot.age,
            };
            tensors.insert(info.key(), tensor);
            slots.insert(info.key(), info);
        }

        let as_text = |numbers: &BTreeMap<String, f64>| {
            numbers.iter().map(|(name, number)| (name.clone(), format!("{number:?}"))).collect()
        };
        let with_state = job.state.layouts.iter().filter(|(_, digest)| layouts.contains(digest));
        let part = Part::of(job);
        let header = CheckpointHeader {
            format: FORMAT.into(),
            version: if part.is_some() || !hook.rules.is_empty() { VERSION } else { 1 },
            part,
            hook,
            saver,
            step: stats.steps,
            epoch: job.epoch,
            rank: job.topology.rank,
            world_size: job.topology.world_size(),
            parameters: job.parameters.iter().map(|p| (p.name().into(), p.whole_shape())).collect(),
            tensor_parts: (job.parameters.iter())
                .filter_map(|p| Some((p.name().into(), p.tensor_part.clone()?)))
                .collect(),
            slots,
            layouts: with_state
                .map(|(&index, &digest)| (job.parameters[index].name().into(), digest))
                .collect(),
            values: as_text(&job.values),
            metrics: as_text(&job.metrics),
            pace: job.last_step_bytes,
            upkeep: Default::default(),
            is_suspect: false,
            is_linear: None,
            payload: stats.payload,
            stats: Stats { metrics: BTreeMap::new(), recent: None, ..stats },
        };
        Ok(Self { header, tensors, extras: BTreeMap::new() })
    }

    /// Moves its tensors into new state, beside the live one. It must be of this model.
    pub(crate) fn build_state(
        &mut self,
        model: &[Parameter],
        backend: &mut dyn Backend,
    ) -> Result<State> {
        let indices: HashMap<&str, usize> = model.iter().map(Parameter::name).zip(0..).collect();
        let mut state = State::default();
        for (key, info) in &self.header.slots {
            let refuse = |problem: &str| bad_slot(key, problem);
            let tensor = take_tensor(key, &mut self.tensors)?;
            let owner = match &info.owner {
                SavedOwner::Model => Owner::Model,
                SavedOwner::Rule(digest) => Owner::Rule(*digest),
                SavedOwner::Layout(digest) => Owner::Layout(*digest),
                SavedOwner::Parameter(name) => Owner::Parameter(
                    *indices.get(&**name).ok_or_else(|| refuse("has no parameter"))?,
                ),
            };
            let parameter =
                if let Owner::Parameter(index) = owner { Some(&model[index]) } else { None };
            let (spec, bytes) = info.fit(tensor, parameter).map_err(|problem| refuse(&problem))?;
            let mut slot = Slot::new(spec, |bytes| backend.allocate(bytes))?;
            (slot.is_inherited, slot.is_mean) = (info.inherited, info.is_mean);
            (slot.shares_left, slot.usual_norm, slot.age) =
                (info.shares_left, info.usual_norm, info.age);
            slot.has_equal_shares = info.has_equal_shares;
            // SAFETY: the slot is new, and `fit` has checked that it has this size.
            unsafe { backend.copy_in(slot.address(), &bytes) }?;
            state.insert((owner, info.name.clone()), slot);
        }
        Self::check_all_taken(&self.tensors)?;
        let layouts = self.header.layouts.iter();
        state.layouts =
            layouts.filter_map(|(name, &digest)| Some((*indices.get(&**name)?, digest))).collect();
        Ok(state)
    }

    pub(super) fn check_all_taken(left: &BTreeMap<String, Tensor>) -> Result<()> {
        left.keys().next().map_or(Ok(()), |key| {
            Err(refusal(format!(
                "`{key}` is no part of the saved state; load the state as it was saved"
            )))
        })
    }
}

fn bad_slot(key: &str, problem: &str) -> Error {
    refusal(format!("the saved `{key}` {problem}; load the state as it was saved"))
}

pub(super) fn take_tensor(key: &str, tensors: &mut BTreeMap<String, Tensor>) -> Result<Tensor> {
    tensors.remove(key).ok_or_else(|| bad_slot(key, "is missing"))
}

impl SlotInfo {
    /// The slot's form, and its bytes in memory order.
    fn fit(
        &self,
        tensor: Tensor,
        parameter: Option<&Parameter>,
    ) -> Result<(SlotSpec, Vec<u8>), String> {
        let Tensor { dtype, shape: given, bytes } = tensor;
        let shape = self.shape.clone().or_else(|| parameter.map(Parameter::memory_shape));
        let shape =
            shape.filter(|shape| element_count(shape).is_ok()).ok_or("has no valid shape")?;
        let spec = SlotSpec { role: self.role, dtype, shape: shape[..].into() };
        let parameter = parameter.filter(|parameter| parameter.numel() == spec.len());
        let expected = parameter.map_or(&shape[..], Parameter::shape);
        if given != expected || bytes.len() != spec.bytes() {
            return Err(format!("has the shape {given:?}, not {expected:?}"));
        }
        let is_residual = self.role == Role::Residual;
        let is_payout = self.name == PAYOUT && self.role == Role::Shared;
        if !(is_slot_name(&self.name) || is_payout) || is_residual != (self.name == RESIDUAL) {
            return Err("has no valid name".into());
        }
        if (is_residual || is_payout) && (dtype != DType::F32 || self.shape.is_some()) {
            return Err(format!(
                "is {dtype} {given:?}, and a residual is f32 in its parameter's shape"
            ));
        }
        if dtype.is_float() && !dtype.decode(&bytes).all(f32::is_finite) {
            return Err("holds infinity or NaN".into());
        }
        Ok((
            spec,
            match parameter {
                Some(parameter) => parameter.to_memory(bytes),
                None => bytes,
            },
        ))
    }
}

impl CheckpointHeader {
    pub fn origin(&self) -> Origin {
        (self.saver, self.step, self.world_size, self.hook.clone(), self.pace)
    }

    /// The saved ranks that had the same part of the model, this one included.
    pub fn peers(&self) -> Vec<usize> {
        let Some(part) = &self.part else { return (0..self.world_size).collect() };
        let mut replicas = part.replicas.iter();
        let place = replicas.find_map(|ranks| ranks.iter().position(|&rank| rank == self.rank));
        part.replicas.iter().filter_map(|ranks| ranks.get(place?).copied()).collect()
    }

    /// How many ranks have each element of the per-rank state.
    pub fn replicas(&self) -> usize {
        self.part.as_ref().map_or(self.world_size, |part| part.replicas.len())
    }

    pub fn values(&self) -> BTreeMap<String, f64> {
        numbers(&self.values)
    }

    pub fn metrics(&self) -> BTreeMap<String, f64> {
        numbers(&self.metrics)
    }

    pub fn check_model(&self, model: &[Parameter]) -> Result<()> {
        let refuse = |difference: String| {
            Err(refusal(format!(
                "the checkpoint is of another model: {difference}; load it into the model that it was saved from"
            )))
        };
        // A hook can count steps in signed integers.
        if i64::try_from(self.step).is_err() {
            return Err(refusal(
                "the checkpoint's step is out of range; load the state as it was saved",
            ));
        }
        for parameter in model {
            let (name, shape) = (parameter.name(), &parameter.whole_shape());
            if let Some(saved) = self.tensor_parts.get(name)
                && parameter.tensor_part.as_ref() != Some(saved)
            {
                let own = parameter.tensor_part.as_deref().unwrap_or("the whole");
                return Err(refusal(format!(
                    "the checkpoint has {saved} of `{name}`, and this rank has {own}; give each tensor-parallel rank the state that it saved, or go on without the hook's state"
                )));
            }
            match self.parameters.get(name) {
                None => return refuse(format!("it has no parameter `{name}`")),
                Some(saved) if saved != shape => {
                    return refuse(format!("its `{name}` has the shape {saved:?}, not {shape:?}"));
                }
                Some(_) => {}
            }
        }
        let names: HashSet<&str> = model.iter().map(Parameter::name).collect();
        match self.parameters.keys().find(|name| !names.contains(name.as_str())) {
            Some(name) => refuse(format!("it has a parameter `{name}`, which this model lacks")),
            None => Ok(()),
        }
    }
}

fn numbers(as_text: &BTreeMap<String, String>) -> BTreeMap<String, f64> {
    as_text.iter().filter_map(|(name, text)| Some((name.clone(), text.parse().ok()?))).collect()
}
