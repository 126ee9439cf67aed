//! Where a pass keeps its transient tensors. Each chunk has room for one strip of each, which all
//! its strips use in turn.

use super::bits::GROUP;
use super::pass::{CHUNK, SHORT_STRIP};
use crate::plan::{Op, Operands, Pass, Walk};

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
        let (Walk { len, row }, mut last) = (pass.walk.filter(|_| pass.ops.len() > 1)?, None);
        for &index in &pass.ops {
            ops[index].visit(|view, _| last = last.max(operands[view].transient));
        }
        let (count, strip) = (usize::from(last?) + 1, SHORT_STRIP.next_multiple_of(row * GROUP));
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
