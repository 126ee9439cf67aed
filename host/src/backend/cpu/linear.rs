//! `target = a x + b y`, in one loop with its casts, loss scale and checks.
//!
//! Most of a hook's traffic to memory has this form: residuals, momentum, averaging, casts.
//! The interpreter gives the same bits, but reads memory as one stream, which is slower.

use half::{bf16, f16};

use super::convert::Stored;
use super::scalar::has_exact_reciprocal;
use super::simd::{LANES, LINE, Lanes, kernel};
use super::tensor::{Binder, Core, Tensor};
use crate::DType;
use crate::plan::overflow_bits;
use crate::plan::{Binary, Expr, Flag, Term};

/// Stores to a tensor with this many bytes go around the cache. They would not stay in it
/// for long, and a cached store first has to fetch the line that it overwrites.
const BYPASS_BYTES: usize = 256 << 10;

/// Streams that the loop takes turns on. The processor fetches ahead in each, and so has more
/// loads under way than one stream would give it.
const STREAMS: usize = 4;
/// Elements in a stream's turn, so that even 16-bit stores fill a line before the next.
const TURN: usize = 2 * LANES;
const PAGE_ELEMENTS: usize = 1024;

enum Scalar {
    Constant(f32),
    Element(Tensor),
}

/// A tensor, multiplied or divided by up to two scalars.
struct Addend {
    tensor: Tensor,
    steps: Vec<(Binary, Scalar)>,
}

/// The most common form: f32 throughout, with finite constants for factors, and no loss scale.
pub struct PlainSum {
    pub target: Tensor,
    pub x: Tensor,
    pub y: Tensor,
    pub factors: [f32; 2],
}

pub struct Linear {
    target: Tensor,
    x: Addend,
    /// Only where it and the target are f32.
    y: Option<Addend>,
    signs: [f32; 2],
    bypasses_cache: bool,
}

/// Each factor is applied in turn, so that rounding matches the interpreter's.
#[derive(Clone, Copy)]
struct Factors {
    unscale: f32,
    first: f32,
    divides_by_first: bool,
    second: f32,
}

/// Where the loop reads and writes.
#[derive(Clone, Copy)]
struct Run {
    x: *const u8,
    y: *const f32,
    target: *mut u8,
    count: usize,
    dtypes: [DType; 2],
    x_factors: Factors,
    y_factors: Factors,
    scale: f32,
    /// An x whose magnitude has at least these bits is loaded as 0.
    x_limit: u32,
    bypasses_cache: bool,
}

/// For each thing that the loop checks, its largest magnitude, or whether that is too large.
#[derive(Clone, Copy)]
struct Checks<T> {
    x: T,
    target: T,
}

impl Linear {
    /// `is_read_next` says that a later op of the pass reads the target.
    pub fn recognize(
        target: &Tensor,
        source: &Expr,
        binder: Binder,
        is_read_next: bool,
    ) -> Option<Self> {
        let (first, rest) = Addend::parse(&source.terms, binder)?;
        let (mut x, mut y, mut signs) = (first, None, [1.0, 1.0]);
        if !rest.is_empty() {
            let (second, rest) = Addend::parse(rest, binder)?;
            match rest {
                [Term::Binary(Binary::Add)] => {}
                [Term::Binary(Binary::Subtract)] => signs[1] = -1.0,
                _ => return None,
            }
            // Only x can be an input, narrow, or divided. All else being equal, it is the second.
            y = Some(second);
            if x.suits_y() {
                y = y.map(|second| std::mem::replace(&mut x, second));
                signs.reverse();
            }
        }
        let fits = target.is_contiguous()
            && target.dtype.is_float()
            && y.as_ref().is_none_or(|y| y.suits_y() && target.dtype == DType::F32);
        let is_in_place =
            y.iter().chain([&x]).any(|addend| addend.tensor.pointer(0) == target.pointer(0));
        let bypasses_cache = !is_in_place && !is_read_next && is_worth_bypassing(target);
        fits.then(|| Self { target: target.clone(), x, y, signs, bypasses_cache })
    }

    pub fn as_plain_sum(&self) -> Option<PlainSum> {
        let (x, y) = (&self.x, self.y.as_ref()?);
        let factors = [self.signs[0] * x.plain_factor()?, self.signs[1] * y.plain_factor()?];
        self.target.direct(0)?;
        let [target, x, y] = [&self.target, &x.tensor, &y.tensor].map(Tensor::clone);
        Some(PlainSum { target, x, y, factors })
    }

    pub unsafe fn run(&self, core: &Core, start: usize, count: usize) {
        let x_factors = self.x.factors(core, self.signs[0]);
        let run = Run {
            x: self.x.tensor.pointer(start),
            y: self.y.as_ref().map_or(std::ptr::null(), |y| y.tensor.pointer(start).cast()),
            target: self.target.pointer(start),
            count,
            dtypes: [self.x.tensor.dtype, self.target.dtype],
            x_factors,
            y_factors: self.y.as_ref().map_or(x_factors, |y| y.factors(core, self.signs[1])),
            scale: self.target.scale,
            x_limit: self.x.tensor.input_limit(),
            bypasses_cache: self.bypasses_cache,
        };
        let excesses = linear(core.level, &run);
        if excesses.x {
            core.raise(Flag::BadInput);
        }
        self.target.note_overflow(core, excesses.target);
    }
}

pub fn is_worth_bypassing(tensor: &Tensor) -> bool {
    tensor.len * tensor.dtype.size() >= BYPASS_BYTES
}

impl Addend {
    /// Takes one from the front of postfix terms, and returns the rest.
    fn parse<'a>(terms: &'a [Term], binder: Binder) -> Option<(Self, &'a [Term])> {
        let scalar = |term: &Term| match term {
            Term::Load(view)
                if view.distinct_len() == 1 && !binder.operands[view].dtype.is_index() =>
            {
                Some(Scalar::Element(binder.tensor(view)))
            }
            _ => Some(Scalar::Constant(binder.constant(term)? as f32)),
        };
        let (view, mut steps, mut rest) = match terms {
            [factor, Term::Load(view), Term::Binary(Binary::Multiply), rest @ ..]
                if scalar(factor).is_some() =>
            {
                (view, vec![(Binary::Multiply, scalar(factor)?)], rest)
            }
            [Term::Load(view), rest @ ..] => (view, Vec::new(), rest),
            _ => return None,
        };
        while let [factor, Term::Binary(op), after @ ..] = rest
            && (*op == Binary::Multiply && steps.len() < 2
                || *op == Binary::Divide && steps.is_empty())
            && let Some(factor) = scalar(factor)
        {
            steps.push((*op, factor));
            rest = after;
        }
        let tensor = binder.tensor(view);
        (tensor.is_contiguous() && tensor.dtype.is_float())
            .then_some((Self { tensor, steps }, rest))
    }

    fn suits_y(&self) -> bool {
        self.tensor.dtype == DType::F32
            && !self.tensor.is_input
            && matches!(self.steps[..], [] | [(Binary::Multiply, _)])
    }

    fn plain_factor(&self) -> Option<f32> {
        self.tensor.direct(0)?;
        match self.steps[..] {
            [] => Some(1.0),
            [(Binary::Multiply, Scalar::Constant(value))] if value.is_finite() => Some(value),
            _ => None,
        }
    }

    unsafe fn factors(&self, core: &Core, sign: f32) -> Factors {
        let value = |index: usize| match self.steps.get(index) {
            Some((_, Scalar::Constant(value))) => *value,
            Some((_, Scalar::Element(tensor))) => tensor.get(core, 0) as f32,
            None => 1.0,
        };
        let (mut first, mut divides_by_first) =
            (sign * value(0), matches!(self.steps[..], [(Binary::Divide, _), ..]));
        if divides_by_first && has_exact_reciprocal(first) {
            (first, divides_by_first) = (first.recip(), false);
        }
        Factors { unscale: 1.0 / self.tensor.scale, first, divides_by_first, second: value(1) }
    }
}

/// `PLAIN` says that only the first factors differ from 1.
#[inline(always)]
unsafe fn times<L: Lanes, const PLAIN: bool>(x: L, factor: f32) -> L {
    if PLAIN { x } else { x.times(factor) }
}

/// `lanes` elements from `at`. If they are 16, they are aligned for a store around the cache.
#[inline(always)]
unsafe fn step<L: Lanes, X: Stored, T: Stored, const ADDS: bool, const PLAIN: bool>(
    run: &Run,
    at: usize,
    lanes: usize,
    peaks: &mut Checks<L>,
) {
    let (source, target, f) =
        (run.x.cast::<X>().add(at), run.target.cast::<T>().add(at), run.x_factors);
    let mut x = times::<L, PLAIN>(X::load(source, lanes), f.unscale);
    peaks.x = peaks.x.peak_anywhere(x);
    x = x.zero_from(run.x_limit);
    x = if !PLAIN && f.divides_by_first {
        x.binary(Binary::Divide, L::splat(f.first))
    } else {
        x.times(f.first)
    };
    x = times::<L, PLAIN>(x, f.second);
    if ADDS {
        let y = f32::load::<L>(run.y.add(at), lanes);
        x = x.binary(
            Binary::Add,
            times::<L, PLAIN>(y, run.y_factors.unscale).times(run.y_factors.first),
        );
    }
    x = times::<L, PLAIN>(x, run.scale);
    if lanes < LANES {
        // Lanes past the end hold what the factors made of 0, which may be NaN.
        x = L::load_first(x.to_array().as_ptr(), lanes);
    }
    peaks.target = peaks.target.peak_anywhere(x);
    if lanes == LANES && !ADDS && run.bypasses_cache {
        L::bypass_cache(T::narrow(x), target.cast());
    } else {
        T::store(x, target, lanes);
    }
}

#[inline(always)]
unsafe fn sweep<L: Lanes, X: Stored, T: Stored, const ADDS: bool, const PLAIN: bool>(
    run: &Run,
) -> Checks<bool> {
    // A copy, which the compiler can see that no store changes.
    let run = &{ *run };
    let head = (run.target as usize / size_of::<T>()).wrapping_neg() % TURN;
    let (lead, head) = ((head % LANES).min(run.count), head.min(run.count));
    let end = run.count - (run.count - head) % LANES;
    let mut stream = (run.count - head) / (STREAMS * TURN) * TURN;
    if stream < PAGE_ELEMENTS {
        stream = 0;
    } else if stream.is_multiple_of(PAGE_ELEMENTS) {
        // Streams a whole number of pages apart would compete for the same cache sets.
        stream -= 2 * TURN;
    }

    let mut peaks = Checks { x: L::splat(0.0), target: L::splat(0.0) };
    for at in (head..head + stream).step_by(TURN) {
        for index in 0..STREAMS {
            step::<L, X, T, ADDS, PLAIN>(run, at + index * stream, LANES, &mut peaks);
            step::<L, X, T, ADDS, PLAIN>(run, at + index * stream + LANES, LANES, &mut peaks);
        }
    }
    for at in (head + STREAMS * stream..end).step_by(LANES) {
        step::<L, X, T, ADDS, PLAIN>(run, at, LANES, &mut peaks);
    }
    for (at, lanes) in [(0, lead), (lead, head - lead), (end, run.count - end)] {
        if lanes > 0 {
            step::<L, X, T, ADDS, PLAIN>(run, at, lanes, &mut peaks);
        }
    }
    Checks {
        x: peaks.x.at_least(run.x_limit) != 0,
        target: peaks.target.at_least(overflow_bits(run.dtypes[1])) != 0,
    }
}

#[inline(always)]
unsafe fn sweep_from<L: Lanes, X: Stored>(run: &Run) -> Checks<bool> {
    match run.dtypes[1] {
        DType::F16 => sweep::<L, X, f16, false, false>(run),
        DType::BF16 => sweep::<L, X, bf16, false, false>(run),
        _ if run.y.is_null() => sweep::<L, X, f32, false, false>(run),
        _ => sweep::<L, X, f32, true, false>(run),
    }
}

kernel! {
    unsafe fn linear<L>(run: &Run) -> Checks<bool> {
        let (x, y) = (run.x_factors, run.y_factors);
        let others = [x.unscale, x.second, y.unscale, run.scale];
        let is_plain_sum = !run.y.is_null() && !x.divides_by_first && others == [1.0; 4];
        match run.dtypes[0] {
            DType::F16 => sweep_from::<L, f16>(run),
            DType::BF16 => sweep_from::<L, bf16>(run),
            _ if is_plain_sum => sweep::<L, f32, f32, true, true>(run),
            _ => sweep_from::<L, f32>(run),
        }
    }

    /// Copies to memory without fetching it, but for parts of lines at the ends.
    pub unsafe fn copy_around_cache<L>(source: *const f32, target: *mut f32, count: usize) {
        let head = target.align_offset(LINE).min(count);
        let end = count - (count - head) % LANES;
        for at in (head..end).step_by(LANES) {
            L::bypass_cache(L::load(source.add(at)).to_array(), target.add(at).cast());
        }
        for (at, lanes) in [(0, head), (end, count - end)] {
            if lanes > 0 {
                L::load_first(source.add(at), lanes).store_first(target.add(at), lanes);
            }
        }
    }

    /// Zeroes memory without fetching it.
    pub unsafe fn zero_around_cache<L>(start: *mut u8, bytes: usize) {
        let head = start.align_offset(LINE).min(bytes);
        let end = bytes - (bytes - head) % LINE;
        start.write_bytes(0, head);
        for at in (head..end).step_by(LINE) {
            L::bypass_cache([0f32; LANES], start.add(at).cast());
        }
        start.add(end).write_bytes(0, bytes - end);
    }
}
