//! Where a pass keeps its transient tensors. Each chunk has room for one strip of each, which all
//! its strips use in turn.

use super::pass::{CHUNK, SHORT_STRIP, granule};
use crate::plan::{Op, Operands, Pass, Walk};

const FEW_OPS: usize = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    address: usize,
    /// How many transient tensors there are.
    count: usize,
    /// The elements that each has room for.
    len: usize,
    pub strip: usize,
    pub chunk: usize,
}

impl Window {
    /// It has no memory yet. None if the pass has no transient tensor.
    pub fn of(pass: &Pass, ops: &[Op], operands: &Operands) -> Option<Self> {
        let (walk @ Walk { len, .. }, mut last) = (pass.walk.filter(|_| pass.ops.len() > 1)?, None);
        for &index in &pass.ops {
            ops[index].visit(|view, _| last = last.max(operands[view].transient));
        }
        // Each turn takes time to start, which with many outweighs staying in L1.
        let least = if pass.ops.len() > FEW_OPS { 2 * SHORT_STRIP } else { SHORT_STRIP };
        let (count, strip) = (usize::from(last?) + 1, least.next_multiple_of(granule(walk, true)));
        let chunk = CHUNK.next_multiple_of(strip);
        let len = (len.div_ceil(chunk) * strip).min(len).next_multiple_of(super::simd::LANES);
        Some(Self { address: 0, count, len, strip, chunk })
    }

    /// How many f32 of working space it needs. No transient tensor has wider elements.
    pub fn space(self) -> usize {
        self.count * self.len
    }

    pub fn at(self, space: *mut f32) -> Self {
        Self { address: space as usize, ..self }
    }

    pub fn address(self, transient: u8) -> usize {
        self.address + usize::from(transient) * self.len * size_of::<f32>()
    }
}
