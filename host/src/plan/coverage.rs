//! Tells when views have covered the start of a buffer between them, as the tiles of a matrix do.

use std::cmp::Reverse;

use super::{Dim, View, merged_dims};

/// With more than this many side by side, it stops looking.
const MOST_OPEN: usize = 256;

/// `rows` runs of `run` elements, `pitch` apart.
#[derive(Clone, Copy)]
struct Rectangle {
    start: usize,
    run: usize,
    rows: usize,
    pitch: usize,
}

impl Rectangle {
    /// The view's elements, in whatever order it visits them.
    fn of(view: &View) -> Option<Self> {
        let mut dims = view.dims.clone();
        dims.retain(|dim| dim.stride > 0);
        dims.sort_by_key(|dim| Reverse(dim.stride));
        let (rows, pitch, run) = match merged_dims(&dims)[..] {
            [] => (1, 0, 1),
            [Dim { size, stride: 1 }] => (1, 0, size),
            [Dim { size, stride }] => (size, stride, 1),
            [down, Dim { size, stride: 1 }] if size < down.stride => (down.size, down.stride, size),
            _ => return None,
        };
        Some(Self { start: view.offset, run, rows, pitch })
    }

    fn end(self) -> usize {
        self.start + (self.rows - 1) * self.pitch + self.run
    }

    /// It may say no where it can't tell.
    fn is_apart_from(self, other: Self) -> bool {
        let (first, second) = if self.start <= other.start { (self, other) } else { (other, self) };
        let pitch = first.pitch.max(second.pitch);
        first.end() <= second.start
            || pitch > 0 && [first, second].iter().all(|it| it.rows == 1 || it.pitch == pitch) && {
                let column = (second.start - first.start) % pitch;
                column >= first.run && column + second.run <= pitch
            }
    }
}

#[derive(Clone, Default)]
pub struct Coverage {
    /// Every element before this one is covered.
    pub end: usize,
    /// What is covered after that. None overlaps another.
    open: Vec<Rectangle>,
}

impl Coverage {
    pub fn starting_at(end: usize) -> Self {
        Self { end, open: Vec::new() }
    }

    pub fn add(&mut self, view: &View) {
        let span = view.span();
        if span.end <= self.end || span.is_empty() {
            return;
        }
        if span.start <= self.end && view.is_dense() {
            *self = Self::starting_at(span.end);
            return;
        }
        let is_new = |new: &Rectangle| self.open.iter().all(|old| old.is_apart_from(*new));
        let has_room = span.start >= self.end && self.open.len() < MOST_OPEN;
        let Some(new) = Rectangle::of(view).filter(|new| has_room && is_new(new)) else { return };
        self.open.push(new);
        let end = self.open.iter().map(|each| each.end()).max().unwrap_or(0);
        if self.end + self.open.iter().map(|each| each.rows * each.run).sum::<usize>() == end {
            *self = Self::starting_at(end);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::plan::Buffers;

    fn part(pitch: usize, [top, rows]: [usize; 2], [left, columns]: [usize; 2]) -> View {
        let matrix = View::contiguous(Buffers::STATUS, 0, &[24 / pitch, pitch]);
        matrix.slice(0, top, rows, 1).unwrap().slice(1, left, columns, 1).unwrap()
    }

    #[test]
    fn tiles_side_by_side_cover_their_rows() {
        let mut coverage = Coverage::default();
        let mut transposed = part(6, [0, 3], [0, 4]);
        transposed.transpose();
        let rest = [part(6, [0, 1], [4, 2]), part(6, [1, 2], [4, 2]), part(6, [3, 1], [0, 6])];
        let ends = [transposed].into_iter().chain(rest).map(|view| {
            coverage.add(&view);
            coverage.end
        });
        assert_eq!(Vec::from_iter(ends), [0, 0, 18, 24]);
    }

    #[test]
    fn it_never_claims_an_element_that_no_view_had() {
        let (mut random, mut closed) = (ChaCha8Rng::seed_from_u64(0), 0);
        for _ in 0..20_000 {
            let (mut coverage, mut seen) = (Coverage::default(), [false; 24]);
            for _ in 0..6 {
                let pitch = [3, 4, 4, 4, 12][random.random_range(0..5)];
                let [down, across] = [24 / pitch, pitch].map(|size| {
                    let start = random.random_range(0..size) * random.random_range(0..2);
                    [start, random.random_range(1..=size - start)]
                });
                for row in down[0]..down[0] + down[1] {
                    seen[row * pitch + across[0]..][..across[1]].fill(true);
                }
                let (view, before) = (part(pitch, down, across), coverage.end);
                coverage.add(&view);
                closed += usize::from(coverage.end > before && !view.is_dense());
                assert!(!seen[..coverage.end].contains(&false));
            }
        }
        assert!(closed > 20, "{closed}");
    }
}
