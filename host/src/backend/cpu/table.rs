//! Searches a small table, or looks up its entries. Both permute vectors of entries, since a load
//! for each lane would take several times as long.

use std::ops::Range;

use super::convert::Stored;
use super::elementwise::{Evaluator, Program};
use super::lookahead::{INTERVAL, Lookahead};
use super::simd::{LANES, Lanes, kernel};
use super::tensor::{Core, Tensor};
use crate::plan::{Binary, LONGEST_TABLE, TableUse};

type Vector = [f32; LANES];

/// A search's rounds have twice a table's entries, and the first few leave a vector part empty.
const MOST_VECTORS: usize = 2 * LONGEST_TABLE / LANES + LANES.ilog2() as usize;

pub struct Table {
    pub entries: Tensor,
    pub usage: TableUse,
}

impl Table {
    pub unsafe fn apply(
        &self,
        evaluator: &mut Evaluator,
        target: &Tensor,
        source: &Program,
        range: Range<usize>,
    ) {
        let (vectors, len, usage) = (self.vectors(&evaluator.core), self.entries.len, self.usage);
        evaluator.assign_with(target, source, range, |evaluator, values, results, count| {
            let (level, ahead) = (evaluator.core.level, &mut evaluator.lookahead);
            consult(level, usage, (&vectors, len), (values, results), count, ahead);
        });
    }

    /// For a search, these are the entries that each of its rounds may compare with, in turn. For a
    /// look-up, the last entry fills its vector.
    unsafe fn vectors(&self, core: &Core) -> [Vector; MOST_VECTORS] {
        let (mut vectors, len) = ([[f32::INFINITY; LANES]; MOST_VECTORS], self.entries.len);
        let mut rest = vectors.as_flattened_mut();
        let fill = |places: &mut [f32], first: usize, step: usize| {
            for (place, at) in places.iter_mut().zip((first..len).step_by(step)) {
                *place = self.entries.get(core, at) as f32;
            }
        };
        if self.usage == TableUse::LookUp {
            fill(rest, 0, 1);
            let last = rest[len - 1];
            rest[len..len.next_multiple_of(LANES)].fill(last);
            return vectors;
        }
        for round in 0..=len.ilog2() {
            let (places, reach);
            ((places, rest), reach) =
                (rest.split_at_mut(LANES.max(1 << round)), 1 << (len.ilog2() - round));
            fill(places, reach - 1, 2 * reach);
        }
        vectors
    }
}

#[inline(always)]
unsafe fn entries_at<L: Lanes>(vectors: &[Vector], positions: L) -> L {
    let mut found = L::from_array(vectors[0]).permute(positions);
    for index in 1..vectors.len() {
        let within = positions.binary(Binary::Subtract, L::splat((index * LANES) as f32));
        let is_before = within.binary(Binary::Less, L::splat(0.0));
        found = is_before.select(found, L::from_array(vectors[index]).permute(within));
    }
    found
}

#[inline(always)]
unsafe fn search<L: Lanes>(mut vectors: &[Vector], len: usize, x: L) -> L {
    let mut found = L::splat(vectors[0][0]).binary(Binary::Less, x);
    vectors = &vectors[1..];
    for round in 1..=len.ilog2() {
        let entries;
        (entries, vectors) = vectors.split_at((1usize << round).div_ceil(LANES));
        found = found.mul_add(L::splat(2.0), entries_at(entries, found).binary(Binary::Less, x));
    }
    found
}

/// With constants for `usage` and `len`, the entries stay in registers.
#[inline(always)]
unsafe fn each_vector<L: Lanes>(
    usage: TableUse,
    (vectors, len): (&[Vector], usize),
    (values, results): (*const f32, *mut f32),
    count: usize,
    ahead: &mut Lookahead,
) {
    macro_rules! take {
        ($at:expr, $lanes:expr) => {
            let x: L = f32::load(values.add($at), $lanes);
            let found = match usage {
                TableUse::Search => search(vectors, len, x),
                TableUse::LookUp => entries_at(&vectors[..len.div_ceil(LANES)], x),
            };
            f32::store(x.binary(Binary::Equal, x).select(found, x), results.add($at), $lanes);
        };
    }
    let whole = count - count % LANES;
    for first in (0..whole).step_by(INTERVAL) {
        ahead.advance();
        for at in (first..whole.min(first + INTERVAL)).step_by(LANES) {
            take!(at, LANES);
        }
    }
    if whole < count {
        take!(whole, count - whole);
    }
}

kernel! {
    unsafe fn consult<L>(
        usage: TableUse,
        table: (&[Vector; MOST_VECTORS], usize),
        ends: (*const f32, *mut f32),
        count: usize,
        ahead: &mut Lookahead,
    ) {
        use TableUse::{LookUp, Search};
        // Padded tables of these lengths are alike.
        match (usage, table) {
            (Search, (vectors, 2..=3)) => each_vector::<L>(Search, (vectors, 3), ends, count, ahead),
            (Search, (vectors, 4..=7)) => each_vector::<L>(Search, (vectors, 7), ends, count, ahead),
            (Search, (vectors, 8..=15)) => each_vector::<L>(Search, (vectors, 15), ends, count, ahead),
            (Search, (vectors, len)) => each_vector::<L>(Search, (vectors, len), ends, count, ahead),
            (LookUp, (vectors, 1..=LANES)) => each_vector::<L>(LookUp, (vectors, LANES), ends, count, ahead),
            (LookUp, (vectors, len)) => each_vector::<L>(LookUp, (vectors, len), ends, count, ahead),
        }
    }
}
