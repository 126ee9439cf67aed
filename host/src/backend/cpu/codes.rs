//! Loops for the two formulas of block quantisation: floats to codes, and back, with a scale for
//! each row. They give the bits that `registers` would, which pays for each short row it starts.
//!
//! Each may decline a stretch with unusual values, which `registers` then takes.

use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::convert::{Stored, any_at_least};
use super::elementwise::Instruction;
use super::lookahead::{INTERVAL, Lookahead};
use super::simd::{LANES, LINE, Lanes, kernel};
use super::tensor::{Core, Tensor};
use crate::DType;
use crate::plan::{Binary, Unary};

/// The most elements in a stretch. Their scales are loaded at once.
pub const SPAN: usize = 4096;
/// The most rows that a stretch touches.
const ROWS: usize = SPAN / LANES + 1;
/// Adding this to a small float leaves the nearest whole number in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;
/// With a scale from its reciprocal up to this, no step of a division by multiply-adds underflows.
const TAME_SCALE: f32 = (1u128 << 90) as f32;

/// A tensor with one value for each row of `width` elements.
struct Scales {
    column: Tensor,
    width: usize,
}

/// The scales of a stretch of elements.
struct Rows {
    scales: *const f32,
    /// How many elements the first row has left.
    first: usize,
    width: usize,
}

impl Scales {
    fn of(tensor: &Tensor) -> Option<Self> {
        let (column, width) = tensor.without_repeats()?;
        (width >= LANES).then_some(Self { column, width })
    }

    /// Returns how many rows there are, too.
    unsafe fn load(
        &self,
        core: &Core,
        start: usize,
        count: usize,
        spare: *mut f32,
    ) -> (Rows, usize) {
        let (row, width) = (start / self.width, self.width);
        let rows = (start + count).div_ceil(width) - row;
        let scales = self.column.load(core, row, rows, spare);
        (Rows { scales, first: (row + 1) * width - start, width }, rows)
    }
}

/// Runs `$row` for each row with its `$scale`, and in that `$vector` for each vector.
macro_rules! each_vector {
    ($rows:expr, $count:expr, $ahead:expr, |$scale:ident| { $($row:tt)* } |$at:ident, $lanes:ident| $vector:block) => {{
        let (mut $at, mut end, mut scales, mut asked) = (0, $rows.first.min($count), $rows.scales, 0);
        while $at < $count {
            while asked < end {
                $ahead.advance();
                asked += INTERVAL;
            }
            let $scale = *scales;
            $($row)*
            while end - $at >= 4 * LANES {
                for _ in 0..4 {
                    let $lanes = LANES;
                    $vector
                    $at += LANES;
                }
            }
            while $at < end {
                let $lanes = LANES.min(end - $at);
                $vector
                $at += $lanes;
            }
            (end, scales) = ($count.min(end + $rows.width), scales.add(1));
        }
    }};
}

/// `round(source / scale) + offset`
pub struct Encoding {
    source: Tensor,
    scales: Scales,
    offset: f32,
}

impl Encoding {
    pub fn recognize(instructions: &[Instruction]) -> Option<Self> {
        use Instruction as I;
        let [
            I::Load(source),
            I::Load(scales),
            I::Binary(Binary::Divide),
            I::Unary(Unary::Round),
            rest @ ..,
        ] = instructions
        else {
            return None;
        };
        let offset = match *rest {
            [] => 0.0,
            [I::Constant(offset), I::Binary(Binary::Add)] if offset.fract() == 0.0 => offset as f32,
            _ => return None,
        };
        Some(Self { scales: Scales::of(scales)?, source: source.clone(), offset })
    }

    /// Stores a stretch of codes, as a byte each. It declines unless all are from `low` to `high`.
    pub unsafe fn try_run(
        &self,
        (core, ahead): (&Core, &mut Lookahead),
        (start, count): (usize, usize),
        [low, high]: [f32; 2],
        codes: *mut u8,
    ) -> bool {
        let mut spare = MaybeUninit::<[f32; SPAN + ROWS]>::uninit();
        let (spare, reach) =
            (spare.as_mut_ptr().cast::<f32>(), (self.offset - low).min(high - self.offset));
        // A non-finite input is out of range, so it needs no check of its own.
        let values = match self.source.direct(start) {
            Some(values) => values,
            None => self.source.load(core, start, count, spare),
        };
        let (rows, _) = self.scales.load(core, start, count, spare.add(SPAN));
        reach >= 0.0
            && encode(core.level, values, &rows, [self.offset, reach + 0.5], codes, count, ahead)
    }
}

/// `(codes - offset) * (scale * factor)`
struct Term {
    codes: Tensor,
    offset: f32,
    scales: Scales,
    factor: f32,
}

/// One term, or 0 plus one or two.
pub struct Decoding {
    terms: SmallVec<[Term; 1]>,
    is_sum: bool,
}

impl Term {
    /// Takes one from the front, and returns the rest.
    fn parse(instructions: &[Instruction]) -> Option<(Self, &[Instruction])> {
        use Instruction as I;
        let [I::Load(codes), rest @ ..] = instructions else { return None };
        let (offset, rest) = match *rest {
            [I::Constant(offset), I::Binary(Binary::Subtract), ref rest @ ..] => {
                (offset as f32, rest)
            }
            _ => (0.0, rest),
        };
        let [I::Load(scales), rest @ ..] = rest else { return None };
        let (factor, rest) = match *rest {
            [I::Constant(factor), I::Binary(Binary::Multiply), ref rest @ ..] => {
                (factor as f32, rest)
            }
            _ => (1.0, rest),
        };
        let [I::Binary(Binary::Multiply), rest @ ..] = rest else { return None };
        let fits = matches!(codes.dtype, DType::U8 | DType::I8) && codes.is_contiguous();
        let scales =
            Scales::of(scales).filter(|_| fits && offset.abs() <= 256.0 && factor.abs() <= 1.0)?;
        Some((Self { codes: codes.clone(), offset, scales, factor }, rest))
    }

    /// None if a value might not be finite.
    unsafe fn tame_rows(
        &self,
        core: &Core,
        start: usize,
        count: usize,
        spare: *mut f32,
    ) -> Option<Rows> {
        let (rows, len) = self.scales.load(core, start, count, spare);
        (!any_at_least(core.level, rows.scales, len, TAME_SCALE.to_bits())).then_some(rows)
    }
}

impl Decoding {
    pub fn recognize(instructions: &[Instruction]) -> Option<Self> {
        let (is_sum, mut rest) = match instructions {
            [Instruction::Constant(zero), rest @ ..] if zero.to_bits() == 0 => (true, rest),
            _ => (false, instructions),
        };
        let mut terms = SmallVec::new();
        while !rest.is_empty() && terms.len() < 2 {
            let (term, after) = Term::parse(rest)?;
            terms.push(term);
            rest = match after {
                [Instruction::Binary(Binary::Add), rest @ ..] if is_sum => rest,
                [] if !is_sum => after,
                _ => return None,
            };
        }
        (rest.is_empty() && !terms.is_empty()).then_some(Self { terms, is_sum })
    }

    /// Stores a stretch. It declines if a result might not be finite.
    pub unsafe fn try_run(
        &self,
        (core, ahead): (&Core, &mut Lookahead),
        (start, count): (usize, usize),
        values: *mut f32,
    ) -> bool {
        let mut spare = MaybeUninit::<[[f32; ROWS]; 2]>::uninit();
        let mut all = SmallVec::<[Rows; 2]>::new();
        for (index, term) in self.terms.iter().enumerate() {
            let spare = spare.as_mut_ptr().cast::<f32>().add(index * ROWS);
            let Some(rows) = term.tame_rows(core, start, count, spare) else { return false };
            all.push(rows);
        }
        for (index, (term, rows)) in self.terms.iter().zip(&all).enumerate() {
            // Adding -0 changes no bit.
            let first = (index == 0).then_some(if self.is_sum { 0.0 } else { -0.0 });
            decode(
                core.level,
                term,
                term.codes.pointer(start),
                rows,
                (values, first),
                count,
                ahead,
            );
        }
        true
    }

    /// The same for any number of elements, with stores around the cache. It takes only one term of u8.
    pub unsafe fn try_run_around_cache(
        &self,
        core: &Core,
        (start, count): (usize, usize),
        values: *mut f32,
    ) -> bool {
        let [term] = &self.terms[..] else { return false };
        let mut spare = MaybeUninit::<[f32; ROWS]>::uninit();
        !self.is_sum
            && term.codes.dtype == DType::U8
            && (0..count).step_by(SPAN).all(|done| {
                let (start, count) = (start + done, SPAN.min(count - done));
                let rows = term.tame_rows(core, start, count, spare.as_mut_ptr().cast());
                rows.inspect(|rows| {
                    stream(
                        core.level,
                        term,
                        term.codes.pointer(start),
                        rows,
                        values.add(done),
                        count,
                    )
                })
                .is_some()
            })
    }
}

#[inline(always)]
unsafe fn decode_as<L: Lanes, S: Stored, const ADDS: bool>(
    term: &Term,
    codes: *const S,
    rows: &Rows,
    (values, first): (*mut f32, f32),
    count: usize,
    ahead: &mut Lookahead,
) {
    let (offset, first) = (L::splat(term.offset), L::splat(first));
    each_vector!(
        rows,
        count,
        ahead,
        |scale| {
            let scale = scale * term.factor;
        } | at,
        lanes | {
            let value =
                S::load::<L>(codes.add(at), lanes).binary(Binary::Subtract, offset).times(scale);
            let before = if ADDS { f32::load(values.add(at), lanes) } else { first };
            f32::store(before.binary(Binary::Add, value), values.add(at), lanes);
        }
    );
}

kernel! {
    /// Returns whether each quotient's magnitude was below `limit`.
    unsafe fn encode<L>(
        values: *const f32,
        rows: &Rows,
        numbers: [f32; 2],
        codes: *mut u8,
        count: usize,
        ahead: &mut Lookahead,
    ) -> bool {
        let ([offset, limit], mut peak) = (numbers, L::splat(0.0));
        let (rounder, offset) = (L::splat(ROUNDER), L::splat(offset));
        each_vector!(rows, count, ahead, |scale| {
            let is_tame = (TAME_SCALE.recip()..TAME_SCALE).contains(&scale);
            let (reciprocal, negated) = (L::splat(scale.recip()), L::splat(-scale));
        } |at, lanes| {
            let x = f32::load::<L>(values.add(at), lanes);
            let quotient = if is_tame {
                // One correction by the exact remainder gives the rounded quotient (Markstein).
                let guess = x.binary(Binary::Multiply, reciprocal);
                guess.mul_add(negated, x).mul_add(reciprocal, guess)
            } else {
                x.binary(Binary::Divide, L::splat(scale))
            };
            peak = peak.peak(quotient);
            let whole = quotient.binary(Binary::Add, rounder).binary(Binary::Add, offset);
            codes.add(at).copy_from_nonoverlapping(whole.lowest_bytes().as_ptr(), lanes);
        });
        peak.at_least(limit.to_bits()) == 0
    }

    /// Stores whole cache lines around the cache, so a vector may have the ends of two rows.
    unsafe fn stream<L>(term: &Term, codes: *const u8, rows: &Rows, values: *mut f32, count: usize) {
        const IS_FIRST: [[f32; LANES]; 2] = [[1.0; LANES], [0.0; LANES]];
        let (mut at, mut end, mut scale) = (0, rows.first, rows.scales);
        let (offset, head) = (L::splat(term.offset), values.align_offset(LINE));
        while at < count {
            let mut scales = L::splat(*scale * term.factor);
            while at >= head && at + LANES <= end.min(count) {
                let vector = u8::load::<L>(codes.add(at), LANES).binary(Binary::Subtract, offset);
                L::bypass_cache(vector.binary(Binary::Multiply, scales).to_array(), values.add(at).cast());
                at += LANES;
            }
            if at < end.min(count) {
                let lanes = (count - at).min(if at < head { head } else { LANES });
                if at + lanes > end {
                    let is_first = L::load(IS_FIRST.as_flattened()[LANES - (end - at)..].as_ptr());
                    scales = is_first.select(scales, L::splat(*scale.add(1) * term.factor));
                }
                if lanes == LANES {
                    let vector = u8::load::<L>(codes.add(at), LANES).binary(Binary::Subtract, offset);
                    L::bypass_cache(vector.binary(Binary::Multiply, scales).to_array(), values.add(at).cast());
                } else {
                    let vector = u8::load::<L>(codes.add(at), lanes).binary(Binary::Subtract, offset);
                    vector.binary(Binary::Multiply, scales).store_first(values.add(at), lanes);
                }
                at += lanes;
            }
            if at >= end {
                (end, scale) = (end + rows.width, scale.add(1));
            }
        }
    }

    /// Adds a term to the number in `to`, or else to the values there.
    unsafe fn decode<L>(
        term: &Term,
        codes: *const u8,
        rows: &Rows,
        to: (*mut f32, Option<f32>),
        count: usize,
        ahead: &mut Lookahead,
    ) {
        let (start, signed) = ((to.0, to.1.unwrap_or(0.0)), codes.cast::<i8>());
        match (term.codes.dtype, to.1) {
            (DType::U8, Some(_)) => decode_as::<L, u8, false>(term, codes, rows, start, count, ahead),
            (DType::U8, None) => decode_as::<L, u8, true>(term, codes, rows, start, count, ahead),
            (_, Some(_)) => decode_as::<L, i8, false>(term, signed, rows, start, count, ahead),
            (_, None) => decode_as::<L, i8, true>(term, signed, rows, start, count, ahead),
        }
    }
}
