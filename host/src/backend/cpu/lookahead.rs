//! Asks for a pass's next strip, a few lines at a time, while its ops work on this one.
//!
//! Otherwise the first op to touch a tensor would wait for memory, and memory would idle
//! during the others.

use std::ops::Range;

use smallvec::SmallVec;

use super::simd::{LINE, PREFETCH_BYTES, prefetch};
use super::tensor::Tensor;

const MOST_STREAMS: usize = 6;
/// Elements that an op takes between requests. Longer bursts would fill the queue and stall it.
pub const INTERVAL: usize = 256;

/// The tensors that a pass walks: those that are contiguous, and tiles of a matrix.
#[derive(Default)]
pub struct Streams(SmallVec<[Tensor; 2]>);

impl Streams {
    /// `row` is the length of a tile's rows, if the pass has tiles.
    pub fn add(&mut self, tensor: &Tensor, row: Option<usize>) {
        let has_runs = tensor.is_contiguous() || row.is_some_and(|row| tensor.run() == (row, 1));
        let is_new = self.0.iter().all(|other| other.pointer(0) != tensor.pointer(0));
        if has_runs && is_new && self.0.len() < MOST_STREAMS {
            self.0.push(tensor.clone());
        }
    }
}

/// Goes through runs of `run` bytes that start `pitch` apart.
#[derive(Clone, Copy, Default)]
struct Cursor {
    next: usize,
    end_of_run: usize,
    last_end: usize,
    run: usize,
    pitch: usize,
    /// How many lines to ask for at a time.
    lines: usize,
}

#[derive(Default)]
pub struct Lookahead {
    cursors: [Cursor; MOST_STREAMS],
    count: usize,
}

impl Lookahead {
    /// Spreads the requests for `strip` over the time that `loops` loops take on as many elements.
    pub fn aim(&mut self, Streams(streams): &Streams, strip: Range<usize>, loops: usize) {
        self.count = if strip.is_empty() { 0 } else { streams.len() };
        for (cursor, tensor) in self.cursors.iter_mut().zip(&streams[..self.count]) {
            let (first, size) = (tensor.pointer(strip.start) as usize, tensor.dtype.size());
            let elements = tensor.run().0.min(strip.len());
            let (next, pitch) = (first - first % LINE, tensor.pitch().unwrap_or(0));
            let (run, runs) = (first % LINE + elements * size, strip.len() / elements);
            let lines = (runs * run.div_ceil(LINE) * INTERVAL).div_ceil(loops * strip.len());
            let (end_of_run, last_end) = (next + run, next + run + (runs - 1) * pitch);
            *cursor = Cursor { next, end_of_run, last_end, run, pitch, lines };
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
            let mut next = cursor.next;
            for _ in 0..cursor.lines {
                if next >= cursor.end_of_run {
                    if cursor.end_of_run >= cursor.last_end {
                        break;
                    }
                    cursor.end_of_run += cursor.pitch;
                    next = cursor.end_of_run - cursor.run;
                }
                prefetch(next as *const u8, 0);
                next += LINE;
            }
            cursor.next = next;
        }
    }
}
