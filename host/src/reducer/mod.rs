//! One rank's end of gradient averaging.

mod agreed;
mod bucket;
mod director;
mod handover;
mod lanes;
mod overlap;
mod persist;
mod recording;
mod settings;
mod setup;
mod staging;
mod steps;
mod swap;
mod traffic;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use bucket::{Bucket, bucket_ranges};
pub use overlap::Overlapped;
pub use settings::Settings;

use crate::agreement::{Lane, verify};
use crate::backend::{self, Device};
use crate::limits::Usage;
use crate::{
    Claims, Config, DType, Error, Float, Kernels, Level, Parameter, Result, Stats, Transport,
};
use agreed::Agreed;
use director::Director;
use lanes::Lanes;
use staging::Staging;
use traffic::TrafficWatch;

/// Averages one rank's gradients with the other ranks', through a hook.
///
/// Methods that return a [`Result`] are collective unless they say otherwise: all ranks call
/// them in the same order, and get the same error. Once a bucket has failed, or ranks have
/// fallen out of step, they all return that error.
pub struct Reducer {
    director: Director,
    lanes: Lanes,
    settings: Settings,
    staging: Staging,
    traffic: TrafficWatch,
    warnings: Vec<String>,
}

impl Reducer {
    /// Loads the hook, and checks that all ranks have the same parameters, hook and options.
    pub fn new(
        config: &Config,
        parameters: &[Parameter],
        transport: impl Transport + 'static,
        settings: Settings,
    ) -> Result<Self> {
        Self::join(Ok((config, parameters)), Box::new(transport), Vec::new(), settings)
    }

    /// With a lane for each transport. A rank that has no job takes part with its error.
    pub(crate) fn join(
        job: Result<(&Config, &[Parameter])>,
        mut transport: Box<dyn Transport>,
        more: Vec<Box<dyn Transport>>,
        settings: Settings,
    ) -> Result<Self> {
        let ready = job.and_then(|(config, parameters)| {
            let backends = (0..=more.len()).map(|_| backend::open(&settings.backend));
            let loaded = setup::load_hook(config, parameters, &*transport, &settings)?;
            Ok((loaded, backends.collect::<Result<Vec<_>>>()?))
        });
        let manifest = ready.as_ref().map(|((_, manifest), _)| manifest.clone());
        verify(&mut *transport, manifest.map_err(Error::clone))?;
        let ((hook, _), backends) = ready?;
        let lanes = backends.into_iter().zip([transport].into_iter().chain(more));
        let mut reducer = Self {
            director: Director::new(hook),
            lanes: Lanes::new(lanes.map(|(backend, transport)| Lane::new(backend, transport))),
            settings,
            staging: Staging::default(),
            traffic: TrafficWatch::from_start(),
            warnings: Vec::new(),
        };
        reducer.agree_on_kernels()?;
        Ok(reducer)
    }

    /// Before a hook's first bucket, which may compute before ranks agree on anything else.
    fn agree_on_kernels(&mut self) -> Result<()> {
        let lane = self.lanes.first()?;
        let (own, mut all) = (lane.backend.kernels(), vec![0; lane.transport.world_size()]);
        let gathered = lane.transport.all_gather(&[own as u8], &mut all);
        self.lanes.remember(gathered)?;
        if all.contains(&(Kernels::Interpreted as u8)) {
            self.lanes.at_home().for_each(|lane| lane.backend.follow_peer_to_interpreter());
        }
        self.pass_on_warnings();
        Ok(())
    }

    /// Lanes have the same things to say, and the user hears each once.
    fn pass_on_warnings(&mut self) {
        for warning in self.lanes.at_home().filter_map(|lane| lane.backend.take_warning()) {
            if !self.warnings.contains(&warning) {
                (self.settings.logger)(Level::Warning, &warning);
                self.warnings.push(warning);
            }
        }
    }

    /// Replaces a bucket's gradients with the hook's estimate of their mean over ranks.
    ///
    /// A step ends when every parameter has come, or when one comes again. If the hook fails
    /// before it has a result, the bucket keeps its gradients. If any rank's bucket holds
    /// infinity or NaN, it comes back non-finite on all.
    pub fn reduce(&mut self, bucket: Bucket) -> Result<()> {
        if bucket.is_on_device || self.settings.backend.device == Device::Cpu {
            self.reduce_in_place(Ok(&bucket))
        } else {
            self.reduce_staged(bucket)
        }
    }

    /// Overwrites `values`, such as initial weights, with rank 0's.
    pub fn broadcast<T: Float>(&mut self, values: &mut [T]) -> Result<()> {
        self.meet(0, &format!("a broadcast of {} {}", values.len(), T::DTYPE))?;
        let outcome = self.lanes.first()?.transport.broadcast(bytemuck::cast_slice_mut(values), 0);
        self.lanes.remember(outcome)
    }

    /// Waits for all ranks. A bad index in a hook is reported with the next bucket, so call
    /// this after the last one.
    pub fn synchronize(&mut self) -> Result<()> {
        (0..self.lanes.count()).try_for_each(|lane| self.meet(lane, "no bucket to reduce"))
    }

    /// Sets the epoch, for schedules such as DGC's warm-up. All ranks must do so at the same step.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.director.job_mut().epoch = epoch;
    }

    /// Sets a named number that the hook can read.
    pub fn set_value(&mut self, name: &str, value: f64) {
        self.director.job_mut().values.insert(name.into(), value);
    }

    /// What the hook promises under its options.
    pub fn claims(&self) -> Claims {
        self.director.hook.guest.claims
    }

    /// What this rank has done so far, the time before a loaded checkpoint included.
    pub fn stats(&self) -> Stats {
        let metrics = self.director.job().metrics.clone();
        Stats { steps: self.director.steps.completed, metrics, ..self.lanes.stats() }
    }

    /// A copy of one of a parameter's state slots, such as `residual`, in memory order.
    pub fn state(&mut self, parameter: &str, slot: &str) -> Option<Vec<f64>> {
        let job = self.director.job();
        let slot =
            job.slot(job.parameters.iter().position(|other| other.name() == parameter)?, slot)?;
        let mut bytes = vec![0; slot.form.bytes()];
        // SAFETY: the slot is this reducer's own and has this size, and no plan is running.
        unsafe { self.lanes.at_home().next()?.backend.copy_out(slot.address(), &mut bytes) }
            .ok()?;
        Some(slot.form.dtype.widen(&bytes))
    }

    /// How close the hook has come to each limit.
    pub(crate) fn usage(&self) -> &Usage {
        self.director.hook.guest.usage()
    }

    pub(crate) fn visible(&self) -> &[usize] {
        &self.director.job().visible
    }

    /// Ends a step that some parameters had no part in.
    pub(crate) fn end_step(&mut self) {
        self.director.leave(true);
    }

    /// For callers that learn the dtype from the first bucket. A rank that differs is caught there.
    pub(crate) fn set_dtype(&mut self, dtype: DType) {
        let model = &mut self.director.job_mut().parameters;
        *model = model.iter().map(|parameter| parameter.clone().with_dtype(dtype)).collect();
    }

    /// Fails on all ranks if `own` has failed on any. The reducer goes on working.
    pub(crate) fn all_succeed<T>(&mut self, doing: &str, own: Result<T>) -> Result<T> {
        self.share(doing, own.as_ref().map(drop).map_err(Error::clone))?;
        own
    }

    fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        doing: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        self.meet(0, doing)?;
        let shared = self.lanes.first()?.share(own);
        self.lanes.remember(shared)?
    }

    fn meet(&mut self, lane: usize, doing: &str) -> Result<()> {
        let place = self.director.place(doing);
        let lane = self.lanes.get(lane)?;
        let met = lane.backend.wait(&mut *lane.transport).and_then(|()| lane.meet(&place));
        self.lanes.remember(met)
    }

    fn reduce_in_place(&mut self, bucket: Result<&Bucket, &Error>) -> Result<()> {
        let (mut lane, agreed) = self.start(0, bucket)?;
        // SAFETY: `bucket` still borrows the gradients, and this lane made the plan.
        let outcome = unsafe { agreed.run(&mut lane) };
        self.finish(0, lane, outcome)
    }

    /// Takes a lane out, for the caller to run the plan on and give to `finish`.
    fn start(&mut self, index: usize, bucket: Result<&Bucket, &Error>) -> Result<(Lane, Agreed)> {
        let model = &self.director.job().parameters;
        let bucket = match bucket
            .map_err(Error::clone)
            .and_then(|bucket| bucket.check(model).map(|()| bucket))
        {
            Ok(bucket) => bucket,
            Err(error) => {
                let lane = self.lanes.get(index)?;
                let error = lane.refuse(&self.director.place("a refused bucket"), error);
                return if lane.all_refused() {
                    Err(error)
                } else {
                    self.lanes.remember(Err(error))
                };
            }
        };
        match self.director.prepare(self.lanes.take(index)?, bucket) {
            (lane, Ok(agreed)) => Ok((lane, agreed)),
            (lane, Err(error)) => {
                self.lanes.put_back(index, lane);
                self.lanes.remember(Err(error))
            }
        }
    }

    fn finish(&mut self, index: usize, lane: Lane, outcome: Result<()>) -> Result<()> {
        self.lanes.put_back(index, lane);
        self.lanes.remember(outcome)?;
        self.pass_on_warnings();
        // The step in which the host takes over may send the bucket twice.
        let is_hooks_traffic = !self.director.has_fallen_back;
        if is_hooks_traffic && self.lanes.are_all_home() && !self.director.steps.is_under_way {
            let (job, hook) = (self.director.job(), &self.director.hook.identity.name);
            if let Some(warning) =
                self.traffic.step_ended(&self.lanes.stats(), hook, job.world_size)
            {
                (job.logger)(Level::Warning, &warning);
            }
        }
        Ok(())
    }
}
