//! Learns of bad indices and non-finite buckets without waiting for the GPU.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::sync::Arc;

use super::driver::{Event, Stream};
use super::memory::Pinned;
use crate::Result;
use crate::plan::{CONTROL_BYTES, Faults, Flag};

/// A host that is so many buckets ahead of the device loses nothing by waiting.
const COPIES: usize = 1024;

/// As in kernels/block.cu.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Control {
    flags: [f32; Flag::COUNT],
    pub loss_scale: f32,
    bad_index: u32,
}
const _: () = assert!(size_of::<Control>() == CONTROL_BYTES);

/// A copy of a bucket's status words that may still be on its way.
struct Fetch {
    place: usize,
    ends_bucket: bool,
    done: Event,
}

/// Its methods need the context to be entered.
pub struct StatusWatch {
    stream: Arc<Stream>,
    copies: Pinned,
    /// Oldest first.
    under_way: VecDeque<Fetch>,
    next: usize,
    has_bad_index: bool,
    faults: Faults,
}

impl StatusWatch {
    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        let mut copies = Pinned::new(stream.clone());
        copies.fit(COPIES * CONTROL_BYTES)?;
        let (under_way, next, has_bad_index, faults) = Default::default();
        Ok(Self { stream, copies, under_way, next, has_bad_index, faults })
    }

    /// Fetches the status words, after all work so far.
    ///
    /// # Safety
    ///
    /// `control` must be their address on the device.
    pub unsafe fn watch(&mut self, control: usize, ends_bucket: bool) -> Result<()> {
        self.collect(COPIES - 1)?;
        let fetch = Fetch { place: self.next * CONTROL_BYTES, ends_bucket, done: Event::new()? };
        self.next = (self.next + 1) % COPIES;
        // SAFETY: no copy uses this place, and the caller vouches for the address.
        unsafe {
            self.stream.download(self.copies.part(fetch.place, CONTROL_BYTES), control)?;
            if !ends_bucket {
                self.stream.set_word(control + offset_of!(Control, bad_index), 0)?;
            }
        }
        fetch.done.record(&self.stream)?;
        self.under_way.push_back(fetch);
        Ok(())
    }

    pub fn take_bad_index(&mut self, waits: bool) -> Result<bool> {
        self.collect(if waits { 0 } else { COPIES })?;
        Ok(std::mem::take(&mut self.has_bad_index))
    }

    pub fn take_faults(&mut self, waits: bool) -> Result<Faults> {
        self.collect(if waits { 0 } else { COPIES })?;
        Ok(std::mem::take(&mut self.faults))
    }

    /// Reads the copies that have arrived, and waits until at most `left` have not.
    fn collect(&mut self, left: usize) -> Result<()> {
        while let Some(fetch) = self.under_way.front() {
            if !fetch.done.has_passed()? {
                if self.under_way.len() <= left {
                    break;
                }
                fetch.done.synchronize()?;
            }
            // SAFETY: its copy is over.
            let bytes = unsafe { self.copies.part(fetch.place, CONTROL_BYTES) };
            let control: Control = bytemuck::pod_read_unaligned(bytes);
            self.has_bad_index |= control.bad_index != 0;
            if fetch.ends_bucket {
                self.faults.note(&control.flags);
            }
            self.under_way.pop_front();
        }
        Ok(())
    }
}
