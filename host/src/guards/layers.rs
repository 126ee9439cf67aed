//! Estimates each parameter's error from sketches. A sketch is linear, so the mean of the ranks'
//! sketches is that of the exact mean, which nobody has to compute.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::backend::LossScale;
use crate::comm::{Agreed, Among, Local};
use crate::deviation::{SquaredNorms, why_no_error};
use crate::executor::sketch_len;
use crate::job::state::{RESIDUAL, Slot};
use crate::plan::BytesByParameter;
use crate::runtime::Runtime;
use crate::{Bucket, Layer};

/// Any key does, since a hook that drew the same numbers could only mislead its own figures.
const RANDOM_KEY: u64 = 0x736b_6574_6368;

/// Figures that add up over a parameter's shards. Norms are squared.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Measure {
    norms: SquaredNorms,
    residual: f64,
    dense_bytes: f64,
    sent_bytes: f64,
    link_bytes: f64,
}

/// By parameter. None is for one that was not finite.
#[derive(Default, Serialize, Deserialize)]
pub struct Measures(BTreeMap<usize, Option<Measure>>);

/// It stays empty unless the step's layers are measured.
#[derive(Default)]
pub struct LayerSketches {
    /// For each bucket so far, one for each active parameter.
    inputs: Vec<Vec<Vec<f64>>>,
    /// What each bucket sends.
    pub bytes: Vec<Arc<BytesByParameter>>,
}

impl LayerSketches {
    /// Before a bucket is reduced in place. Reading a sketch waits for the collectives that have
    /// been launched, so this also takes those of later buckets whose inputs are known.
    pub fn sketch_inputs(
        &mut self,
        rt: &mut Runtime,
        buckets: &[Bucket],
        index: usize,
    ) -> Local<()> {
        if !rt.router.is_measuring(&rt.job) {
            return Ok(());
        }
        let are_known = !rt.comm.has_node() && buckets.iter().all(|bucket| bucket.used.is_none());
        let known = if are_known { buckets } else { &buckets[..=index] };
        for bucket in known.iter().skip(self.inputs.len()) {
            self.inputs.push(sketch_bucket(rt, bucket)?);
        }
        Ok(())
    }

    /// After the buckets have run.
    pub fn measure(&self, rt: &mut Runtime, buckets: &[Bucket]) -> Agreed<Measures> {
        if !rt.router.is_measuring(&rt.job) {
            return Ok(Measures::default());
        }
        let parameters = Vec::from_iter(buckets.iter().flat_map(Bucket::active_parameters));
        let results: Vec<_> =
            rt.locally(|rt| buckets.iter().map(|each| sketch_bucket(rt, each)).collect())?;
        let (results, residuals) =
            (results.concat(), rt.locally(|rt| sketch_residuals(rt, &parameters))?);
        rt.report_bad_index(false).barrier(Among::Peers)?;

        let residuals = residuals.iter().filter(|_| rt.comm.any_has_state());
        let (own, ranks) =
            (self.inputs.iter().flatten().chain(residuals), rt.job.world_size as f64);
        let mut means = Vec::from_iter(own.flatten().map(|x| (x / ranks) as f32));
        rt.comm.sum(&mut means)?;

        let mut means = means.into_iter().map(f64::from);
        let means: [Vec<Vec<f64>>; 2] = std::array::from_fn(|_| {
            results.iter().map(|result| means.by_ref().take(result.len()).collect()).collect()
        });
        let bytes = BTreeMap::from_iter(self.bytes.iter().flat_map(|each| each.iter()));
        let measure = |(at, index): (usize, usize)| {
            let (parameter, bytes) = (&rt.job.parameters[index], bytes.get(&index));
            let measure = Measure {
                norms: SquaredNorms::between(&results[at], &means[0][at]),
                residual: means[1][at].iter().map(|number| number * number).sum(),
                dense_bytes: (parameter.numel() * parameter.dtype().size()) as f64,
                sent_bytes: bytes.map_or(0.0, |bytes| bytes.sent),
                link_bytes: bytes.map_or(0.0, |bytes| bytes.link),
            };
            (index, (measure.norms.is_finite() && measure.residual.is_finite()).then_some(measure))
        };
        Ok(Measures(parameters.into_iter().enumerate().map(measure).collect()))
    }
}

impl Measures {
    pub fn add(&mut self, more: &Self) {
        for (&index, more) in &more.0 {
            let sum = self.0.entry(index).or_insert(Some(Measure::default()));
            *sum = sum.zip(*more).map(|(a, b)| Measure {
                norms: a.norms + b.norms,
                residual: a.residual + b.residual,
                dense_bytes: a.dense_bytes + b.dense_bytes,
                sent_bytes: a.sent_bytes + b.sent_bytes,
                link_bytes: a.link_bytes + b.link_bytes,
            });
        }
    }

    /// Once the node's ranks have added theirs up. A parameter that was unused or not finite keeps
    /// its last figures.
    pub fn publish(
        self,
        Runtime { job, router, .. }: &Runtime,
        layers: &mut BTreeMap<usize, Layer>,
    ) {
        for (index, measure) in self.0 {
            // The host may not have been told that a parameter was unused.
            let is_news = |new: &Measure| new.norms.exact > 0.0 || !layers.contains_key(&index);
            let Some(measure) = measure.filter(is_news) else { continue };
            let (route, norms) = (router.hooks.route_of(job, index), measure.norms);
            let claims = route.map(|route| route.guest.claims).unwrap_or_default();
            let note =
                why_no_error(claims).or((norms.exact == 0.0).then_some("the exact mean was zero"));
            let layer = Layer {
                name: job.parameters[index].name().into(),
                hook: route.map_or("dense", |route| route.name()).into(),
                step: job.step(),
                error: note.is_none().then(|| norms.relative()),
                residual: (norms.exact > 0.0 && measure.residual > 0.0)
                    .then(|| SquaredNorms { error: measure.residual, ..norms }.relative()),
                dense_bytes: measure.dense_bytes as u64,
                sent_bytes: measure.sent_bytes.round() as u64,
                link_bytes: measure.link_bytes.round() as u64,
                note: note.map(Into::into),
            };
            layers.insert(index, layer);
        }
    }
}

/// With zeros where there is none.
fn sketch_residuals(
    Runtime { job, lanes, .. }: &mut Runtime,
    parameters: &[usize],
) -> Local<Vec<Vec<f64>>> {
    let slots = Vec::from_iter(parameters.iter().map(|&index| job.slot(index, RESIDUAL)));
    let buffers = Vec::from_iter(slots.iter().flatten().copied().map(Slot::buffer));
    let (lane, stream) = (lanes.lane_with_scratch()?, job.random_stream(RANDOM_KEY, false));
    // SAFETY: the slots are the job's own, and idle.
    let mut found = unsafe { lane.sketches(&buffers, LossScale::Value(1.0), stream) }?.into_iter();
    let sketches = parameters.iter().zip(slots).map(|(&index, slot)| {
        let zeros = || vec![0.0; sketch_len(job.parameters[index].numel())];
        slot.and_then(|_| found.next()).unwrap_or_else(zeros)
    });
    Ok(sketches.collect())
}

/// One for each active parameter.
fn sketch_bucket(rt: &mut Runtime, bucket: &Bucket) -> Local<Vec<Vec<f64>>> {
    let buffers = Vec::from_iter(bucket.only_active(bucket.buffers(&rt.job.parameters)));
    let stream = rt.job.random_stream(RANDOM_KEY, false);
    // SAFETY: the bucket is live, and no task has it.
    Ok(unsafe { rt.lanes.lane_with_scratch()?.sketches(&buffers, bucket.scale(), stream) }?)
}
