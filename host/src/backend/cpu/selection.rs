//! Finds the elements that reach a threshold.
//!
//! Magnitudes are compared as the bits of an f32, which orders them, with NaN on top.

use std::ops::Range;

use super::elementwise::{Evaluator, Program};
use super::memory::Workspace;
use super::scalar::magnitude;
use super::simd::{LANES, Lanes, kernel};
use super::tensor::Tensor;

/// Stands for no element.
pub const NONE: i64 = -1;

/// Elements to a word of marks.
pub const WORD: usize = u64::BITS as usize;
/// Each of a block's streams is a few pages long, and no whole number of them.
const BLOCK: usize = STREAMS * 65 * WORD;
const STREAMS: usize = 8;

/// A thread's working space for selection.
#[derive(Default)]
pub struct Selector {
    marks: Vec<u64>,
    spare: Workspace,
}

impl Selector {
    pub unsafe fn compact(
        &mut self,
        evaluator: &mut Evaluator,
        [indices, count]: [&Tensor; 2],
        source: &Program,
        threshold: &Program,
    ) {
        let (length, capacity) = (source.len / count.len, indices.len / count.len);
        for row in 0..count.len {
            let mut spare = 0.0;
            let least = *evaluator.values(threshold, row, 1, &raw mut spare);
            let least = if least <= 0.0 { 1 } else { magnitude(least) };
            self.mark(evaluator, source, row * length..(row + 1) * length, least);
            let total = list_marked(
                evaluator.core.level,
                &self.marks,
                indices,
                row * capacity..(row + 1) * capacity,
            );
            count.set_index(row, total as i64);
        }
    }

    /// Sets a bit in `marks` for each element whose magnitude is at least `least`. It goes from
    /// the end, which the pass that made the elements has most likely left in the cache.
    unsafe fn mark(
        &mut self,
        evaluator: &mut Evaluator,
        source: &Program,
        range: Range<usize>,
        least: u32,
    ) {
        self.marks.resize(range.len().div_ceil(WORD), 0);
        let spare = self.spare.reserve(BLOCK);
        for (marks, start) in
            self.marks.chunks_mut(BLOCK / WORD).zip(range.clone().step_by(BLOCK)).rev()
        {
            let count = BLOCK.min(range.end - start);
            let values =
                std::slice::from_raw_parts(evaluator.values(source, start, count, spare), count);
            mark(evaluator.core.level, values, least, marks);
        }
    }
}

/// A bit for each of up to 64 values whose magnitude is at least `least`, which is not 0.
#[inline(always)]
pub unsafe fn marks_of<L: Lanes>(values: &[f32], least: u32) -> u64 {
    let mut marks = 0;
    if values.len() == WORD {
        for at in (0..WORD).step_by(LANES) {
            marks |= u64::from(L::load(values.as_ptr().add(at)).at_least(least)) << at;
        }
    } else {
        for at in (0..values.len()).step_by(LANES) {
            let vector = L::load_first(values.as_ptr().add(at), LANES.min(values.len() - at));
            marks |= u64::from(vector.at_least(least)) << at;
        }
    }
    marks
}

kernel! {
    /// Takes turns on several streams, which keeps more loads under way than one would.
    unsafe fn mark<L>(values: &[f32], least: u32, marks: &mut [u64]) {
        let stream = values.len() / (STREAMS * WORD);
        for first in 0..stream {
            for index in 0..STREAMS {
                let word = first + index * stream;
                marks[word] = marks_of::<L>(&values[word * WORD..][..WORD], least);
            }
        }
        for (marks, values) in marks.iter_mut().zip(values.chunks(WORD)).skip(STREAMS * stream) {
            *marks = marks_of::<L>(values, least);
        }
    }

    /// Stores the first marked positions at `places`, pads them, and returns how many there are.
    unsafe fn list_marked<L>(marks: &[u64], indices: &Tensor, places: Range<usize>) -> usize {
        let mut place = places.start;
        for (words, first) in marks.chunks(WORD).zip((0..).step_by(WORD)) {
            // Most words are 0, and which are not is too random to branch on.
            let mut marked_words = 0u64;
            for (at, &word) in words.iter().enumerate() {
                marked_words |= u64::from(word != 0) << at;
            }
            while marked_words != 0 {
                let at = marked_words.trailing_zeros() as usize;
                marked_words &= marked_words - 1;
                let mut word = words[at];
                while word != 0 && place < places.end {
                    indices.set_index(place, ((first + at) * WORD) as i64 + i64::from(word.trailing_zeros()));
                    word &= word - 1;
                    place += 1;
                }
                place += word.count_ones() as usize;
            }
        }
        if place < places.end && indices.is_contiguous() {
            // Each byte of -1 is 0xff, in either width.
            indices.pointer(place).write_bytes(0xff, (places.end - place) * indices.dtype.size());
        } else {
            (place..places.end).for_each(|place| indices.set_index(place, NONE));
        }
        place - places.start
    }
}
