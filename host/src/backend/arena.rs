//! Scratch memory that is handed out in order and taken back all at once.

use super::{Backend, Memory};
use crate::Result;
use crate::plan::SCRATCH_ALIGNMENT;

const SMALLEST_BLOCK: usize = 1 << 20;

#[derive(Default)]
pub struct Arena {
    blocks: Vec<(Box<dyn Memory>, usize)>,
    used_in_last: usize,
    used: usize,
}

impl Arena {
    pub fn allocate(&mut self, backend: &dyn Backend, bytes: usize) -> Result<usize> {
        let bytes = bytes.max(1).next_multiple_of(SCRATCH_ALIGNMENT);
        let (address, start) = match self.blocks.last() {
            Some((block, size)) if self.used_in_last + bytes <= *size => {
                (block.address(), self.used_in_last)
            }
            _ => (self.grow(backend, bytes.max(SMALLEST_BLOCK))?, 0),
        };
        self.used_in_last = start + bytes;
        self.used += bytes;
        Ok(address + start)
    }

    /// Takes everything back. If that took several blocks, they become one, so that a steady
    /// step allocates nothing.
    pub fn reset(&mut self, backend: &dyn Backend) -> Result<()> {
        let used = std::mem::take(&mut self.used);
        self.used_in_last = 0;
        if self.blocks.len() > 1 {
            let largest = self.blocks.drain(..).map(|(_, size)| size).max().unwrap_or(0);
            // The slack is for hooks whose needs vary a little from step to step.
            self.grow(backend, largest.max(used + used / 16))?;
        }
        Ok(())
    }

    fn grow(&mut self, backend: &dyn Backend, size: usize) -> Result<usize> {
        let block = backend.allocate(size)?;
        let address = block.address();
        self.blocks.push((block, size));
        Ok(address)
    }
}
