use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Transport;

/// A transport that may carry both agreements and data. One thread at a time uses it.
#[derive(Clone)]
pub struct SharedTransport {
    pub rank: usize,
    pub world_size: usize,
    inner: Arc<Mutex<Box<dyn Transport>>>,
}

impl SharedTransport {
    pub fn new(inner: Box<dyn Transport>) -> Self {
        let (rank, world_size) = (inner.rank(), inner.world_size());
        Self { rank, world_size, inner: Arc::new(Mutex::new(inner)) }
    }

    pub fn lock(&self) -> MutexGuard<'_, Box<dyn Transport>> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
