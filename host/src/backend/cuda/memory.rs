//! Device memory, and pinned host memory for copies that must not wait.

use std::collections::VecDeque;
use std::sync::Arc;

use cudarc::driver::result;

use super::driver::{Event, Explain, Stream};
use crate::Result;
use crate::backend::{Allocator, Memory};

/// The driver's own allocator. Unlike memory from its pools, this is visible to NCCL's peers.
pub struct DriverAllocator(pub Arc<Stream>);

struct DeviceMemory {
    address: usize,
    stream: Arc<Stream>,
}

impl Allocator for DriverAllocator {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: the memory is only used by address.
        let address = unsafe { result::malloc_sync(bytes) };
        let address = address.or_fail_to(&format!("allocate {bytes} bytes"))? as usize;
        Ok(Box::new(DeviceMemory { address, stream: self.0.clone() }))
    }
}

impl Memory for DeviceMemory {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Ok(_entered) = self.stream.context.enter() {
            let _ = self.stream.synchronize();
            // SAFETY: it is this value's own, and the work that used it is over.
            let _ = unsafe { result::free_sync(self.address as _) };
        }
    }
}

/// Device memory that only grows, and loses its contents when it does.
#[derive(Default)]
pub struct Growing(Option<(Box<dyn Memory>, usize)>);

impl Growing {
    pub fn address(&self) -> usize {
        self.0.as_ref().map_or(0, |(memory, _)| memory.address())
    }

    /// Returns whether it has moved.
    pub fn fit(&mut self, allocator: &dyn Allocator, bytes: usize) -> Result<bool> {
        if bytes <= self.0.as_ref().map_or(0, |&(_, size)| size) {
            return Ok(false);
        }
        self.0 = None;
        let size = with_slack(bytes);
        self.0 = Some((allocator.allocate(size)?, size));
        Ok(true)
    }
}

/// For hooks whose needs vary from step to step.
fn with_slack(bytes: usize) -> usize {
    bytes.saturating_add(bytes / 4).max(1 << 18)
}

/// Host memory that the device copies to and from on its own. It only grows.
pub struct Pinned {
    address: usize,
    size: usize,
    stream: Arc<Stream>,
}

impl Pinned {
    pub fn new(stream: Arc<Stream>) -> Self {
        Self { address: std::ptr::dangling::<u64>() as usize, size: 0, stream }
    }

    pub fn fit(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.size {
            let size = with_slack(bytes);
            // SAFETY: it is zeroed before anything reads it.
            let start = unsafe { result::malloc_host(size, 0) }
                .or_fail_to(&format!("pin {size} bytes of main memory"))?;
            // SAFETY: it has this size.
            unsafe { start.write_bytes(0, size) };
            *self = Self { address: start as usize, size, stream: self.stream.clone() };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// No copy may be using it.
    pub unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it has this size, and the caller vouches for the device.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.size) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let (1.., Ok(_entered)) = (self.size, self.stream.context.enter()) {
            let _ = self.stream.synchronize();
            // SAFETY: it is this value's own, and the copies that used it are over.
            let _ = unsafe { result::free_host(self.address as _) };
        }
    }
}

/// Takes tables to the device without waiting for it, through pinned buffers that take turns.
pub struct Uploads {
    stream: Arc<Stream>,
    /// The one that was used longest ago comes first. Each event follows its buffer's last copy.
    buffers: VecDeque<(Pinned, Event)>,
}

impl Uploads {
    /// A host that is this many plans ahead of the device loses nothing by waiting.
    const MOST_UNDER_WAY: usize = 32;

    pub fn new(stream: Arc<Stream>) -> Self {
        Self { stream, buffers: VecDeque::new() }
    }

    /// # Safety
    ///
    /// `address` must be device memory with room for the bytes.
    pub unsafe fn send(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        let is_free = self.buffers.front().map_or(Ok(false), |(_, event)| event.has_passed())?;
        if !is_free && self.buffers.len() < Self::MOST_UNDER_WAY {
            self.buffers.push_front((Pinned::new(self.stream.clone()), Event::new()?));
        } else if !is_free {
            self.buffers[0].1.synchronize()?;
        }
        let (buffer, event) = &mut self.buffers[0];
        buffer.fit(bytes.len())?;
        // SAFETY: the buffer's last copy is over, and the event guards it for this one.
        unsafe {
            let staged = &mut buffer.bytes()[..bytes.len()];
            staged.copy_from_slice(bytes);
            self.stream.upload(address, staged)?;
        }
        event.record(&self.stream)?;
        self.buffers.rotate_left(1);
        Ok(())
    }
}
