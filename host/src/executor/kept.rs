//! Keeps compiled plans, so that a recording that has been seen is not planned again.

use std::collections::{HashMap, HashSet};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3DefaultBuilder, xxh3_64};

use crate::Kernels;
use crate::backend::Executable;
use crate::plan::{Bindings, Buffers};

/// Ops and buffers in all kept plans, at under 1 kB each. That is 10,000 tensors' worth.
const MOST_KEPT: usize = 1 << 18;
/// Recordings that have been seen once.
const MOST_SIGHTINGS: usize = 1 << 12;
const STEPS_BETWEEN_SWEEPS: u64 = 32;

/// All that follows from a recording's structure.
pub struct Compiled {
    pub executable: Executable,
    pub kernels: Kernels,
    /// Its [`calls_digest`](crate::comm::calls_digest).
    pub calls: u64,
    /// That structure, in full. With a digest in its place, a hook that found a collision could
    /// run a plan on memory that it doesn't fit.
    pub key: Arc<[u8]>,
    /// With virtual addresses.
    pub(super) bindings: Bindings,
    /// As the plan leaves them.
    pub(super) buffers: Buffers,
    pub(super) scratch_bytes: usize,
}

impl Compiled {
    fn size(&self) -> usize {
        self.executable.plan.ops.len() + self.buffers.len()
    }
}

#[derive(Default)]
pub struct KeptPlans {
    /// Each with whether it has been used since the last sweep.
    plans: HashMap<Arc<[u8]>, (Arc<Compiled>, bool), Xxh3DefaultBuilder>,
    size: usize,
    sightings: HashSet<u64>,
}

impl KeptPlans {
    pub fn get(&mut self, key: &[u8]) -> Option<&Arc<Compiled>> {
        let (compiled, is_used) = self.plans.get_mut(key)?;
        *is_used = true;
        Some(compiled)
    }

    /// Now and then, drops the plans that have gone out of use. A hook that branches on what it
    /// reads has many that recur only by chance.
    pub fn end_step(&mut self, step: u64) {
        if step.is_multiple_of(STEPS_BETWEEN_SWEEPS) {
            self.plans.retain(|_, (_, is_used)| std::mem::take(is_used));
            self.size = self.plans.values().map(|(compiled, _)| compiled.size()).sum();
            self.sightings.clear();
        }
    }

    /// Keeps a plan the second time, so that those that never recur push out none that do.
    pub fn offer(&mut self, compiled: &Arc<Compiled>) {
        if self.sightings.len() == MOST_SIGHTINGS {
            self.sightings.clear();
        }
        let size = compiled.size();
        if self.sightings.insert(xxh3_64(&compiled.key)) || size > MOST_KEPT {
            return;
        }
        if self.size + size > MOST_KEPT {
            self.plans.clear();
            self.size = 0;
        }
        self.plans.insert(compiled.key.clone(), (compiled.clone(), true));
        self.size += size;
    }
}

/// Bytes that are equal only for equal values.
pub fn key(value: impl Hash) -> Vec<u8> {
    let mut writer = KeyWriter(Vec::with_capacity(1 << 12));
    value.hash(&mut writer);
    writer.0
}

struct KeyWriter(Vec<u8>);

impl Hasher for KeyWriter {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// Most numbers are small, so each takes seven bits a byte.
    #[inline]
    fn write_usize(&mut self, mut number: usize) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }

    fn finish(&self) -> u64 {
        xxh3_64(&self.0)
    }
}
