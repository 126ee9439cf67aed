//! What the Python package needs beyond the public API. It is built with this crate, so nothing
//! here is stable. Where a function takes a `Result`, a rank joins in with its own error, and all
//! ranks get it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use crate::agreement::{Location, share};
use crate::agreement::{contrast, gather};
pub use crate::backend::{Allocator, Memory};
pub use crate::checkpoint::Tensor;
use crate::limits::Limit;
pub use crate::message::{Message, Pattern};
pub use crate::parameter::Shard;
pub use crate::reducer::{ForDevice, Locked, Pipeline, Prelude, RestOfStep, prefers_nodes};
pub use crate::step::Savepoint;
pub use crate::transport::{DeviceLink, Direct};
use crate::{
    Between, Bucket, Config, DType, Error, NcclTransport, Parameter, Reducer, Result, Settings,
    Snapshot, Transport,
};

/// What ranks must know of each other before they connect their GPUs.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Setup {
    /// Where gradients lie and how they travel, in words. Ranks that differ in this would wait for
    /// each other in different places.
    pub route: String,
    /// Streams must order two NCCL communicators. That takes calls, so all ranks do it or none.
    pub must_order: bool,
    /// The size at which the caller's usual buckets end. DDP gives all ranks those of rank 0.
    pub bucket_bytes: usize,
}

/// The setup that all ranks take. None if any is not ready, which [`join`] will tell of.
pub fn agree_on_setup(control: &mut dyn Transport, own: Option<Setup>) -> Result<Option<Setup>> {
    let Some(all) = gather(control, &own)?.into_iter().collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    if let Some(routes) = contrast(all.iter().map(|setup| setup.route.clone()), "") {
        return Err(Error::Mismatch(format!("{routes}; set all ranks up alike")));
    }
    let must_order = all.iter().any(|setup| setup.must_order);
    Ok(all.into_iter().next().map(|first| Setup { must_order, ..first }))
}

/// A reducer with so many lanes, whose transports it splits off `world`. With none, gradients
/// share the transport of the agreements.
pub fn join(
    job: Result<(&Config, &[Parameter])>,
    world: Box<dyn Transport>,
    lanes: usize,
    for_device: ForDevice,
    settings: Settings,
) -> Result<Reducer> {
    Reducer::join(job, world, lanes, for_device, settings)
}

/// Says where the rank is, and what [`prefers_nodes`] has answered.
pub fn locate(mut settings: Settings, location: Location, prefers_nodes: bool) -> Settings {
    settings.prefers_nodes = prefers_nodes;
    settings.at(location)
}

/// Why the host can't make NCCL communicators of its own, if it can't.
pub fn nccl_problem() -> Option<String> {
    crate::nccl::nccl_version().err().map(|error| error.to_string())
}

/// Makes a parameter one rank's part of a larger one.
pub fn shard_of(parameter: Parameter, shard: Shard) -> Parameter {
    parameter.with_shard(shard)
}

/// Says which part of a tensor-parallel layer it is, so that no other part's state is loaded.
pub fn tensor_part_of(mut parameter: Parameter, part: Option<String>) -> Parameter {
    parameter.tensor_part = part;
    parameter
}

/// Where the config has gradients compressed, if it says.
pub fn configured_between(config: &Config) -> Option<Between> {
    config.between
}

/// Reduces gradients that lie one after another, in buckets that end once they have `bytes`.
pub fn reduce_in_pieces(reducer: &mut Reducer, whole: Result<Bucket>, bytes: usize) -> Result<()> {
    reducer.reduce_in_pieces(whole, bytes)
}

/// The same, up to the last collective. Returns the rest of the step if that would wait for the GPU.
pub fn launch_in_pieces(
    reducer: &mut Reducer,
    whole: Result<Bucket<'static>>,
    bytes: usize,
) -> Result<Option<RestOfStep>> {
    reducer.launch_in_pieces(whole, bytes)
}

/// Keeps this thread's work on a GPU from invalidating a graph that another thread is capturing.
pub fn relax_capture_mode(gpu: usize) -> Result<()> {
    crate::backend::cuda::Context::get(gpu)?.relax_capture_mode()
}

/// A bucket that owns its lists.
///
/// # Safety
///
/// Its gradients must be live, and used by nothing else, until they are reduced.
pub unsafe fn detach(bucket: Bucket) -> Bucket<'static> {
    bucket.into_owned()
}

/// Whether `fact` is true on any rank.
pub fn holds_anywhere(reducer: &mut Reducer, doing: &str, fact: bool) -> Result<bool> {
    Ok(reducer.share(doing, Ok(fact))?.contains(&true))
}

/// Swaps the hook, unless `accept` refuses on any rank. It is asked if a new hook applies momentum,
/// and gets the parameters that this would be for.
pub fn swap(
    reducer: &mut Reducer,
    config_and_spread: Result<(&Config, Option<u64>)>,
    accept: impl FnOnce(&[usize]) -> Result<()>,
) -> Result<()> {
    reducer.swap_if(config_and_spread, accept)
}

/// The reducer's config, with some options set.
pub fn config_with(reducer: &Reducer, options: &[(String, crate::Value)]) -> Config {
    reducer.config_with(options.iter().map(|(name, value)| (&**name, value.clone())))
}

/// Whether the hook keeps anything from step to step on this rank.
pub fn has_state(reducer: &Reducer) -> bool {
    reducer.has_state()
}

/// A copy of this rank's state in main memory, between steps.
pub fn savepoint(reducer: &mut Reducer) -> Result<Savepoint> {
    reducer.savepoint()
}

/// Undoes the steps since, or `only` what they did to some parameters' state. It waits for no other
/// rank, and all must do it before their next step. No swap or load may have come between.
pub fn roll_back(reducer: &mut Reducer, to: &Savepoint, only: Option<&[usize]>) -> Result<()> {
    reducer.roll_back(to, only)
}

/// Whether a hook keeps a residual on this rank, and doesn't claim that it is small.
pub fn has_large_residual(reducer: &Reducer) -> bool {
    reducer.has_large_residual()
}

/// Whether the hook has asked for one of the trainer's values.
pub fn reads_values(reducer: &Reducer) -> bool {
    reducer.reads_values()
}

/// Restores snapshots.
pub fn restore(reducer: &mut Reducer, snapshots: Result<&[Snapshot]>) -> Result<()> {
    reducer.restore_from(snapshots)
}

/// Fails on all ranks if `own` has failed on any. The reducer goes on working.
pub fn all_succeed(reducer: &mut Reducer, doing: &str, own: Result<()>) -> Result<()> {
    reducer.all_succeed(doing, own)
}

/// Ends a recording as dropping the reducer would, for a rank that will reduce no more. It waits
/// for no thread or rank: if the reducer is in use, it does nothing and returns false.
pub fn finish_trace(pipeline: &Pipeline) -> bool {
    pipeline.finish_trace()
}

/// The indices of the parameters that get momentum from a hook, or if none do, of all that hooks see.
pub fn governed(reducer: &Reducer) -> Vec<usize> {
    reducer.governed()
}

/// Adds to the time that the trainer has stood still.
pub fn note_wait(reducer: &mut Reducer, seconds: f64) {
    reducer.note_wait(seconds);
}

/// Whether the config has any.
pub fn has_rules(config: &Config) -> bool {
    !config.rules.is_empty()
}

/// The config, with these rules in place of its own.
pub fn with_rules(mut config: Config, rules: Vec<crate::Rule>) -> Config {
    config.rules = rules;
    config
}

/// Gives all parameters this dtype, before the first bucket.
pub fn set_dtype(reducer: &mut Reducer, dtype: DType) {
    reducer.set_dtype(dtype);
}

/// The collective timeout, if the config sets one.
pub fn configured_timeout(config: &Config) -> Option<Duration> {
    config.limits.configured(Limit::TimeoutSeconds).map(Duration::from_secs_f64)
}

/// Has a bare hook keep the rules, exclusions, limits and checks of the one that it replaces. A config
/// file has its own.
pub fn in_place_of(old: &Config, new: Config) -> Config {
    old.clone().replaced_by(new)
}

/// A snapshot's header as JSON, and its tensors.
pub fn take_apart(snapshot: Snapshot) -> (String, BTreeMap<String, Tensor>) {
    snapshot.into_parts()
}

/// The reverse of [`take_apart`].
pub fn put_together(header: &str, tensors: BTreeMap<String, Tensor>) -> Result<Snapshot> {
    let _mode = crate::float_mode::standard();
    Snapshot::from_parts(header, tensors)
}

/// Puts all work on a stream of this GPU, and takes all its memory from `allocator`.
///
/// # Safety
///
/// `stream` must be a `CUstream` that outlives the reducer.
pub unsafe fn on_stream(
    settings: Settings,
    gpu: usize,
    stream: usize,
    allocator: Arc<dyn Allocator>,
) -> Settings {
    settings.device(crate::Device::Cuda(gpu)).borrow(stream, allocator)
}

/// [`NcclTransport::connect`], for a transport of any type, and a timeout that may change.
pub fn connect_nccl(
    host: Box<dyn Transport>,
    gpu: usize,
    timeout: Arc<Mutex<Duration>>,
) -> Result<NcclTransport> {
    NcclTransport::over(host, gpu, timeout)
}
