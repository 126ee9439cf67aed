//! An NCCL communicator that the host owns.

mod api;
mod communicator;
mod link;
#[cfg(test)]
mod tests;
mod watchdog;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::backend::cuda::Context;
use crate::comm::share;
use crate::transport::{DeviceLink, Transport};
use crate::{DType, Error, Operator, Result};
use api::{Api, UniqueId};
use communicator::Communicator;
use link::NcclLink;

pub use api::nccl_version;

/// Exchanges GPU memory through NCCL, and main memory through another transport.
///
/// Agreement takes the other transport, so it never waits behind a GPU's queue. A collective that
/// outlasts the timeout is aborted even if nothing waits for it, and every later call fails.
pub struct NcclTransport {
    link: NcclLink,
    host: Box<dyn Transport>,
    gpu: usize,
    timeout: Arc<Mutex<Duration>>,
}

impl NcclTransport {
    /// Connects the ranks of `host`, which all call this, each with the ordinal of a GPU of its
    /// own. They all get the same error if any has no driver, no NCCL or no such GPU.
    pub fn connect(host: impl Transport + 'static, gpu: usize, timeout: Duration) -> Result<Self> {
        Self::over(Box::new(host), gpu, Arc::new(timeout.into()))
    }

    /// The same for a transport of any type, and a timeout that may change.
    #[doc(hidden)]
    pub fn over(
        mut host: Box<dyn Transport>,
        gpu: usize,
        timeout: Arc<Mutex<Duration>>,
    ) -> Result<Self> {
        let (rank, size) = (host.rank(), host.world_size());

        // A rank that can't go on must say so first, or the others would wait inside NCCL.
        let ready = Context::get(gpu).and_then(|context| Ok((context, Api::get()?)));
        let id = ready.as_ref().map_err(Error::clone).and_then(|(_, api)| match rank {
            0 => api.unique_id().map(|id| id.0.to_vec()),
            _ => Ok(Vec::new()),
        });
        let id = share(&mut *host, id)??.swap_remove(0);
        let (context, api) = ready?;

        let joined = UniqueId::parse(&id)
            .and_then(|id| Communicator::join(api, context, id, rank, size, timeout.clone()))
            .and_then(NcclLink::new);
        share(&mut *host, joined.as_ref().map(drop).map_err(Error::clone))??;
        Ok(Self { link: joined?, host, gpu, timeout })
    }

    /// A peer that has gone will not finish what is enqueued either.
    fn on_host(&mut self, call: impl FnOnce(&mut dyn Transport) -> Result<()>) -> Result<()> {
        self.link.communicator.check()?;
        call(&mut *self.host).map_err(|error| match error {
            Error::Transport(_) => self.link.communicator.fail(error),
            refusal => refusal,
        })
    }
}

impl Transport for NcclTransport {
    fn rank(&self) -> usize {
        self.host.rank()
    }

    fn world_size(&self) -> usize {
        self.host.world_size()
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, operator: Operator) -> Result<()> {
        self.on_host(|host| host.all_reduce(data, dtype, operator))
    }

    fn all_gather(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.on_host(|host| host.all_gather(send, receive))
    }

    fn all_to_all(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.on_host(|host| host.all_to_all(send, receive))
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        self.on_host(|host| host.broadcast(data, root))
    }

    fn split(&mut self, ranks: &[usize]) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Self::over(self.host.split(ranks)?, self.gpu, self.timeout.clone())?))
    }

    fn abort(&mut self, error: &Error) {
        self.host.abort(error);
        self.link.communicator.fail(error.clone());
    }

    fn device_link(&mut self) -> Option<&mut dyn DeviceLink> {
        Some(&mut self.link)
    }
}
