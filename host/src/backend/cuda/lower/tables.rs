//! What goes to the device for one plan: jobs, and the structs that they point to.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::NoUninit;

use crate::Result;
use crate::backend::cuda::kernel::{Kernel, Launch, THREADS};
use crate::backend::cuda::too_large;

/// Enough for any struct in a table.
const TABLE_ALIGNMENT: usize = 8;
/// A line of the GPU's cache.
const WORKSPACE_ALIGNMENT: usize = 128;
const MOST_BLOCKS: usize = i32::MAX as usize;

/// The jobs of one launch.
#[derive(Default)]
struct Batch {
    jobs: Vec<u8>,
    ends: Vec<u32>,
    blocks: usize,
    threads: usize,
}

#[derive(Default)]
pub struct Tables {
    bytes: Vec<u8>,
    /// Where the bytes and the working memory will be on the device.
    address: usize,
    workspace_address: usize,
    workspace_in_use: usize,
    workspace_bytes: usize,
    /// The next job goes in a launch of this level, and the one after it a level later.
    pub level: u32,
    open: BTreeMap<(u32, Kernel), Batch>,
    launches: Vec<Launch>,
}

impl Tables {
    pub fn restart(&mut self, address: usize, workspace_address: usize) {
        let mut bytes = std::mem::take(&mut self.bytes);
        bytes.clear();
        *self = Self { bytes, address, workspace_address, ..Self::default() };
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn launches(&self) -> &[Launch] {
        &self.launches
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Returns the address that the items will have on the device.
    pub(super) fn put<T: NoUninit>(&mut self, items: &[T]) -> usize {
        let start = self.bytes.len().next_multiple_of(TABLE_ALIGNMENT);
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(bytemuck::cast_slice(items));
        self.address + start
    }

    pub(super) fn workspace(&mut self, bytes: usize) -> usize {
        let start = self.workspace_in_use;
        self.workspace_in_use += bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        self.workspace_bytes = self.workspace_bytes.max(self.workspace_in_use);
        self.workspace_address + start
    }

    pub(super) fn workspace_in_use(&self) -> usize {
        self.workspace_in_use
    }

    /// Later jobs must be of a higher level than all so far.
    pub(super) fn reuse_workspace(&mut self) {
        self.workspace_in_use = 0;
    }

    pub(super) fn add(&mut self, kernel: Kernel, job: &impl NoUninit, blocks: usize) {
        self.add_with_threads(kernel, job, blocks, THREADS);
    }

    /// A launch has the most threads that any of its jobs asks for.
    pub(super) fn add_with_threads(
        &mut self,
        kernel: Kernel,
        job: &impl NoUninit,
        blocks: usize,
        threads: usize,
    ) {
        if blocks > 0 {
            let batch = self.open.entry((self.level, kernel)).or_default();
            batch.jobs.extend_from_slice(bytemuck::bytes_of(job));
            batch.blocks = batch.blocks.saturating_add(blocks);
            batch.ends.push(batch.blocks as u32);
            batch.threads = batch.threads.max(threads);
            self.level += 1;
        }
    }

    /// Makes launches of the jobs so far. Later jobs run after all of them.
    pub(super) fn close(&mut self) -> Result<Range<usize>> {
        let first = self.launches.len();
        for ((_, kernel), batch) in std::mem::take(&mut self.open) {
            if batch.blocks > MOST_BLOCKS {
                return Err(too_large());
            }
            let launch = Launch {
                kernel,
                jobs: self.put(&batch.jobs),
                ends: self.put(&batch.ends),
                count: batch.ends.len() as u32,
                blocks: batch.blocks as u32,
                threads: batch.threads as u32,
            };
            self.launches.push(launch);
        }
        self.reuse_workspace();
        Ok(first..self.launches.len())
    }
}
