//! Loops that multiply codes, or floats, by their [`Scales`].

use smallvec::SmallVec;

use super::convert::Stored;
use super::elementwise::Instruction;
use super::lookahead::{INTERVAL, Lookahead};
use super::scales::{Rows, SPAN, Scales, Spare, each_vector};
use super::simd::{DOUBLES, LANES, LINE, Lanes, kernel};
use super::tensor::{Core, Tensor};
use crate::DType;
use crate::plan::Binary;

/// `(codes - offset) * (row's scale * factor) * column's scale`, with at least one of the scales.
pub struct Term {
    codes: Tensor,
    offset: f32,
    scales: Scales,
    factor: f32,
}

/// `floats * row's scale * column's scale`, for loops that go on from there.
pub struct Scaled {
    pub floats: Tensor,
    pub scales: Scales,
}

/// One term, or 0 plus one or two.
pub struct Decoding {
    terms: SmallVec<[Term; 1]>,
    is_sum: bool,
}

impl Term {
    /// Takes one from the front, and returns the rest.
    pub fn parse(instructions: &[Instruction]) -> Option<(Self, &[Instruction])> {
        use Binary::{Multiply, Subtract};
        use Instruction::{Binary as Op, Constant, Load};
        let [Load(codes), rest @ ..] = instructions else { return None };
        let is_byte = matches!(codes.dtype, DType::U8 | DType::I8) && codes.is_contiguous();
        if !is_byte && codes.plain().is_none() {
            return None;
        }
        let (offset, rest) = match *rest {
            [Constant(offset), Op(Subtract), ref rest @ ..] => (offset as f32, rest),
            _ => (0.0, rest),
        };
        let (mut scales, unscaled) = (Scales::default(), rest.len());
        let (factor, rest) = match rest {
            [Load(rows), Op(Multiply), rest @ ..] if scales.take_rows(rows) => (1.0, rest),
            [Load(rows), Constant(factor), Op(Multiply), Op(Multiply), rest @ ..]
                if scales.take_rows(rows) =>
            {
                (*factor as f32, rest)
            }
            _ => (1.0, rest),
        };
        let rest = match rest {
            [Load(columns), Op(Multiply), rest @ ..] if scales.take_columns(columns) => rest,
            _ => rest,
        };
        (rest.len() < unscaled && offset.abs() <= 256.0 && factor.abs() <= 1.0)
            .then(|| (Self { codes: codes.clone(), offset, scales, factor }, rest))
    }

    fn has_floats(&self) -> bool {
        self.codes.dtype == DType::F32
    }

    /// Adds any number of its values to as many totals, after which there is room for a vector.
    pub unsafe fn add_to(
        &self,
        (core, ahead): (&Core, &mut Lookahead),
        (start, count): (usize, usize),
        totals: *mut f64,
    ) {
        let (mut spare, mut done) = (Spare::uninit(), 0);
        while done < count {
            let stretch @ (at, len) =
                (start + done, self.scales.reach(start + done).min(count - done));
            let rows = self.scales.load(core, at, len, &mut spare);
            add_wide(core.level, self, stretch, &rows, totals.add(done), ahead);
            done += len;
        }
    }

    /// Its floats and their scales, if it is no more than their product.
    pub fn into_scaled(self) -> Option<Scaled> {
        let is_plain = self.has_floats() && self.offset.to_bits() == 0 && self.factor == 1.0;
        is_plain.then_some(Scaled { floats: self.codes, scales: self.scales })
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
            // Floats may be the target, which a sum's first term would overwrite.
            let (term, after) =
                Term::parse(rest).filter(|(term, _)| !(is_sum && term.has_floats()))?;
            terms.push(term);
            rest = match after {
                [Instruction::Binary(Binary::Add), rest @ ..] if is_sum => rest,
                [] if !is_sum => after,
                _ => return None,
            };
        }
        (rest.is_empty() && !terms.is_empty()).then_some(Self { terms, is_sum })
    }

    /// The longest stretch from `start`.
    pub fn reach(&self, start: usize) -> usize {
        self.terms.iter().fold(SPAN, |reach, term| reach.min(term.scales.reach(start)))
    }

    /// Stores a stretch. If the values are watched, it declines where one might not be finite.
    pub unsafe fn try_run(
        &self,
        (core, ahead): (&Core, &mut Lookahead),
        (start, count): (usize, usize),
        (values, are_watched): (*mut f32, bool),
    ) -> bool {
        let (mut spares, mut all) = ([Spare::uninit(); 2], SmallVec::<[Rows; 2]>::new());
        for (term, spare) in self.terms.iter().zip(&mut spares) {
            let rows = term.scales.load(core, start, count, spare);
            if are_watched && (term.has_floats() || !rows.are_tame(core, 1.0)) {
                return false;
            }
            all.push(rows);
        }
        for (index, (term, rows)) in self.terms.iter().zip(&all).enumerate() {
            // Adding -0 changes no bit.
            let first = (index == 0).then_some(if self.is_sum { 0.0 } else { -0.0 });
            decode(core.level, term, (start, count), rows, (values, first), ahead);
        }
        true
    }

    /// The same for any number of elements, with stores around the cache. It takes one term of
    /// bytes, and a target of f32 that is contiguous, or tiles of a matrix.
    pub unsafe fn try_run_around_cache(
        &self,
        core: &Core,
        (mut start, count): (usize, usize),
        target: &Tensor,
    ) -> bool {
        let ([term], mut spare) = (&self.terms[..], Spare::uninit()) else { return false };
        if self.is_sum || term.codes.dtype != DType::U8 {
            return false;
        }
        let end = start + count;
        while start < end {
            let mut count = term.scales.reach(start).min(end - start);
            let rows = term.scales.load(core, start, count, &mut spare);
            let gap = match target.pitch() {
                None => 0,
                Some(pitch) if target.run().0 == rows.width && target.in_even_runs(start) > 0 => {
                    count = count.min(target.in_even_runs(start));
                    count -= if count > rows.width { count % rows.width } else { 0 };
                    (pitch / size_of::<f32>()).wrapping_sub(rows.width)
                }
                _ => return false,
            };
            if !rows.are_tame(core, target.scale) {
                return false;
            }
            let to = Spaced { first: target.pointer(start).cast(), gap, scale: target.scale };
            stream(core.level, term, term.codes.pointer(start), &rows, to, count);
            start += count;
        }
        true
    }
}

/// Where a stretch goes: each row `gap` elements after the last one's end, times the loss scale.
#[derive(Clone, Copy)]
struct Spaced {
    first: *mut f32,
    gap: usize,
    scale: f32,
}

#[inline(always)]
unsafe fn stream_as<L: Lanes, const HAS_COLUMNS: bool>(
    term: &Term,
    codes: *const u8,
    rows: &Rows,
    Spaced { first: mut values, gap, scale: loss_scale }: Spaced,
    count: usize,
) {
    let (offset, factor) = (L::splat(term.offset), term.factor);
    let (mut at, mut row_end, mut scales) = (0, rows.first, rows.scales);
    while at < count {
        let (end, scale) = (row_end.min(count), *scales * factor);
        let columns = rows.columns.wrapping_add(rows.width).wrapping_sub(row_end);
        macro_rules! vector {
            ($at:expr, $lanes:expr) => {{
                let mut value = u8::load::<L>(codes.add($at), $lanes)
                    .binary(Binary::Subtract, offset)
                    .times(scale);
                if HAS_COLUMNS {
                    value = value
                        .binary(Binary::Multiply, f32::load(columns.wrapping_add($at), $lanes));
                }
                value.times(loss_scale).to_array()
            }};
        }
        if end - at < LANES {
            L::bypass_cache_with_few(&vector!(at, end - at)[..end - at], values.wrapping_add(at));
        } else {
            let head = values.wrapping_add(at).align_offset(LINE);
            if head > 0 {
                L::bypass_cache_with_few(&vector!(at, LANES)[..head], values.wrapping_add(at));
                at += head;
            }
            while at + LANES <= end {
                L::bypass_cache(vector!(at, LANES), values.wrapping_add(at).cast());
                at += LANES;
            }
            if at < end {
                let last = vector!(end - LANES, LANES);
                L::bypass_cache_with_few(&last[LANES - (end - at)..], values.wrapping_add(at));
            }
        }
        (at, row_end) = (end, row_end + rows.width);
        (values, scales) = (values.wrapping_add(gap), scales.add(rows.step));
    }
}

/// What a loop does with its values.
trait Destination: Copy {
    unsafe fn take<L: Lanes>(self, values: L, at: usize, lanes: usize);
}

/// Stores them plus a number.
#[derive(Clone, Copy)]
struct Replace(*mut f32, f32);

#[derive(Clone, Copy)]
struct Add(*mut f32);

/// Adds them to totals that have room for whole vectors.
#[derive(Clone, Copy)]
struct AddWide(*mut f64);

impl Destination for Replace {
    #[inline(always)]
    unsafe fn take<L: Lanes>(self, values: L, at: usize, lanes: usize) {
        f32::store(L::splat(self.1).binary(Binary::Add, values), self.0.add(at), lanes);
    }
}

impl Destination for Add {
    #[inline(always)]
    unsafe fn take<L: Lanes>(self, values: L, at: usize, lanes: usize) {
        let before = f32::load::<L>(self.0.add(at), lanes);
        f32::store(before.binary(Binary::Add, values), self.0.add(at), lanes);
    }
}

impl Destination for AddWide {
    #[inline(always)]
    unsafe fn take<L: Lanes>(self, mut values: L, at: usize, lanes: usize) {
        if lanes < LANES {
            values = L::load_first(values.to_array().as_ptr(), lanes);
        }
        let (totals, halves) = (self.0.add(at).cast::<[f64; DOUBLES]>(), values.to_f64());
        for half in 0..2 {
            *totals.add(half) = L::mul_add_f64(1.0, halves[half], *totals.add(half));
        }
    }
}

#[inline(always)]
unsafe fn decode_as<L: Lanes, S: Stored, const HAS_COLUMNS: bool>(
    term: &Term,
    (start, count): (usize, usize),
    rows: &Rows,
    destination: impl Destination,
    ahead: &mut Lookahead,
) {
    let (codes, factor) = (term.codes.pointer(start).cast::<S>(), term.factor);
    let offset = L::splat(term.offset);
    each_vector! { rows, count, ahead, |scale, columns| {
        let scale = scale * factor;
    } |at, lanes| {
        let mut values = S::load::<L>(codes.add(at), lanes).binary(Binary::Subtract, offset).times(scale);
        if HAS_COLUMNS {
            values = values.binary(Binary::Multiply, f32::load(columns.wrapping_add(at), lanes));
        }
        destination.take(values, at, lanes);
    }}
}

#[inline(always)]
unsafe fn decode_to<L: Lanes>(
    term: &Term,
    stretch: (usize, usize),
    rows: &Rows,
    to: impl Destination,
    ahead: &mut Lookahead,
) {
    match (term.codes.dtype, rows.columns.is_null()) {
        (DType::U8, true) => decode_as::<L, u8, false>(term, stretch, rows, to, ahead),
        (DType::U8, false) => decode_as::<L, u8, true>(term, stretch, rows, to, ahead),
        (DType::I8, true) => decode_as::<L, i8, false>(term, stretch, rows, to, ahead),
        (DType::I8, false) => decode_as::<L, i8, true>(term, stretch, rows, to, ahead),
        (_, true) => decode_as::<L, f32, false>(term, stretch, rows, to, ahead),
        (_, false) => decode_as::<L, f32, true>(term, stretch, rows, to, ahead),
    }
}

kernel! {
    unsafe fn stream<L>(term: &Term, codes: *const u8, rows: &Rows, to: Spaced, count: usize) {
        match rows.columns.is_null() {
            true => stream_as::<L, false>(term, codes, rows, to, count),
            false => stream_as::<L, true>(term, codes, rows, to, count),
        }
    }

    /// Adds a term to the number in `to`, or else to the values there.
    unsafe fn decode<L>(
        term: &Term,
        stretch: (usize, usize),
        rows: &Rows,
        to: (*mut f32, Option<f32>),
        ahead: &mut Lookahead,
    ) {
        match to {
            (values, Some(first)) => decode_to::<L>(term, stretch, rows, Replace(values, first), ahead),
            (values, None) => decode_to::<L>(term, stretch, rows, Add(values), ahead),
        }
    }

    unsafe fn add_wide<L>(term: &Term, stretch: (usize, usize), rows: &Rows, totals: *mut f64, ahead: &mut Lookahead) {
        decode_to::<L>(term, stretch, rows, AddWide(totals), ahead)
    }
}
