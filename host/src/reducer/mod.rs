//! One rank's end of gradient averaging.

mod between;
mod links;
mod load;
mod persist;
mod pipeline;
mod settings;
mod staging;
mod swap;
mod traffic;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use between::prefers_nodes;
pub use links::ForDevice;
pub use pipeline::{Locked, Pipeline, Prelude};
pub use settings::Settings;

use crate::agreement::{self, Cluster, Control, Location, verify};
use crate::backend::{self, Device};
use crate::checkpoint::Run;
use crate::executor::{Lane, Lanes};
use crate::limits::Usage;
use crate::route::load_hooks;
use crate::step::{Dispatcher, Group, Lookahead, Node, Savepoint, TraceCapture};
use crate::topology::Topology;
use crate::transport::SharedTransport;
use crate::{
    Between, Bucket, Claims, Config, DType, Error, Float, Kernels, Layer, Level, Parameter, Result,
    Stats, Transport,
};
use links::Links;
use staging::{Staged, Staging};
use traffic::TrafficWatch;

/// What is left of a step whose collectives have all been launched.
pub type RestOfStep = fn(&mut Reducer) -> Result<()>;

/// Averages one rank's gradients with the other ranks', through a hook.
///
/// Methods that return a [`Result`] are collective unless they say otherwise: all ranks call
/// them in the same order, and get the same error. Once a bucket has failed, or ranks have
/// fallen out of step, they all return that error.
pub struct Reducer {
    dispatcher: Dispatcher,
    /// To all ranks. A step's exchanges take the dispatcher's transports.
    world: SharedTransport,
    between: Between,
    /// The launcher's, if the job has left `between` to its first hook.
    unchosen_nodes: Option<Topology>,
    settings: Settings,
    run: Run,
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
        Self::join(Ok((config, parameters)), Box::new(transport), 0, &mut Ok, settings)
    }

    /// A rank that has no job takes part with its error. See [`Links::connect`] for the rest.
    pub(crate) fn join(
        job: Result<(&Config, &[Parameter])>,
        mut world: Box<dyn Transport>,
        lanes: usize,
        for_device: ForDevice,
        settings: Settings,
    ) -> Result<Self> {
        let place = job.clone().map(|(config, _)| (config.between, settings.location.clone()));
        let cluster = Cluster::gather(&mut *world, place)??;
        let unchosen_nodes = cluster.unchosen_nodes();
        let topology = Arc::new(match unchosen_nodes.clone().filter(|_| settings.prefers_nodes) {
            Some(nodes) => nodes,
            None => cluster.topology(&settings.logger)?,
        });
        let Links { world, control, data, node } =
            Links::connect(world, &topology, lanes, for_device)?;
        let ready = job.and_then(|(config, parameters)| {
            let loaded = load_hooks(config, settings.job(parameters, &topology))?;
            let lane = |transport| Ok(Lane::new(backend::open(&settings.backend)?, transport));
            Ok((loaded, data.into_iter().map(lane).collect::<Result<Vec<_>>>()?))
        });
        let manifest = ready.as_ref().map(|((.., manifest), _)| manifest.clone());
        verify(&mut **world.lock(), manifest.map_err(Error::clone))?;
        let ((hook, job, _), lanes) = ready?;
        let run = persist::start_run(&mut **world.lock(), settings.group, &job.parameters)?;
        let group = Group::new(Lanes::new(lanes), Control::new(control), hook.config.hold_bytes);
        let has_nodes = node.is_some() || matches!(settings.location, Location::Mesh { .. });
        let between =
            hook.config.between.unwrap_or(if has_nodes { Between::Nodes } else { Between::Ranks });
        let node = node.map(|transport| Node::new(transport, topology.owners(&job.parameters)));
        let mut reducer = Self {
            dispatcher: Dispatcher::new(job, hook, group, node),
            world,
            between,
            unchosen_nodes,
            settings,
            run,
            staging: Staging::default(),
            traffic: TrafficWatch::from_start(),
            warnings: Vec::new(),
        };
        reducer.agree_on_kernels()?;
        Ok(reducer)
    }

    /// Replaces a bucket's gradients with the hook's estimate of their mean over ranks.
    ///
    /// A step ends when every parameter has come, or when one comes again. If the hook fails
    /// before it has a result, the bucket keeps its gradients, or their mean over the node. If any rank's bucket holds
    /// infinity or NaN, it comes back non-finite on all.
    pub fn reduce(&mut self, bucket: Bucket) -> Result<()> {
        self.reduce_all([bucket])
    }

    /// The same for several buckets, usually all of a step's. They share one agreement, and their
    /// small messages travel together, so this takes far fewer round trips than a call for each.
    pub fn reduce_all<'a>(&mut self, buckets: impl IntoIterator<Item = Bucket<'a>>) -> Result<()> {
        let (buckets, started) = (buckets.into_iter().collect(), Instant::now());
        let outcome = self.reduce_or_refuse(Ok(buckets));
        self.note_wait(started.elapsed().as_secs_f64());
        outcome
    }

    /// Overwrites `values`, such as initial weights, with rank 0's.
    pub fn broadcast<T: Float>(&mut self, values: &mut [T]) -> Result<()> {
        self.barrier(&format!("a broadcast of {} {}", values.len(), T::DTYPE))?;
        let outcome = self.world.lock().broadcast(bytemuck::cast_slice_mut(values), 0);
        self.dispatcher.group.lanes.remember(outcome)
    }

    /// Waits for all ranks. A bad index in a hook is reported with a later bucket, so call
    /// this after the last one.
    pub fn synchronize(&mut self) -> Result<()> {
        self.dispatcher.check_idle()?;
        self.dispatcher.note_faults(true);
        self.barrier("no bucket to reduce")?;
        self.dispatcher.settle_state()
    }

    /// Says that the trainer has thrown the last step's result away, as after a spike in the loss.
    /// A spike that it left in the state is taken out. A non-finite step needs no call.
    pub fn discard_step(&mut self) -> Result<()> {
        self.barrier("a step to discard")?;
        self.dispatcher.discard_step()
    }

    /// Says that the trainer has multiplied the last step's result by `factor`, from 0 to 1. Call it
    /// after every step of a loop that clips, so that a spike which was clipped doesn't come out of
    /// the state later. It waits for no other rank.
    pub fn note_clipping(&mut self, factor: f64) -> Result<()> {
        self.dispatcher.note_clipping(factor)
    }

    pub(crate) fn savepoint(&mut self) -> Result<Savepoint> {
        self.dispatcher.savepoint()
    }

    pub(crate) fn roll_back(&mut self, to: &Savepoint, only: Option<&[usize]>) -> Result<()> {
        self.dispatcher.roll_back(to, only)
    }

    /// Sets the epoch, for schedules such as a warm-up. All ranks must do so at the same step.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.dispatcher.job.epoch = epoch;
    }

    /// Sets a named number that the hook can read.
    pub fn set_value(&mut self, name: &str, value: f64) {
        self.dispatcher.job.set_value(name, value);
    }

    /// What the hook promises under its options, or with rules what all hooks promise together.
    pub fn claims(&self) -> Claims {
        self.dispatcher.router.hooks.claims()
    }

    /// What this rank has done so far, the time before a loaded checkpoint included.
    pub fn stats(&self) -> Stats {
        let (job, totals) = (&self.dispatcher.job, self.dispatcher.stats());
        let recent = Some(Box::new(job.recent.of(&totals).with_compression(job.world_size)));
        Stats { metrics: job.metrics.clone(), recent, ..totals.with_compression(job.world_size) }
    }

    /// Each parameter's latest measurement, in the model's order. There are none at first, or
    /// after a swap or a load, until a step that [`Config::measure_every`] picks.
    pub fn layers(&self) -> Vec<Layer> {
        self.dispatcher.job.layers.values().cloned().collect()
    }

    /// A copy of one of a parameter's state slots, such as `residual`, in memory order.
    pub fn state(&mut self, parameter: &str, slot: &str) -> Option<Vec<f64>> {
        let _mode = crate::float_mode::standard();
        let Dispatcher { job, group, .. } = &mut self.dispatcher;
        let slot =
            job.slot(job.parameters.iter().position(|other| other.is_called(parameter))?, slot)?;
        let mut bytes = vec![0; slot.spec.bytes()];
        let _ = group.lanes.finish();
        // SAFETY: the slot is this reducer's own and has this size, and no plan is running.
        unsafe { group.lanes.at_home().next()?.backend.copy_out(slot.address(), &mut bytes) }
            .ok()?;
        Some(slot.spec.dtype.widen(&bytes))
    }

    /// Has rank 0 write all ranks' gradients from the next `steps` steps to a file for
    /// `gradhook run --replay`. They are unscaled, and travel uncompressed. If the reducer fails,
    /// loads a checkpoint or is dropped before the last, the file has the whole steps so far.
    pub fn record(&mut self, path: impl AsRef<Path>, steps: u64) -> Result<()> {
        let capture = match self.dispatcher.capture {
            Some(_) => {
                Err(Error::Usage("a trace is still being recorded; let it finish first".into()))
            }
            None => TraceCapture::new(&self.dispatcher.job, path.as_ref(), steps),
        };
        let capture = self.all_succeed(&format!("a recording of {steps} steps"), capture)?;
        self.dispatcher.capture = Some(capture);
        Ok(())
    }

    /// How close the hook has come to each limit.
    pub(crate) fn usage(&self) -> &Usage {
        self.dispatcher.router.hooks.routes[0].guest.usage()
    }

    /// The parameters whose gradients get momentum from a hook, or if none do, all that hooks see.
    pub(crate) fn governed(&self) -> Vec<usize> {
        self.dispatcher.router.hooks.governed(&self.dispatcher.job)
    }

    /// For a caller that knows when its trainer stands still.
    pub(crate) fn note_wait(&mut self, seconds: f64) {
        self.dispatcher.job.stats.wait_seconds += seconds;
    }

    /// For callers that learn the dtype from the first bucket. A rank that differs is caught there.
    pub(crate) fn set_dtype(&mut self, dtype: DType) {
        let model = &mut self.dispatcher.job.parameters;
        *model = model.iter().map(|parameter| parameter.clone().with_dtype(dtype)).collect();
    }

    /// Fails on all ranks if `own` has failed on any. The reducer goes on working.
    pub(crate) fn all_succeed<T>(&mut self, doing: &str, own: Result<T>) -> Result<T> {
        self.share(doing, own.as_ref().map(drop).map_err(Error::clone))?;
        own
    }

    /// Every rank's value, or their errors as one.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        doing: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        self.barrier(doing)?;
        let shared = agreement::share(&mut **self.world.lock(), own);
        self.dispatcher.group.lanes.remember(shared)?
    }

    /// Reduces gradients that lie one after another, in buckets that end once they have `bytes`.
    pub(crate) fn reduce_in_pieces(&mut self, whole: Result<Bucket>, bytes: usize) -> Result<()> {
        self.reduce_or_refuse(self.cut(whole, bytes))
    }

    /// The same, up to the last collective. If the rest would wait for the device, it is returned.
    pub(crate) fn launch_in_pieces(
        &mut self,
        whole: Result<Bucket<'static>>,
        bytes: usize,
    ) -> Result<Option<RestOfStep>> {
        let _mode = crate::float_mode::standard();
        // With all buckets at hand, a step that is measured reads them before its first launch.
        let staged = self.arrive_or_refuse(self.cut(whole, bytes), Dispatcher::enqueue)?;
        if staged.is_empty() && self.dispatcher.launch_before_checks()? {
            return Ok(Some(|reducer| reducer.deliver(false)));
        }
        self.deliver_staged(&staged).map(|()| None)
    }

    fn cut<'a>(&self, whole: Result<Bucket<'a>>, bytes: usize) -> Result<Vec<Bucket<'a>>> {
        let model = &self.dispatcher.job.parameters;
        whole.and_then(|whole| whole.check(model).map(|()| whole.cut(model, bytes)))
    }

    fn reduce_or_refuse(&mut self, buckets: Result<Vec<Bucket>>) -> Result<()> {
        let _mode = crate::float_mode::standard();
        let staged = self.arrive_or_refuse(buckets, Dispatcher::arrive)?;
        self.deliver_staged(&staged)
    }

    fn arrive_or_refuse(
        &mut self,
        buckets: Result<Vec<Bucket>>,
        arrive: unsafe fn(&mut Dispatcher, Bucket, bool, Lookahead) -> Result<()>,
    ) -> Result<Vec<Staged>> {
        self.dispatcher.check_idle()?;
        let ready = buckets.and_then(|mut buckets| {
            buckets.iter().try_for_each(|bucket| bucket.check(&self.dispatcher.job.parameters))?;
            let staged = match self.settings.backend.device {
                Device::Cpu => Vec::new(),
                _ => self.staging.copy_in(self.dispatcher.group.lane()?, &mut buckets)?,
            };
            Ok((buckets, staged))
        });
        let (buckets, staged) = ready.or_else(|error| self.dispatcher.refuse(error))?;

        let (mut cutter, lookahead) = (self.dispatcher.cutter(), Lookahead::of(&buckets));
        for bucket in buckets {
            let ends_group = cutter.ends_group(bucket.whole_bytes(&self.dispatcher.job.parameters));
            // SAFETY: the caller lends the gradients until their delivery. If it panics instead,
            // `check_idle` keeps them from being used.
            unsafe { arrive(&mut self.dispatcher, bucket, ends_group, lookahead) }?;
        }
        Ok(staged)
    }

    fn deliver_staged(&mut self, staged: &[Staged]) -> Result<()> {
        self.deliver(false)?;
        // SAFETY: as above.
        let copied = unsafe { staging::copy_out(self.dispatcher.group.lane()?, staged) };
        self.dispatcher.group.lanes.remember(copied)
    }

    fn deliver(&mut self, ends_step: bool) -> Result<()> {
        self.dispatcher.deliver(ends_step)?;
        self.pass_on_warnings();
        let Dispatcher { job, router, .. } = &self.dispatcher;
        // The step in which the host takes over may send its buckets twice.
        let has_failed = router.hooks.routes.iter().any(|route| route.has_fallen_back);
        if !has_failed && !job.steps.is_under_way {
            let warning = self.traffic.step_ended(&self.dispatcher.stats(), job, &router.hooks);
            warning.iter().for_each(|warning| (job.logger)(Level::Warning, warning));
        }
        Ok(())
    }

    fn barrier(&mut self, doing: &str) -> Result<()> {
        self.dispatcher.check_idle()?;
        let position = self.dispatcher.position(doing);
        self.dispatcher.barrier(&position).inspect_err(|_| self.dispatcher.capture = None)
    }

    /// Before a hook's first bucket, which may compute before ranks agree on anything else.
    fn agree_on_kernels(&mut self) -> Result<()> {
        let lanes = &mut self.dispatcher.group.lanes;
        let (own, mut all) = (lanes.stats().kernels, vec![0; self.world.world_size]);
        let gathered = self.world.lock().all_gather(&[own as u8], &mut all);
        lanes.remember(gathered)?;
        if all.contains(&(Kernels::Interpreted as u8)) {
            lanes.at_home().for_each(|lane| lane.backend.follow_peer_to_interpreter());
        }
        self.pass_on_warnings();
        Ok(())
    }

    /// Lanes have the same things to say, and the user hears each once.
    fn pass_on_warnings(&mut self) {
        let lanes = self.dispatcher.group.lanes.at_home();
        for warning in lanes.filter_map(|lane| lane.backend.take_warning()) {
            if !self.warnings.contains(&warning) {
                (self.settings.logger)(Level::Warning, &warning);
                self.warnings.push(warning);
            }
        }
    }
}
