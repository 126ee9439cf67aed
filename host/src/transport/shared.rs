use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Transport;
use crate::{Error, float_mode};

/// A transport that may carry both agreements and data. One thread at a time uses it.
#[derive(Clone)]
pub struct SharedTransport {
    pub rank: usize,
    pub world_size: usize,
    /// What each of its ranks is called in the whole job.
    pub names: Arc<[usize]>,
    inner: Arc<Mutex<Box<dyn Transport>>>,
}

impl SharedTransport {
    pub fn new(inner: Box<dyn Transport>) -> Self {
        let names = Vec::from_iter(0..inner.world_size());
        Self::among(inner, &names)
    }

    pub fn among(inner: Box<dyn Transport>, names: &[usize]) -> Self {
        let (rank, world_size) = (inner.rank(), inner.world_size());
        Self { rank, world_size, names: names.into(), inner: Arc::new(Mutex::new(inner)) }
    }

    /// Gives the transport up after an error that no header can carry.
    pub fn abort(&self, error: &Error) {
        let rank = self.names[self.rank];
        self.lock().abort(&match error {
            Error::Transport(_) => error.clone(),
            cause => Error::Transport(format!("rank {rank} left in the middle of a step: {cause}")),
        });
    }

    pub fn lock(&self) -> LockedTransport<'_> {
        let transport = self.inner.lock().unwrap_or_else(PoisonError::into_inner);
        LockedTransport { transport, _mode: float_mode::standard() }
    }
}

/// The transport sums in the standard floating-point mode, and can't leave the host in another.
pub struct LockedTransport<'a> {
    transport: MutexGuard<'a, Box<dyn Transport>>,
    _mode: float_mode::Guard,
}

impl Deref for LockedTransport<'_> {
    type Target = Box<dyn Transport>;

    fn deref(&self) -> &Self::Target {
        &self.transport
    }
}

impl DerefMut for LockedTransport<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.transport
    }
}
