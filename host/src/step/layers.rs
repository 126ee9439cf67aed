//! Estimates each parameter's error from sketches. A sketch is linear, so the mean of the ranks'
//! sketches is that of the exact mean, which nobody has to compute.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Arrival, Dispatcher};
use crate::agreement::Position;
use crate::backend::LossScale;
use crate::deviation::{SquaredNorms, why_no_error};
use crate::executor::sketch_len;
use crate::job::state::{RESIDUAL, Slot};
use crate::{Layer, Result};

/// Any key does, since a hook that drew the same numbers could only mislead its own figures.
const RANDOM_KEY: u64 = 0x736b_6574_6368;

/// Figures that add up over a parameter's shards. Norms are squared.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Measure {
    norms: SquaredNorms,
    residual: f64,
    dense_bytes: f64,
    sent_bytes: f64,
    link_bytes: f64,
}

/// By parameter. None is for one that was not finite.
pub type Measures = BTreeMap<usize, Option<Measure>>;

pub fn add_measures(total: &mut Measures, more: &Measures) {
    for (&index, more) in more {
        let sum = total.entry(index).or_insert(Some(Measure::default()));
        *sum = sum.zip(*more).map(|(a, b)| Measure {
            norms: a.norms + b.norms,
            residual: a.residual + b.residual,
            dense_bytes: a.dense_bytes + b.dense_bytes,
            sent_bytes: a.sent_bytes + b.sent_bytes,
            link_bytes: a.link_bytes + b.link_bytes,
        });
    }
}

impl Arrival {
    fn used_parameters(&self) -> impl Iterator<Item = usize> {
        let all = self.bucket.parameters.iter().zip(&self.used);
        all.filter_map(|(&index, &used)| used.then_some(index))
    }
}

impl Dispatcher {
    /// Before a bucket is reduced in place. Reading a sketch waits for the collectives that have
    /// been launched, so this also takes those of later buckets whose inputs are known.
    pub(super) fn sketch_inputs(&mut self, index: usize) -> Result<()> {
        if !self.router.is_measuring(&self.job) {
            return Ok(());
        }
        let are_known =
            self.node.is_none() && self.arrivals.iter().all(|each| each.bucket.used.is_none());
        for index in index..if are_known { self.arrivals.len() } else { index + 1 } {
            if self.arrivals[index].sketches.is_empty() {
                self.arrivals[index].sketches = self.sketch_bucket(index)?;
            }
        }
        Ok(())
    }

    /// After the buckets have run. An error is one that all peers have.
    pub(super) fn measure_layers(&mut self, position: &Position) -> Result<()> {
        if !self.router.is_measuring(&self.job) {
            return Ok(());
        }
        let parameters = Vec::from_iter(self.arrivals.iter().flat_map(Arrival::used_parameters));
        let sketched = self.sketch_results(&parameters);
        let [results, residuals] = sketched.map_err(|error| self.group.fail(position, error))?;
        self.group.control(false).barrier(position)?;

        let inputs = self.arrivals.iter().flat_map(|arrival| &arrival.sketches);
        let residuals = residuals.iter().filter(|_| self.group.control.any_has_state());
        let ranks = self.job.world_size as f64;
        let mut means =
            Vec::from_iter(inputs.chain(residuals).flatten().map(|x| (x / ranks) as f32));
        self.group.control.sum(&mut means)?;

        let mut means = means.into_iter().map(f64::from);
        let means: [Vec<Vec<f64>>; 2] = std::array::from_fn(|_| {
            results.iter().map(|result| means.by_ref().take(result.len()).collect()).collect()
        });
        let bytes = BTreeMap::from_iter(self.arrivals.iter().flat_map(|each| each.bytes.iter()));
        for (at, index) in parameters.into_iter().enumerate() {
            let (parameter, bytes) = (&self.job.parameters[index], bytes.get(&index));
            let measure = Measure {
                norms: SquaredNorms::between(&results[at], &means[0][at]),
                residual: means[1][at].iter().map(|number| number * number).sum(),
                dense_bytes: (parameter.numel() * parameter.dtype().size()) as f64,
                sent_bytes: bytes.map_or(0.0, |bytes| bytes.sent),
                link_bytes: bytes.map_or(0.0, |bytes| bytes.link),
            };
            let is_finite = measure.norms.is_finite() && measure.residual.is_finite();
            self.measures.insert(index, is_finite.then_some(measure));
        }
        Ok(())
    }

    /// Once the node's ranks have added up their measures. A parameter that was unused or not
    /// finite keeps its last figures.
    pub(super) fn publish_layers(&mut self) {
        for (index, measure) in std::mem::take(&mut self.measures) {
            // The host may not have been told that a parameter was unused.
            let is_news = |measure: &Measure| {
                measure.norms.exact > 0.0 || !self.job.layers.contains_key(&index)
            };
            let Some(measure) = measure.filter(is_news) else { continue };
            let route = self.router.hooks.route_of(&self.job, index);
            let claims = route.map(|route| route.guest.claims).unwrap_or_default();
            let norms = measure.norms;
            let note =
                why_no_error(claims).or((norms.exact == 0.0).then_some("the exact mean was zero"));
            let layer = Layer {
                name: self.job.parameters[index].name().into(),
                hook: route.map_or("dense", |route| route.name()).into(),
                step: self.job.step(),
                error: note.is_none().then(|| norms.relative()),
                residual: (norms.exact > 0.0 && measure.residual > 0.0)
                    .then(|| SquaredNorms { error: measure.residual, ..norms }.relative()),
                dense_bytes: measure.dense_bytes as u64,
                sent_bytes: measure.sent_bytes.round() as u64,
                link_bytes: measure.link_bytes.round() as u64,
                note: note.map(Into::into),
            };
            self.job.layers.insert(index, layer);
        }
    }

    /// Those of the results, and those of the residuals, with zeros where there is none.
    fn sketch_results(&mut self, parameters: &[usize]) -> Result<[Vec<Vec<f64>>; 2]> {
        let mut results = Vec::new();
        for index in 0..self.arrivals.len() {
            results.extend(self.sketch_bucket(index)?);
        }
        let slots = Vec::from_iter(parameters.iter().map(|&index| self.job.slot(index, RESIDUAL)));
        let buffers = Vec::from_iter(slots.iter().flatten().copied().map(Slot::buffer));
        let (stream, unscaled) = (self.job.random_stream(RANDOM_KEY, false), LossScale::Value(1.0));
        // SAFETY: the slots are the job's own, and idle.
        let mut found =
            unsafe { self.group.begin()?.sketches(&buffers, unscaled, stream) }?.into_iter();
        let residuals = parameters.iter().zip(slots).map(|(&index, slot)| {
            let zeros = || vec![0.0; sketch_len(self.job.parameters[index].numel())];
            slot.and_then(|_| found.next()).unwrap_or_else(zeros)
        });
        Ok([results, residuals.collect()])
    }

    /// One for each parameter that is used.
    fn sketch_bucket(&mut self, index: usize) -> Result<Vec<Vec<f64>>> {
        let Arrival { bucket, used, .. } = &self.arrivals[index];
        let buffers = bucket.buffers(&self.job.parameters).zip(used);
        let buffers = Vec::from_iter(buffers.filter_map(|(buffer, &used)| used.then_some(buffer)));
        let loss_scale = bucket.loss_scale.unwrap_or(LossScale::Value(1.0));
        let stream = self.job.random_stream(RANDOM_KEY, false);
        // SAFETY: the bucket is live, and no task has it.
        unsafe { self.group.begin()?.sketches(&buffers, loss_scale, stream) }
    }
}
