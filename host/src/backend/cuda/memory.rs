//! Device memory, and pinned host memory for copies that must not wait.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::driver::{Event, Stream};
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
        let address = self.0.context.allocate(bytes)?;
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
            let _ = unsafe { self.stream.context.free(self.address) };
        }
    }
}

/// Device memory that only grows, and loses its contents when it does.
#[derive(Default)]
pub struct Growing {
    memory: Option<(Box<dyn Memory>, usize)>,
    /// No other allocation in the process has the same, though a later one may have its address.
    pub id: u64,
}

impl Growing {
    pub fn address(&self) -> usize {
        self.memory.as_ref().map_or(0, |(memory, _)| memory.address())
    }

    pub fn fit(&mut self, allocator: &dyn Allocator, bytes: usize) -> Result<()> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        if bytes > self.memory.as_ref().map_or(0, |&(_, size)| size) {
            *self = Self::default();
            let size = with_slack(bytes);
            self.memory = Some((allocator.allocate(size)?, size));
            self.id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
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

    pub fn of(size: usize, stream: Arc<Stream>) -> Result<Self> {
        Ok(Self { address: stream.context.allocate_pinned(size)? as usize, size, stream })
    }

    pub fn fit(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.size {
            *self = Self::of(with_slack(bytes), self.stream.clone())?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// No copy may be using it.
    pub unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the caller vouches for the device.
        unsafe { self.part(0, self.size) }
    }

    /// # Safety
    ///
    /// The part must be inside it, and no copy may be using that part.
    pub unsafe fn part(&mut self, start: usize, bytes: usize) -> &mut [u8] {
        // SAFETY: the caller vouches for both.
        unsafe { std::slice::from_raw_parts_mut((self.address + start) as *mut u8, bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let (1.., Ok(_entered)) = (self.size, self.stream.context.enter()) {
            let _ = self.stream.synchronize();
            // SAFETY: it is this value's own, and the copies that used it are over.
            let _ = unsafe { self.stream.context.free_pinned(self.address as _) };
        }
    }
}

/// Takes tables to the device without waiting for it, through a ring of pinned memory. The ring's
/// size depends on the tables alone, not on how far the host is ahead.
pub struct Uploads {
    ring: Pinned,
    /// Earlier rings. Freeing one would wait for the device.
    outgrown: Vec<Pinned>,
    next: usize,
    /// The parts of the ring that copies may still read, oldest first, with an event after each.
    under_way: VecDeque<(Range<usize>, Event)>,
}

impl Uploads {
    /// Many steps' tables. A host that gets so far ahead of the device loses nothing by waiting.
    /// The conformance suite's tables are small, and must go round the ring too.
    const LEAST_BYTES: usize = if cfg!(test) { 1 } else { 8 << 20 };
    const LEAST_TABLES: usize = 4;
    const FAR_AHEAD: usize = 16;

    pub fn new(stream: Arc<Stream>) -> Self {
        Self {
            ring: Pinned::new(stream),
            outgrown: Vec::new(),
            next: 0,
            under_way: VecDeque::new(),
        }
    }

    /// Makes room for tables of this size.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        let needed = bytes.saturating_mul(Self::LEAST_TABLES).max(Self::LEAST_BYTES);
        if needed > self.ring.size {
            let size = with_slack(needed).max(2 * self.ring.size);
            let larger = Pinned::of(size, self.ring.stream.clone())?;
            self.outgrown.push(std::mem::replace(&mut self.ring, larger));
            self.under_way.clear();
        }
        Ok(())
    }

    /// Whether many copies, or half the ring, were still waiting when the last was sent.
    pub fn is_far_ahead(&self) -> bool {
        let bytes = || self.under_way.iter().map(|(part, _)| part.len()).sum::<usize>();
        self.under_way.len() >= Self::FAR_AHEAD || 2 * bytes() > self.ring.size
    }

    fn claim(&mut self, bytes: usize) -> Result<Range<usize>> {
        self.reserve(bytes)?;
        let start = if self.next + bytes <= self.ring.size { self.next } else { 0 };
        self.next = start + bytes;
        while self.under_way.front().map_or(Ok(false), |(_, event)| event.has_passed())? {
            self.under_way.pop_front();
        }
        let overlaps = |(part, _): &&(Range<usize>, _)| part.start < self.next && start < part.end;
        if let Some((_, latest)) = self.under_way.iter().rfind(overlaps) {
            latest.synchronize()?;
        }
        Ok(start..self.next)
    }

    /// Sends the bytes that `fill` writes.
    ///
    /// # Safety
    ///
    /// `address` must be device memory with room for them.
    pub unsafe fn send(
        &mut self,
        address: usize,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let (part, event) = (self.claim(bytes)?, Event::new()?);
        // SAFETY: the part is in the ring, its last copy is over, and the event guards it for this one.
        unsafe {
            let start = (self.ring.address + part.start) as *mut u8;
            let staged = std::slice::from_raw_parts_mut(start, bytes);
            fill(staged);
            self.ring.stream.upload(address, staged)?;
        }
        event.record(&self.ring.stream)?;
        self.under_way.push_back((part, event));
        Ok(())
    }
}
