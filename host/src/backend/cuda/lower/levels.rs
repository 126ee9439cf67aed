//! Finds the earliest level of launches at which each pass can start.
//!
//! A plan's waves say which passes are independent, but a pass rarely needs all of the wave
//! before it. Going by addresses lets it share a launch with that wave, or an earlier stage.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::plan::{Buffers, Op};

/// The levels at which a stretch of memory is no longer written, and no longer used at all.
#[derive(Clone, Copy, Default)]
struct Free {
    to_read: u32,
    to_write: u32,
}

struct Use {
    addresses: Range<usize>,
    writes: bool,
    end: u32,
}

#[derive(Default)]
pub struct Levels {
    /// Each stretch runs up to the next.
    stretches: BTreeMap<usize, Free>,
    /// Strided views in one wave may interleave, so its uses count only once it is over.
    wave: Vec<Use>,
    first_use_of_pass: usize,
    end_of_earlier_waves: u32,
    end_of_all: u32,
    floor: u32,
}

impl Levels {
    pub fn start<'a>(&mut self, ops: impl Iterator<Item = &'a Op>, buffers: &Buffers) -> u32 {
        let mut level = self.floor;
        self.first_use_of_pass = self.wave.len();
        for op in ops {
            op.visit(|view, access| {
                let Some(start) = buffers.address(view).filter(|_| view.len() > 0) else { return };
                let addresses = start..start + view.span().len() * buffers.dtype(view).size();
                // Any load or store may raise a flag.
                if view.buffer == Buffers::STATUS && access.reads {
                    level = level.max(self.end_of_earlier_waves);
                }
                for (&first, free) in self.stretches.range(..addresses.end).rev() {
                    level = level.max(if access.writes { free.to_write } else { free.to_read });
                    if first <= addresses.start {
                        break;
                    }
                }
                self.wave.push(Use { addresses, writes: access.writes, end: 0 });
            });
        }
        level
    }

    /// `level` is the first after the jobs of the pass that has just started.
    pub fn end(&mut self, level: u32) {
        self.wave[self.first_use_of_pass..].iter_mut().for_each(|used| used.end = level);
        self.end_of_all = self.end_of_all.max(level);
    }

    pub fn end_wave(&mut self) {
        for Use { addresses, writes, end } in self.wave.drain(..) {
            for address in [addresses.start, addresses.end] {
                let around = self.stretches.range(..=address).next_back().map(|(_, free)| *free);
                self.stretches.insert(address, around.unwrap_or_default());
            }
            for (_, free) in self.stretches.range_mut(addresses) {
                free.to_write = free.to_write.max(end);
                free.to_read = free.to_read.max(if writes { end } else { 0 });
            }
        }
        self.end_of_earlier_waves = self.end_of_all;
    }

    pub fn wait_for_all(&mut self) {
        self.floor = self.end_of_all;
    }
}
