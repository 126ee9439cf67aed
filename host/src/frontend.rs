//! What the Python package needs beyond the public API. It is built with this crate, so nothing
//! here is stable. Where a function takes a `Result`, a rank joins in with its own error, and all
//! ranks get it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use crate::backend::{Allocator, Memory};
pub use crate::checkpoint::Tensor;
use crate::limits::Limit;
pub use crate::plan::{Message, Pattern};
pub use crate::reducer::Overlapped;
pub use crate::transport::{DeviceLink, Direct};
use crate::{
    Claims, Config, DType, NcclTransport, Parameter, Reducer, Result, Settings, Snapshot, Transport,
};

/// A reducer with a lane for `transport`, and one for each of `more`.
pub fn join(
    job: Result<(&Config, &[Parameter])>,
    transport: Box<dyn Transport>,
    more: Vec<Box<dyn Transport>>,
    settings: Settings,
) -> Result<Reducer> {
    Reducer::join(job, transport, more, settings)
}

/// Swaps the hook, unless `accept` refuses its claims on any rank.
pub fn swap(
    reducer: &mut Reducer,
    config: Result<&Config>,
    accept: impl FnOnce(Claims) -> Result<()>,
) -> Result<()> {
    reducer.swap_if(config, accept)
}

/// Restores snapshots.
pub fn restore(reducer: &mut Reducer, snapshots: Result<&[Snapshot]>) -> Result<()> {
    reducer.restore_from(snapshots)
}

/// Fails on all ranks if `own` has failed on any. The reducer goes on working.
pub fn all_succeed(reducer: &mut Reducer, doing: &str, own: Result<()>) -> Result<()> {
    reducer.all_succeed(doing, own)
}

/// Ends the step, if some parameters have not come.
pub fn end_step(reducer: &mut Reducer) {
    reducer.end_step();
}

/// The indices of the parameters that the hook sees.
pub fn visible(reducer: &Reducer) -> Vec<usize> {
    reducer.visible().to_vec()
}

/// Gives all parameters this dtype, before the first bucket.
pub fn set_dtype(reducer: &mut Reducer, dtype: DType) {
    reducer.set_dtype(dtype);
}

/// The collective timeout, if the config sets one.
pub fn configured_timeout(config: &Config) -> Option<Duration> {
    config.limits.configured(Limit::TimeoutSeconds).map(Duration::from_secs_f64)
}

/// Has a bare hook keep the exclusions, limits and checks of the one that it replaces. A config
/// file has its own.
pub fn in_place_of(old: &Config, new: Config) -> Config {
    old.clone().without_options().with_hook_of(new)
}

/// A snapshot's header as JSON, and its tensors.
pub fn take_apart(snapshot: Snapshot) -> (String, BTreeMap<String, Tensor>) {
    snapshot.into_parts()
}

/// The reverse of [`take_apart`].
pub fn put_together(header: &str, tensors: BTreeMap<String, Tensor>) -> Result<Snapshot> {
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

/// [`NcclTransport::connect`], for a transport of any type.
pub fn connect_nccl(
    host: Box<dyn Transport>,
    gpu: usize,
    timeout: Duration,
) -> Result<NcclTransport> {
    NcclTransport::over(host, gpu, timeout)
}
