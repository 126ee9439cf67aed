//! Finds the k elements of largest magnitude in each row, in one pass over it.
//!
//! The pass notes the peak of each small group of elements. A magnitude that k peaks reach is
//! reached by k elements too, so only those few groups need a second look.

use super::elementwise::{Evaluator, Program};
use super::memory::Workspace;
use super::scalar::magnitude;
use super::selection::{WORD, marks_of};
use super::simd::{LANES, Lanes, kernel, prefetch};
use super::tensor::Tensor;

/// Elements that are computed at a time. A row up to this long stays in the cache.
const BLOCK: usize = 1 << 15;
/// Groups that are asked for ahead of their turn.
const AHEAD: usize = 8;

/// A thread's working space.
#[derive(Default)]
pub struct TopK {
    block: Workspace,
    peaks: Workspace,
    groups: Vec<usize>,
    found: Candidates,
}

/// In index order.
#[derive(Default)]
struct Candidates {
    values: Vec<f32>,
    indices: Vec<usize>,
}

impl TopK {
    pub unsafe fn run(
        &mut self,
        evaluator: &mut Evaluator,
        [values, indices]: [&Tensor; 2],
        source: &Program,
        k: usize,
    ) {
        let rows = indices.len / k;
        let length = source.len / rows;
        for row in 0..rows {
            let least = self.find_candidates(evaluator, source, row * length, length, k);
            keep_largest(evaluator.core.level, &mut self.found, k, least);
            values.store(&evaluator.core, row * k, k, self.found.values.as_ptr());
            indices.set_indices(row * k, &self.found.indices);
        }
    }

    /// Finds a few more than k elements, and returns a magnitude that they all reach.
    unsafe fn find_candidates(
        &mut self,
        evaluator: &mut Evaluator,
        source: &Program,
        start: usize,
        length: usize,
        k: usize,
    ) -> u32 {
        let level = evaluator.core.level;
        let group = match length / k {
            512.. => WORD,
            32.. => LANES,
            _ => 1,
        };
        let spare = self.block.reserve(if group == 1 { length } else { BLOCK });
        let is_in_memory = source.as_tensor().is_some_and(|tensor| tensor.plain().is_some());
        let row = (is_in_memory || group == 1 || length <= BLOCK)
            .then(|| evaluator.values(source, start, length, spare));
        let mut part = |first: usize, most: usize| {
            let count = most.min(length - first);
            let values = match row {
                Some(row) => row.add(first),
                None => evaluator.values(source, start + first, count, spare),
            };
            std::slice::from_raw_parts(values, count)
        };

        let peaks = if group == 1 {
            part(0, length)
        } else {
            let count = length.div_ceil(group);
            let peaks = std::slice::from_raw_parts_mut(self.peaks.reserve(count), count);
            // From the end, which the pass that made the row has most likely left in the cache.
            for (block, peaks) in peaks.chunks_mut(BLOCK / group).enumerate().rev() {
                note_peaks(level, part(block * BLOCK, BLOCK), group, peaks);
            }
            peaks
        };
        let least = bisect(level, peaks, k, k / 8, 0);

        let Self { groups, found, .. } = self;
        found.values.clear();
        found.indices.clear();
        if group == 1 {
            collect(level, peaks, 0, least, k, found);
            return least;
        }
        list_groups(level, peaks, least, k, groups);
        for (position, &index) in groups.iter().enumerate() {
            if let (Some(row), Some(next)) = (row, groups.get(position + AHEAD)) {
                let next = row.wrapping_add(next * group);
                (0..group).step_by(LANES).for_each(|at| prefetch(next, at * size_of::<f32>()));
            }
            collect(level, part(index * group, group), index * group, least, k, found);
        }
        least
    }
}

/// The peaks of 16 groups of `VECTORS` vectors each.
#[inline(always)]
unsafe fn peaks_of<L: Lanes, const VECTORS: usize>(values: *const f32) -> L {
    let mut peaks = [L::splat(0.0); LANES];
    for group in 0..LANES {
        for vector in 0..VECTORS {
            let values = L::load(values.add((group * VECTORS + vector) * LANES));
            peaks[group] = peaks[group].peak(values);
        }
    }
    for half in [8, 4, 2, 1] {
        for pair in 0..half {
            peaks[pair] = peaks[2 * pair].pair_peaks(peaks[2 * pair + 1]);
        }
    }
    peaks[0]
}

#[inline(always)]
fn peak(values: &[f32]) -> u32 {
    let mut peak = 0;
    for &value in values {
        peak = peak.max(magnitude(value));
    }
    peak
}

#[inline(always)]
fn count_from(values: &[f32], least: u32) -> usize {
    let mut total = 0;
    for block in values.chunks(BLOCK) {
        let mut count = 0u32;
        for &value in block {
            count = count.wrapping_add(u32::from(magnitude(value) >= least));
        }
        total += count as usize;
    }
    total
}

/// Once k have been found, a tie with the least of them loses. This keeps a row of mostly
/// zeros from making every element a candidate.
#[inline(always)]
fn needed(least: u32, found: usize, k: usize) -> u32 {
    least + u32::from(found >= k)
}

/// Like [`marks_of`], but `least` may be 0.
#[inline(always)]
unsafe fn reaching<L: Lanes>(values: &[f32], least: u32) -> u64 {
    if least == 0 { u64::MAX >> (WORD - values.len()) } else { marks_of::<L>(values, least) }
}

/// A magnitude that at least k values reach, as they do `low`. No more than `slack` others
/// reach it, unless they tie with the k-th largest.
#[inline(always)]
fn search(values: &[f32], k: usize, slack: usize, mut low: u32) -> u32 {
    /// Adding this to a magnitude doubles it.
    const OCTAVE: u32 = 1 << 23;
    let (mut high, mut reach) = (peak(values) + 1, OCTAVE);
    while high - low > 1 {
        let probe = low.midpoint(high).max(high.saturating_sub(reach));
        match count_from(values, probe).checked_sub(k) {
            None => (high, reach) = (probe, reach.saturating_mul(2)),
            Some(extra) if extra <= slack => return probe,
            Some(_) => low = probe,
        }
    }
    low
}

kernel! {
    unsafe fn note_peaks<L>(values: &[f32], group: usize, peaks: &mut [f32]) {
        let whole = values.len() / (LANES * group) * LANES;
        for first in (0..whole).step_by(LANES) {
            let values = values.as_ptr().add(first * group);
            let vector = match group {
                LANES => peaks_of::<L, 1>(values),
                _ => peaks_of::<L, { WORD / LANES }>(values),
            };
            vector.store(peaks.as_mut_ptr().add(first));
        }
        for (result, values) in peaks[whole..].iter_mut().zip(values[whole * group..].chunks(group)) {
            *result = f32::from_bits(peak(values));
        }
    }

    /// Counting is so quick in vectors that it beats a quickselect.
    unsafe fn bisect<L>(values: &[f32], k: usize, slack: usize, low: u32) -> u32 {
        search(values, k, slack, low)
    }

    unsafe fn list_groups<L>(peaks: &[f32], least: u32, k: usize, groups: &mut Vec<usize>) {
        groups.clear();
        for (word, peaks) in peaks.chunks(WORD).enumerate() {
            let mut marks = reaching::<L>(peaks, needed(least, groups.len(), k));
            while marks != 0 {
                groups.push(word * WORD + marks.trailing_zeros() as usize);
                marks &= marks - 1;
            }
        }
    }

    unsafe fn collect<L>(values: &[f32], first: usize, least: u32, k: usize, found: &mut Candidates) {
        for (word, values) in values.chunks(WORD).enumerate() {
            let mut marks = reaching::<L>(values, needed(least, found.values.len(), k));
            while marks != 0 {
                let at = marks.trailing_zeros() as usize;
                found.values.push(values[at]);
                found.indices.push(first + word * WORD + at);
                marks &= marks - 1;
            }
        }
    }

    unsafe fn keep_largest<L>(found: &mut Candidates, k: usize, low: u32) {
        let Candidates { values, indices } = found;
        if values.len() == k {
            return;
        }
        let least = search(values, k, 0, low);
        let (mut ties, mut kept) = (k - count_from(values, least + 1), 0);
        // Without branches: which candidates stay is as good as random.
        for position in 0..values.len() {
            let size = magnitude(values[position]);
            let is_kept_tie = (size == least) & (ties > 0);
            ties -= usize::from(is_kept_tie);
            (values[kept], indices[kept]) = (values[position], indices[position]);
            kept += usize::from((size > least) | is_kept_tie);
        }
        values.truncate(k);
        indices.truncate(k);
    }
}
