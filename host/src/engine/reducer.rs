//! One rank's end of gradient averaging.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Settings;
use super::journal::Journal;
use super::lineage::Membership;
use super::traffic::TrafficWatch;
use crate::backend::{self, Arena};
use crate::checkpoint::Run;
use crate::comm::{self, Among, Cluster, Comm, ForDevice, Location, gather, verify};
use crate::executor::{Lane, Lanes};
use crate::guards::capture::TraceCapture;
use crate::guards::{Guards, faults, spikes};
use crate::limits::Usage;
use crate::route::{Router, load_hooks};
use crate::runtime::Runtime;
use crate::step::Step;
use crate::topology::Topology;
use crate::{
    Between, Bucket, Claims, Config, DType, Error, Float, Kernels, Layer, Level, Parameter, Result,
    Stats, Transport,
};

/// Averages one rank's gradients with the other ranks', through a hook.
///
/// Methods that return a [`Result`] are collective unless they say otherwise: all ranks call
/// them in the same order, and get the same error. Once a bucket has failed, or ranks have
/// fallen out of step, they all return that error until they [`rejoin`](Self::rejoin).
pub struct Reducer {
    pub(super) rt: Runtime,
    pub(super) guards: Guards,
    pub(super) step: Option<Step>,
    pub(super) between: Between,
    /// The launcher's, if the job has left `between` to its first hook.
    pub(super) unchosen_nodes: Option<Topology>,
    pub(super) settings: Settings,
    pub(super) run: Run,
    /// For buckets in main memory, if the reducer is on a GPU.
    pub(super) staging: Arena,
    pub(super) traffic: TrafficWatch,
    /// The parameters as they were given, before any [`Self::set_dtype`].
    pub(super) declared: Arc<[Parameter]>,
    /// How many lanes have a transport of their own.
    pub(super) split_lanes: usize,
    pub(super) journal: Journal,
    pub(super) membership: Membership,
    /// It has left its group, and holds no part of a step.
    pub(super) is_put_back: bool,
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

    /// A rank that has no job takes part with its error. Each of the `lanes` gets a transport
    /// that is split off `world`. With none, gradients share the transport of the agreements.
    #[doc(hidden)]
    pub fn join(
        job: Result<(&Config, &[Parameter])>,
        mut world: Box<dyn Transport>,
        lanes: usize,
        for_device: ForDevice,
        settings: Settings,
    ) -> Result<Self> {
        let place = job.clone().map(|(config, _)| (config.between, settings.location.clone()));
        let cluster = Cluster::gather(&mut *world, place)??;
        let unchosen_nodes = cluster.unchosen_nodes();
        let topology = Arc::new(settings.topology(&cluster, settings.is_elastic)?);
        let (comm, split_lanes) = (Comm::connect(world, &topology, lanes, for_device)?, lanes);
        let ready = job.and_then(|(config, parameters)| {
            let loaded = load_hooks(config, settings.job(parameters, &topology))?;
            let lane = |transport| Ok(Lane::new(backend::open(&settings.backend)?, transport));
            Ok((loaded, comm.data.iter().cloned().map(lane).collect::<Result<Vec<_>>>()?))
        });
        let manifest = ready.as_ref().map(|((.., manifest), _)| manifest.clone());
        verify(&mut **comm.world.lock(), manifest.map_err(Error::clone))??;
        let ((hooks, job, _), lanes) = ready?;
        // Rank 0's numbers count.
        let (run, group) = gather(&mut **comm.world.lock(), &(Run::draw(), settings.group))?[0];
        let has_nodes = comm.has_node() || matches!(settings.location, Location::Mesh { .. });
        let by_default = if has_nodes { Between::Nodes } else { Between::Ranks };
        let mut reducer = Self {
            between: hooks.config.between.unwrap_or(by_default),
            run: Run::new(run, group, &job.parameters),
            declared: job.parameters.clone(),
            rt: Runtime { job, router: Router::new(hooks), lanes: Lanes::new(lanes), comm },
            guards: Guards::default(),
            step: None,
            unchosen_nodes,
            settings,
            staging: Arena::default(),
            traffic: TrafficWatch::from_start(),
            split_lanes,
            journal: Journal::default(),
            membership: Membership::new(run),
            is_put_back: false,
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
        self.check_idle()?;
        let (buckets, started) = (buckets.into_iter().collect(), Instant::now());
        let outcome = self.reduce_or_refuse(Ok(buckets), false).map(drop);
        self.note_wait(started.elapsed().as_secs_f64());
        Ok(outcome?)
    }

    /// Overwrites `values`, such as initial weights, with rank 0's.
    pub fn broadcast<T: Float>(&mut self, values: &mut [T]) -> Result<()> {
        self.broadcast_from(0, values)
    }

    /// The same with another rank's, such as the source's after a [`rejoin`](Self::rejoin).
    pub fn broadcast_from<T: Float>(&mut self, root: usize, values: &mut [T]) -> Result<()> {
        let from = if root == 0 { String::new() } else { format!(" from rank {root}") };
        self.barrier(&format!("a broadcast of {} {}{from}", values.len(), T::DTYPE))?;
        let size = self.rt.comm.world.world_size;
        if root >= size {
            return Err(Error::Usage(format!("the root must be under {size}, and is {root}")));
        }
        let outcome = self.rt.comm.world.lock().broadcast(bytemuck::cast_slice_mut(values), root);
        Ok(self.rt.comm.or_abort(outcome)?)
    }

    /// Waits for all ranks. A bad index in a hook is reported with a later bucket, so call
    /// this after the last one.
    pub fn synchronize(&mut self) -> Result<()> {
        self.check_idle()?;
        faults::collect(&mut self.rt, true);
        self.barrier("no bucket to reduce")?;
        Ok(spikes::settle(&mut self.rt, &mut self.guards.norm_schedule)?)
    }

    /// Says that the trainer has thrown the last step's result away, as after a spike in the loss.
    /// A spike that it left in the state is taken out. A non-finite step needs no call.
    pub fn discard_step(&mut self) -> Result<()> {
        self.barrier("a step to discard")?;
        self.end_step()?;
        (self.rt.comm.facts.suspects_state, self.guards.norm_schedule.spike_halvings) = (true, 0);
        Ok(spikes::settle(&mut self.rt, &mut self.guards.norm_schedule)?)
    }

    /// Says that the trainer has multiplied the last step's result by `factor`, from 0 to 1. Call it
    /// after every step of a loop that clips, so that a spike which was clipped doesn't come out of
    /// the state later. It waits for no other rank.
    pub fn note_clipping(&mut self, factor: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&factor) {
            return Err(Error::Usage(format!(
                "the factor of clipping is what the gradients were multiplied by, from 0 to 1, and is {factor}"
            )));
        }
        let (comm, schedule) = (&mut self.rt.comm, &mut self.guards.norm_schedule);
        comm.suspect_state(!comm.is_stateless && (factor == 0.0 || schedule.note_clipping(factor)));
        Ok(())
    }

    /// Sets the epoch, for schedules such as a warm-up. All ranks must do so at the same step.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.rt.job.epoch = epoch;
    }

    /// Sets a named number that the hook can read. A name that starts with `gradhook/` replaces one of
    /// the host's timings when those are next published, and rank 0's number counts.
    pub fn set_value(&mut self, name: &str, value: f64) {
        self.rt.job.set_value(name, value);
    }

    /// What the hook promises under its options, or with rules what all hooks promise together.
    pub fn claims(&self) -> Claims {
        self.rt.router.hooks.claims()
    }

    /// What this rank has done so far, the time before a loaded checkpoint included.
    pub fn stats(&self) -> Stats {
        let (job, totals) = (&self.rt.job, self.rt.stats());
        let recent = Some(Box::new(job.recent.of(&totals).with_compression(job.world_size)));
        Stats { metrics: job.metrics.clone(), recent, ..totals.with_compression(job.world_size) }
    }

    /// Each parameter's latest measurement, in the model's order. There are none at first, or
    /// after a swap or a load, until a step that [`Config::measure_every`] picks.
    pub fn layers(&self) -> Vec<Layer> {
        self.guards.layers.values().cloned().collect()
    }

    /// A copy of one of a parameter's state slots, such as `residual`, in memory order.
    pub fn state(&mut self, parameter: &str, slot: &str) -> Option<Vec<f64>> {
        let _mode = crate::float_mode::standard();
        let Runtime { job, lanes, comm, .. } = &mut self.rt;
        let slot =
            job.slot(job.parameters.iter().position(|other| other.is_called(parameter))?, slot)?;
        let mut bytes = vec![0; slot.spec.bytes()];
        let _ = comm.agree(Among::Peers, lanes.join());
        // SAFETY: the slot is this reducer's own and has this size, and no plan is running.
        unsafe { lanes.idle().next()?.backend.copy_out(slot.address(), &mut bytes) }.ok()?;
        Some(slot.spec.dtype.widen(&bytes))
    }

    /// Has rank 0 write all ranks' gradients from the next `steps` steps to a file for
    /// `gradhook run --replay`. They are unscaled, and travel uncompressed. If the reducer fails,
    /// loads a checkpoint or is dropped before the last, the file has the whole steps so far.
    pub fn record(&mut self, path: impl AsRef<Path>, steps: u64) -> Result<()> {
        let capture = match self.guards.capture {
            Some(_) => {
                Err(Error::Usage("a trace is still being recorded; let it finish first".into()))
            }
            None => TraceCapture::new(&self.rt.job, path.as_ref(), steps),
        };
        let capture = self.all_succeed(&format!("a recording of {steps} steps"), capture)?;
        self.guards.capture = Some(capture);
        Ok(())
    }

    /// How close the hook has come to each limit.
    pub(crate) fn usage(&self) -> &Usage {
        self.rt.router.hooks.routes[0].guest.usage()
    }

    /// The parameters whose gradients get momentum from a hook, or if none do, all that hooks see.
    #[doc(hidden)]
    pub fn momentum_parameters(&self) -> Vec<usize> {
        self.rt.router.hooks.momentum_parameters(&self.rt.job)
    }

    /// For a caller that knows when its trainer stands still.
    #[doc(hidden)]
    pub fn note_wait(&mut self, seconds: f64) {
        self.rt.job.stats.wait_seconds += seconds;
    }

    /// For callers that learn the dtype from the first bucket. A rank that differs is caught there.
    #[doc(hidden)]
    pub fn set_dtype(&mut self, dtype: DType) {
        let model = &mut self.rt.job.parameters;
        *model = model.iter().map(|parameter| parameter.clone().with_dtype(dtype)).collect();
    }

    /// Fails on all ranks if `own` has failed on any. The reducer goes on working.
    #[doc(hidden)]
    pub fn all_succeed<T>(&mut self, doing: &str, own: Result<T>) -> Result<T> {
        self.share(doing, own.as_ref().map(drop).map_err(Error::clone))?;
        own
    }

    /// Every rank's value, or their errors as one.
    #[doc(hidden)]
    pub fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        doing: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        self.barrier(doing)?;
        let shared = comm::share(&mut **self.rt.comm.world.lock(), own);
        self.rt.comm.or_abort(shared)?
    }

    /// Fails if the job has, or if some bucket has not been delivered.
    pub(super) fn check_idle(&self) -> Result<()> {
        self.rt.comm.check()?;
        self.step.as_ref().map_or(Ok(()), |_| Err(in_mid_step()))
    }

    fn barrier(&mut self, doing: &str) -> Result<()> {
        self.check_idle()?;
        Ok(self.rt.barrier(doing).inspect_err(|_| self.guards.capture = None)?)
    }

    /// Before a hook's first bucket, which may compute before ranks agree on anything else.
    pub(super) fn agree_on_kernels(&mut self) -> Result<()> {
        let Runtime { lanes, comm, .. } = &mut self.rt;
        let all = gather(&mut **comm.world.lock(), &lanes.stats().kernels);
        if comm.or_abort(all)?.contains(&Kernels::Interpreted) {
            lanes.idle().for_each(|lane| lane.backend.follow_peer_to_interpreter());
        }
        self.pass_on_warnings();
        Ok(())
    }

    /// Lanes have the same things to say, and the user hears each once.
    pub(super) fn pass_on_warnings(&mut self) {
        let warnings = self.rt.lanes.idle().filter_map(|lane| lane.backend.take_warning());
        Vec::from_iter(warnings).into_iter().for_each(|warning| self.warn_once(warning));
    }

    pub(super) fn warn_once(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            (self.settings.logger)(Level::Warning, &warning);
            self.warnings.push(warning);
        }
    }
}

pub(super) fn in_mid_step() -> Error {
    Error::Usage("a step is under way, or was interrupted; call this between steps".into())
}
