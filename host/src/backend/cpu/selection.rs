//! Finds large elements, and moves elements by index.
//!
//! Magnitudes are compared as the bits of an f32, which orders them, with NaN on top.

use std::ops::Range;

use super::elementwise::{Evaluator, Program, TILE};
use super::memory::Workspace;
use super::scalar::magnitude;
use super::simd::{LANES, Lanes, PREFETCH_BYTES, kernel, prefetch};
use super::tensor::Tensor;
use crate::DType;
use crate::plan::Flag;

/// Stands for no element.
const NONE: i64 = -1;

/// Elements to a word of marks.
const WORD: usize = u64::BITS as usize;
/// Each of a block's streams is a few pages long, and no whole number of them.
const BLOCK: usize = STREAMS * 65 * WORD;
const STREAMS: usize = 8;

#[derive(Clone, Copy)]
struct Candidate {
    index: usize,
    value: f32,
}

/// A thread's working space for selection.
#[derive(Default)]
pub struct Selector {
    found: Vec<Candidate>,
    magnitudes: Vec<u32>,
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

    /// One pass, which keeps only what beats the k-th largest so far.
    pub unsafe fn top_k(
        &mut self,
        evaluator: &mut Evaluator,
        [values, indices]: [&Tensor; 2],
        source: &Program,
        k: usize,
    ) {
        let rows = indices.len / k;
        let length = source.len / rows;
        for row in 0..rows {
            self.found.clear();
            let mut least = 0;
            for start in (0..length).step_by(TILE) {
                if self.found.len() >= 2 * k {
                    least = self.keep_largest(k) + 1;
                }
                self.scan(evaluator, source, row * length, start..length.min(start + TILE), least);
            }
            self.keep_largest(k);
            for (candidate, place) in self.found.iter().zip(row * k..) {
                values.set(&evaluator.core, place, candidate.value.into());
                indices.set_index(place, candidate.index as i64);
            }
        }
    }

    /// Appends the elements in a tile of a row whose magnitude is at least `least`.
    unsafe fn scan(
        &mut self,
        evaluator: &mut Evaluator,
        source: &Program,
        row_start: usize,
        tile: Range<usize>,
        least: u32,
    ) {
        let mut spare = std::mem::MaybeUninit::<[f32; TILE]>::uninit();
        let values =
            evaluator.values(source, row_start + tile.start, tile.len(), spare.as_mut_ptr().cast());
        let values = std::slice::from_raw_parts(values, tile.len());
        if least == 0 {
            self.found
                .extend(values.iter().zip(tile).map(|(&value, index)| Candidate { index, value }));
        } else {
            scan(evaluator.core.level, values, tile.start, least, &mut self.found);
        }
    }

    /// Keeps index order, and returns the smallest magnitude kept.
    fn keep_largest(&mut self, k: usize) -> u32 {
        self.magnitudes.clear();
        self.magnitudes.extend(self.found.iter().map(|candidate| magnitude(candidate.value)));
        let (_, &mut least, larger) = self.magnitudes.select_nth_unstable(self.found.len() - k);
        let mut ties = 1 + larger.iter().filter(|&&other| other == least).count();
        // Without branches: which candidates stay is as good as random.
        let mut kept = 0;
        for position in 0..self.found.len() {
            let candidate = self.found[position];
            let is_kept_tie = (magnitude(candidate.value) == least) & (ties > 0);
            ties -= usize::from(is_kept_tie);
            self.found[kept] = candidate;
            kept += usize::from((magnitude(candidate.value) > least) | is_kept_tie);
        }
        self.found.truncate(kept);
        least
    }
}

/// A bit for each of up to 64 values whose magnitude is at least `least`.
#[inline(always)]
unsafe fn marks_of<L: Lanes>(values: &[f32], least: u32) -> u64 {
    let mut marks = 0;
    if values.len() == WORD {
        for at in (0..WORD).step_by(LANES) {
            marks |= u64::from(L::load(values.as_ptr().add(at)).at_least(least)) << at;
        }
    } else {
        for (at, &value) in values.iter().enumerate() {
            marks |= u64::from(magnitude(value) >= least) << at;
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

    unsafe fn scan<L>(values: &[f32], first_index: usize, least: u32, found: &mut Vec<Candidate>) {
        for (values, first_index) in values.chunks(WORD).zip((first_index..).step_by(WORD)) {
            for at in (0..WORD).step_by(LANES) {
                prefetch(values.as_ptr().wrapping_add(at), PREFETCH_BYTES);
            }
            let mut marks = marks_of::<L>(values, least);
            while marks != 0 {
                let at = marks.trailing_zeros() as usize;
                found.push(Candidate { index: first_index + at, value: values[at] });
                marks &= marks - 1;
            }
        }
    }
}

/// Rows of indices into rows of a tensor.
pub struct Indexing {
    pub indices: Tensor,
    pub per_row: usize,
    pub row_length: usize,
}

impl Indexing {
    /// Indices that are resolved, and their elements fetched, before any is used.
    const BATCH: usize = 256;

    /// Calls `visit(evaluator, first position, elements)` for batches of indices. An index out
    /// of range gives no element, like -1, and also raises a flag.
    unsafe fn batches(
        &self,
        evaluator: &mut Evaluator,
        tensor: &Tensor,
        mut visit: impl FnMut(&mut Evaluator, usize, &[Option<usize>]),
    ) {
        let mut elements = [None; Self::BATCH];
        for start in (0..self.indices.len).step_by(Self::BATCH) {
            let elements = &mut elements[..Self::BATCH.min(self.indices.len - start)];
            let (mut row, mut column) = (start / self.per_row, start % self.per_row);
            for (element, position) in elements.iter_mut().zip(start..) {
                let index = self.indices.index(position);
                *element = usize::try_from(index)
                    .ok()
                    .filter(|&index| index < self.row_length)
                    .map(|index| row * self.row_length + index);
                match *element {
                    Some(element) => prefetch(tensor.pointer(element), 0),
                    None if index == NONE => {}
                    None => evaluator.core.raise(Flag::BadIndex),
                }
                (row, column) =
                    if column + 1 == self.per_row { (row + 1, 0) } else { (row, column + 1) };
            }
            visit(evaluator, start, elements);
        }
    }

    pub unsafe fn gather(&self, evaluator: &mut Evaluator, target: &Tensor, source: &Tensor) {
        // No float holds every i64.
        let is_raw = target.dtype == DType::I64 && source.dtype == DType::I64;
        self.batches(evaluator, source, |Evaluator { core, .. }, start, elements| {
            for (&element, position) in elements.iter().zip(start..) {
                match element {
                    Some(element) if is_raw => target.set_index(position, source.index(element)),
                    Some(element) => target.set(core, position, source.get(core, element)),
                    None => target.set(core, position, 0.0),
                }
            }
        });
    }

    pub unsafe fn scatter(
        &self,
        evaluator: &mut Evaluator,
        target: &Tensor,
        values: &Program,
        add: bool,
    ) {
        self.batches(evaluator, target, |evaluator, start, elements| {
            evaluator.for_each(values, start, elements.len(), |core, position, value| {
                if let Some(element) = elements[position - start] {
                    target.set(
                        core,
                        element,
                        if add { target.get(core, element) + value } else { value },
                    );
                }
            });
        });
    }
}
