//! Keeps the tables that give each block its job on the device. They grow with a bucket's size and
//! depend on nothing else, so a segment that recurs need not upload them.

use std::collections::HashMap;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::driver::Stream;
use super::memory::Pinned;
use crate::Result;
use crate::backend::{Allocator, Memory};

/// A smaller table is about as large as its jobs, and travels with them. The conformance suite's
/// tables are small, and must be kept too.
const LEAST_BYTES: usize = if cfg!(test) { 32 } else { 4 << 10 };
/// A hook whose sizes keep changing gets this many, and its further tables travel with their jobs.
const MOST_TABLES: usize = 1024;

/// The table for all of a segment's launches, as runs of a job's number and its count of blocks.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Owners {
    runs: Vec<(u32, usize)>,
    bytes: usize,
}

impl Owners {
    /// Adds a launch whose jobs have so many blocks each, and returns the offset of its part.
    pub fn add(&mut self, blocks: &[usize]) -> usize {
        let start = self.bytes;
        self.runs.extend((0..).zip(blocks.iter().copied()));
        self.bytes += blocks.iter().sum::<usize>() * size_of::<u32>();
        start
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn write(&self, table: &mut [u8]) {
        let mut entries = table.as_chunks_mut().0.iter_mut();
        for &(job, blocks) in &self.runs {
            entries.by_ref().take(blocks).for_each(|entry| *entry = job.to_ne_bytes());
        }
    }
}

/// Freeing pinned memory waits for the device, so the source of each table's one copy stays too.
/// The ring of uploads won't do: a large model's first step would fill it.
#[derive(Default)]
pub struct ResidentOwners(HashMap<Owners, (Box<dyn Memory>, Pinned), Xxh3DefaultBuilder>);

impl ResidentOwners {
    /// The table's address for as long as this value lasts, or None if it isn't kept.
    pub fn place(
        &mut self,
        owners: &Owners,
        allocator: &dyn Allocator,
        stream: &Arc<Stream>,
    ) -> Result<Option<usize>> {
        if let Some((memory, _)) = self.0.get(owners) {
            return Ok(Some(memory.address()));
        }
        if owners.bytes < LEAST_BYTES || self.0.len() >= MOST_TABLES {
            return Ok(None);
        }
        let memory = allocator.allocate(owners.bytes)?;
        let (address, mut source) = (memory.address(), Pinned::of(owners.bytes, stream.clone())?);
        // SAFETY: both have the table's size, and nothing writes the source after this.
        unsafe {
            owners.write(source.bytes());
            stream.upload(address, source.bytes())?;
        }
        self.0.insert(owners.clone(), (memory, source));
        Ok(Some(address))
    }
}
