//! One rank's end of gradient averaging.

mod bucket;
mod director;
mod settings;
mod setup;
mod steps;

pub use bucket::{Bucket, bucket_ranges};
pub use settings::Settings;

use crate::agreement::{Lane, verify};

use crate::limits::Meter;
use crate::plan::Recorder;
use crate::{Claims, Config, Error, Float, Parameter, Result, Stats, Transport};
use director::{Agreed, Director};

/// Averages one rank's gradients with the other ranks', through a hook.
///
/// Methods that return a [`Result`] are collective: all ranks call them in the same order, and
/// get the same error. After one has failed, they all return that error.
pub struct Reducer {
    director: Director,
    /// None only while the director has it.
    lane: Option<Lane>,
    failure: Option<Error>,
}

impl Reducer {
    /// Loads the hook, and checks that all ranks have the same parameters, hook and options.
    pub fn new(
        config: &Config,
        parameters: &[Parameter],
        mut transport: impl Transport + 'static,
        settings: Settings,
    ) -> Result<Self> {
        let ready = setup::start_guest(config, parameters, &transport, &settings).and_then(
            |(guest, manifest)| Ok((guest, manifest, crate::backend::open(&settings.backend)?)),
        );
        verify(
            &mut transport,
            ready.as_ref().map(|(_, manifest, _)| manifest.clone()).map_err(Error::clone),
        )?;
        let (guest, _, backend) = ready?;
        let lane = Lane::new(backend, Box::new(transport));
        Ok(Self { director: Director::new(guest, config), lane: Some(lane), failure: None })
    }

    /// Replaces a bucket's gradients with the hook's estimate of their mean over ranks.
    ///
    /// A step ends when every parameter has come, or when one comes again. If the hook fails,
    /// the bucket keeps its gradients. If any rank's bucket holds infinity or NaN, it comes
    /// back non-finite on all.
    pub fn reduce(&mut self, bucket: Bucket) -> Result<()> {
        self.lane()?;
        let lane = self.lane.take().ok_or_else(interrupted)?;
        let (lane, agreed) = self.director.prepare(lane, &bucket);
        let lane = self.lane.insert(lane);
        // SAFETY: `bucket` still borrows the gradients, and the state is this reducer's own.
        let outcome =
            agreed.and_then(|Agreed { plan, buffers }| unsafe { lane.run(&plan, &buffers) });
        self.remember(outcome)
    }

    /// Overwrites `values`, such as initial weights, with rank 0's.
    pub fn broadcast<T: Float>(&mut self, values: &mut [T]) -> Result<()> {
        let mut place = self.director.place();
        place.bucket = format!("a broadcast of {} {}", values.len(), T::DTYPE);
        place.layout = xxhash_rust::xxh3::xxh3_64(place.bucket.as_bytes());
        let lane = self.lane()?;
        let outcome = lane
            .meet(&place)
            .and_then(|()| lane.transport.broadcast(bytemuck::cast_slice_mut(values), 0));
        self.remember(outcome)
    }

    /// Waits for all ranks. A bad index in a hook is reported with the next bucket, so call
    /// this after the last one.
    pub fn synchronize(&mut self) -> Result<()> {
        let place = self.director.place();
        let outcome = self.lane()?.meet(&place);
        self.remember(outcome)
    }

    /// Sets the epoch, for schedules such as DGC's warm-up. All ranks must do so at the same step.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.director.guest.job_mut().epoch = epoch;
    }

    /// Sets a named number that the hook can read.
    pub fn set_value(&mut self, name: &str, value: f64) {
        self.director.guest.job_mut().values.insert(name.into(), value);
    }

    /// What the hook promises under its options.
    pub fn claims(&self) -> Claims {
        self.director.guest.claims
    }

    /// What this rank has done so far.
    pub fn stats(&self) -> Stats {
        let totals = self.lane.as_ref().map(|lane| lane.stats.clone()).unwrap_or_default();
        Stats {
            steps: self.director.steps.completed,
            metrics: self.director.guest.job().metrics.clone(),
            ..totals
        }
    }

    /// A copy of one of a parameter's state slots, such as `residual`, in memory order.
    pub fn state(&mut self, parameter: &str, slot: &str) -> Option<Vec<f64>> {
        let job = self.director.guest.job();
        let slot =
            job.slot(job.parameters.iter().position(|other| other.name() == parameter)?, slot)?;
        let backend = &mut self.lane.as_mut()?.backend;
        let mut recorder = Recorder::new(Meter::unlimited(), 0);
        let id = recorder.attach(slot.buffer());
        let mut values = Vec::new();
        // SAFETY: the slot is this reducer's own, and no plan is running.
        unsafe { backend.read(&[recorder.buffers.whole(id)], &recorder.buffers, &mut values) }
            .ok()?;
        Some(values)
    }

    fn lane(&mut self) -> Result<&mut Lane> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => self.lane.as_mut().ok_or_else(interrupted),
        }
    }

    fn remember(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| self.failure = Some(error.clone()))
    }
}

fn interrupted() -> Error {
    Error::Usage("a panic interrupted this reducer; make a new one".into())
}
