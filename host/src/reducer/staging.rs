//! Takes a bucket in main memory to the reducer's GPU and back.

use super::{Bucket, Reducer};
use crate::Result;
use crate::backend::{Backend, Memory};

/// Device memory that grows to the largest bucket.
#[derive(Default)]
pub struct Staging(Option<(Box<dyn Memory>, usize)>);

impl Staging {
    fn fill(&mut self, backend: &mut dyn Backend, bytes: &[u8]) -> Result<usize> {
        let (memory, _) = match self.0.take().filter(|(_, size)| *size >= bytes.len()) {
            Some(large_enough) => self.0.insert(large_enough),
            None => self.0.insert((backend.allocate(bytes.len())?, bytes.len())),
        };
        // SAFETY: the memory is large enough, and the last bucket is done with it.
        unsafe { backend.copy_in(memory.address(), bytes) }?;
        Ok(memory.address())
    }
}

impl Reducer {
    pub(super) fn reduce_staged(&mut self, mut bucket: Bucket) -> Result<()> {
        // SAFETY: a bucket that is not on the device borrows this slice exclusively.
        let gradients =
            unsafe { std::slice::from_raw_parts_mut(bucket.address as *mut u8, bucket.bytes()) };
        match self.staging.fill(&mut *self.lanes.first()?.backend, gradients) {
            Ok(address) => bucket.address = address,
            Err(error) => return self.reduce_in_place(Err(&error)),
        }
        self.reduce_in_place(Ok(&bucket))?;
        let lane = self.lanes.first()?;
        let copied = lane.backend.wait(&mut *lane.transport).and_then(|()| {
            // SAFETY: the staging memory holds this many bytes, and the plan has run.
            unsafe { lane.backend.copy_out(bucket.address, gradients) }
        });
        self.lanes.remember(copied)
    }
}
