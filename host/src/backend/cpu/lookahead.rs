//! Asks for a pass's next strip, a few lines at a time, while its ops work on this one.
//!
//! Otherwise the first op to touch a tensor would wait for memory, and memory would idle
//! during the others.

use std::ops::Range;

use super::simd::{LINE, PREFETCH_BYTES, prefetch};
use super::tensor::Tensor;

const MOST_STREAMS: usize = 6;
/// Elements that an op takes between requests. Longer bursts would fill the queue and stall it.
pub const INTERVAL: usize = 256;
/// Rates are in these parts of a byte.
const FRACTION: usize = 256;

/// The contiguous tensors that a pass walks, as their addresses and the sizes of their elements.
#[derive(Default)]
pub struct Streams {
    all: [(usize, usize); MOST_STREAMS],
    count: usize,
}

impl Streams {
    pub fn add(&mut self, tensor: &Tensor) {
        let stream = (tensor.pointer(0) as usize, tensor.dtype.size());
        let is_new = !self.all[..self.count].contains(&stream);
        if tensor.is_contiguous() && is_new && self.count < MOST_STREAMS {
            self.all[self.count] = stream;
            self.count += 1;
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    next: usize,
    end: usize,
    /// How far to go for each element that is computed.
    rate: usize,
}

#[derive(Default)]
pub struct Lookahead {
    cursors: [Cursor; MOST_STREAMS],
    count: usize,
}

impl Lookahead {
    /// Spreads the requests for `strip` over the time that `loops` loops take on as many elements.
    pub fn aim(&mut self, streams: &Streams, strip: Range<usize>, loops: usize) {
        self.count = streams.count;
        for (cursor, &(address, size)) in self.cursors.iter_mut().zip(&streams.all[..self.count]) {
            let (next, end) = (address + strip.start * size, address + strip.end * size);
            *cursor = Cursor { next, end, rate: (size * FRACTION).div_ceil(loops) };
        }
    }

    pub fn stop(&mut self) {
        self.count = 0;
    }

    pub fn is_idle(&self) -> bool {
        self.count == 0
    }

    /// For a loop's `index`th block. With no strip to ask for, it asks for what follows the block.
    #[inline(always)]
    pub fn before_reading<const N: usize>(&mut self, block: &[f32; N], index: usize) {
        if self.is_idle() {
            for at in (0..size_of_val(block)).step_by(LINE) {
                prefetch(block, PREFETCH_BYTES + at);
            }
        } else if index.is_multiple_of(INTERVAL / N) {
            self.advance();
        }
    }

    /// An op is about to take [`INTERVAL`] elements.
    #[inline(always)]
    pub fn advance(&mut self) {
        for cursor in self.cursors.iter_mut().take(self.count) {
            let stop = cursor.end.min(cursor.next + INTERVAL * cursor.rate / FRACTION);
            let mut next = cursor.next;
            while next < stop {
                prefetch(next as *const u8, 0);
                next += LINE;
            }
            cursor.next = next;
        }
    }
}
