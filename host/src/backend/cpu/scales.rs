//! The scales of block quantisation: one for each row, and one for each column of a tile.
//!
//! `encoding` and `decoding` have loops for its formulas. They give the bits that `registers`
//! would, which pays for each short row it starts. Each may decline a stretch with unusual values,
//! which `registers` then takes.

use std::mem::MaybeUninit;

use super::convert::any_at_least;
use super::simd::LANES;
use super::tensor::{Core, Tensor};
use crate::plan::Each;

/// The most elements in a stretch. Their scales are loaded at once.
pub const SPAN: usize = 4096;
/// The most rows that a stretch touches.
const ROWS: usize = SPAN / LANES + 1;
const WIDEST_TILE: usize = 512;
/// With a row's scale from its reciprocal up to this, no step of a division by multiply-adds
/// underflows.
pub const TAME_SCALE: f32 = (1u128 << 90) as f32;
/// A byte times a tame scale and less than this is finite.
const TAME_COLUMN: f32 = (1 << 24) as f32;

/// Room for the values of a stretch, in whole cache lines.
#[repr(align(64))]
pub struct Stretch([MaybeUninit<f32>; SPAN]);

impl Stretch {
    #[inline(always)]
    pub fn new() -> Self {
        Self([MaybeUninit::uninit(); SPAN])
    }

    pub fn floats(&mut self) -> *mut f32 {
        self.0.as_mut_ptr().cast()
    }
}

/// Room for the scales of a stretch.
pub type Spare = MaybeUninit<[f32; ROWS + WIDEST_TILE]>;

#[derive(Default)]
pub struct Scales {
    width: usize,
    /// A value for each row.
    rows: Option<Tensor>,
    /// A row of values for each tile, and how many elements a tile has.
    columns: Option<(Tensor, usize)>,
}

/// The scales of a stretch of elements.
pub struct Rows {
    pub scales: *const f32,
    /// From one row's scale to the next. It is 0 where they have none, and so take 1.
    pub step: usize,
    count: usize,
    /// Null if there are none.
    pub columns: *const f32,
    /// How many elements the first row has left.
    pub first: usize,
    pub width: usize,
}

impl Scales {
    /// Takes the tensor if it has one value for each row.
    pub fn take_rows(&mut self, tensor: &Tensor) -> bool {
        let Some((rows, width @ LANES..)) = tensor.without_repeats() else { return false };
        (self.rows, self.width) = (Some(rows), width);
        true
    }

    /// Takes the tensor if it has one value for each column of a tile.
    pub fn take_columns(&mut self, tensor: &Tensor) -> bool {
        let fits = |&(_, [_, width]): &(_, [usize; 2])| {
            (LANES..=WIDEST_TILE).contains(&width) && (self.rows.is_none() || self.width == width)
        };
        let Some((columns, [height, width])) = tensor.without_repeated_rows().filter(fits) else {
            return false;
        };
        (self.columns, self.width) = (Some((columns, height * width)), width);
        true
    }

    /// Whether it has scales only for rows, or only for columns, and of this width.
    pub fn are_only(&self, each: Each, width: usize) -> bool {
        let has = [self.rows.is_some(), self.columns.is_some()];
        self.width == width && has == [each == Each::Row, each == Each::Column]
    }

    /// The longest stretch from `start`. None crosses tiles.
    pub fn reach(&self, start: usize) -> usize {
        self.columns.as_ref().map_or(SPAN, |(_, area)| SPAN.min(area - start % area))
    }

    pub unsafe fn load(&self, core: &Core, start: usize, len: usize, spare: &mut Spare) -> Rows {
        let (row, width, spare) =
            (start / self.width, self.width, spare.as_mut_ptr().cast::<f32>());
        let (scales, step, count) = match &self.rows {
            Some(rows) => {
                let count = (start + len).div_ceil(width) - row;
                (rows.load(core, row, count, spare), 1, count)
            }
            None => (std::ptr::from_ref(&1.0), 0, 1),
        };
        let columns = self.columns.as_ref().map_or(std::ptr::null(), |(columns, area)| {
            columns.load(core, start / area * width, width, spare.add(ROWS))
        });
        Rows { scales, step, count, columns, first: (row + 1) * width - start, width }
    }
}

impl Rows {
    /// Whether any byte times these scales, and then the loss scale, is finite.
    pub unsafe fn are_tame(&self, core: &Core, loss_scale: f32) -> bool {
        let reach =
            |values, count, limit: f32| any_at_least(core.level, values, count, limit.to_bits());
        !reach(self.scales, self.count, TAME_SCALE / loss_scale.max(1.0))
            && (f32::MIN_POSITIVE..TAME_SCALE).contains(&loss_scale)
            && (self.columns.is_null() || !reach(self.columns, self.width, TAME_COLUMN))
    }
}

/// Runs `$row` for each row with its `$scale`, and in that `$block` for each few `$vectors`. The
/// scale of the element `$at`'s column is that far from `$columns`.
macro_rules! each_block {
    ($rows:expr, $count:expr, $ahead:expr, |$scale:ident, $columns:ident| { $($row:tt)* }
        |$at:ident, $vectors:ident, $lanes:ident| $block:block) => {{
        let (mut $at, mut row_end, mut scales, mut asked) = (0, $rows.first, $rows.scales, 0);
        let (width, step, columns) = ($rows.width, $rows.step, $rows.columns);
        while $at < $count {
            let end = row_end.min($count);
            while asked < end {
                $ahead.advance();
                asked += INTERVAL;
            }
            let ($scale, $columns) = (*scales, columns.wrapping_add(width).wrapping_sub(row_end));
            $($row)*
            while end - $at >= 4 * LANES {
                const $vectors: usize = 4;
                let $lanes = LANES;
                $block
                $at += 4 * LANES;
            }
            while $at < end {
                const $vectors: usize = 1;
                let $lanes = LANES.min(end - $at);
                $block
                $at += $lanes;
            }
            (row_end, scales) = (row_end + width, scales.add(step));
        }
    }};
}

/// The same, a vector at a time.
macro_rules! each_vector {
    ($rows:expr, $count:expr, $ahead:expr, |$scale:ident, $columns:ident| { $($row:tt)* }
        |$at:ident, $lanes:ident| $vector:block) => {
        $crate::backend::cpu::scales::each_block! { $rows, $count, $ahead, |$scale, $columns| { $($row)* }
        |first, VECTORS, $lanes| {
            for vector in 0..VECTORS {
                let $at = first + vector * LANES;
                $vector
            }
        }}
    };
}

pub(super) use {each_block, each_vector};
