//! Finds large elements, and moves elements by index.
//!
//! Magnitudes are compared as the bits of an f32, which orders them, with NaN on top.

use super::convert::magnitude;
use super::elementwise::{Evaluator, Program, TILE};
use super::simd::{LANES, PREFETCH_BYTES, kernel, prefetch};
use super::tensor::{Core, Tensor};
use crate::plan::Flag;

/// Stands for no element.
const NONE: f64 = -1.0;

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
            let mut total = 0;
            for start in (0..length).step_by(TILE) {
                self.found.clear();
                self.scan(evaluator, source, row * length, start..length.min(start + TILE), least);
                for (candidate, place) in self.found.iter().zip(total..capacity) {
                    indices.set(&evaluator.core, row * capacity + place, candidate.index as f64);
                }
                total += self.found.len();
            }
            for place in total..capacity {
                indices.set(&evaluator.core, row * capacity + place, NONE);
            }
            count.set(&evaluator.core, row, total as f64);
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
                indices.set(&evaluator.core, place, candidate.index as f64);
            }
        }
    }

    /// Appends the elements in a tile of a row whose magnitude is at least `least`.
    unsafe fn scan(
        &mut self,
        evaluator: &mut Evaluator,
        source: &Program,
        row_start: usize,
        tile: std::ops::Range<usize>,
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

kernel! {
    unsafe fn scan<L>(values: &[f32], first_index: usize, least: u32, found: &mut Vec<Candidate>) {
        const GROUP: usize = 4 * LANES;
        for (group, first_index) in values.chunks(GROUP).zip((first_index..).step_by(GROUP)) {
            let mut mask = 0;
            if group.len() == GROUP {
                for at in (0..GROUP).step_by(LANES) {
                    prefetch(group.as_ptr().add(at), PREFETCH_BYTES);
                    mask |= u64::from(L::load(group.as_ptr().add(at)).at_least(least)) << at;
                }
            } else {
                for (at, &value) in group.iter().enumerate() {
                    mask |= u64::from(magnitude(value) >= least) << at;
                }
            }
            while mask != 0 {
                let at = mask.trailing_zeros() as usize;
                found.push(Candidate { index: first_index + at, value: group[at] });
                mask &= mask - 1;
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
    /// Misses in the cache overlap if they are asked for this many indices early.
    const AHEAD: usize = 16;

    /// The element that an index names. One out of range is skipped and raises a flag.
    #[inline]
    unsafe fn element(&self, core: &Core, position: usize, tensor: &Tensor) -> Option<usize> {
        let row_start = if self.per_row == self.indices.len {
            0
        } else {
            position / self.per_row * self.row_length
        };
        if position + Self::AHEAD < self.indices.len && tensor.is_contiguous() {
            let upcoming = self.indices.get(core, position + Self::AHEAD) as usize;
            prefetch(tensor.pointer(row_start + upcoming.min(self.row_length)), 0);
        }
        let index = self.indices.get(core, position);
        if index >= 0.0 && index < self.row_length as f64 {
            return Some(row_start + index as usize);
        }
        if index != NONE {
            core.raise(Flag::BadIndex);
        }
        None
    }

    pub unsafe fn gather(&self, core: &Core, target: &Tensor, source: &Tensor) {
        let is_raw = target.copies_raw_from(source);
        for position in 0..self.indices.len {
            match self.element(core, position, source) {
                Some(element) if is_raw && target.dtype.size() == 8 => {
                    *target.pointer(position).cast::<i64>() = *source.pointer(element).cast();
                }
                Some(element) => target.set(core, position, source.get(core, element)),
                None => target.set(core, position, 0.0),
            }
        }
    }

    pub unsafe fn scatter(
        &self,
        evaluator: &mut Evaluator,
        target: &Tensor,
        values: &Program,
        add: bool,
    ) {
        evaluator.for_each(values, 0, self.indices.len, |core, position, value| {
            if let Some(element) = self.element(core, position, target) {
                target.set(
                    core,
                    element,
                    if add { target.get(core, element) + value } else { value },
                );
            }
        });
    }
}
