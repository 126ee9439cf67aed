//! Sums, extremes and norms. They accumulate in f64, so counts are exact and squares can't
//! overflow or underflow.

mod columns;
mod rows;

use super::decoding::{self, Scaled};
use super::elementwise::{Evaluator, Program, TILE, is_wide};
use super::simd::LANES;
use super::tensor::{Binder, Tensor};
use crate::plan::{
    Binary, Each, Expr, LONGEST_FUSED_ROW, LONGEST_TILE_SIDE, Reduction, Term, Unary,
};

/// Terms in a source that is still worth repeating for each row of a short sum.
const SHORT_SOURCE: usize = 32;

pub struct Reduce {
    target: Tensor,
    source: Program,
    /// The source, if it is floats times scales that the reduction's own loop can apply: those of
    /// the columns along a row, or those of the rows down a column.
    scaled: Option<Box<Scaled>>,
    /// The source of a sum over ranks' codes, which is added up as it is decoded.
    summed: Option<Box<decoding::Term>>,
    reduction: Reduction,
    /// It takes the magnitude of each of the source's values, which saves storing them first.
    of_magnitudes: bool,
    /// A power of two that the source is multiplied by. Here only its totals are, which is as exact.
    factor: f64,
    length: usize,
    pub inner: usize,
}

/// A sum of one or two rows as a formula. One f32 addition rounds as f64 and then f32 would.
pub fn unrolled_sum(source: &Expr, length: usize, inner: usize, binder: Binder) -> Option<Expr> {
    if inner == 1 || length > 2 || source.terms.len() > SHORT_SOURCE || is_wide(source, binder) {
        return None;
    }
    // A transient tensor exists only a strip at a time, and so has no slices.
    if source.views().any(|view| binder.operands[view].transient.is_some()) {
        return None;
    }
    let shape = &source.shape;
    let is_summed = |&axis: &usize| {
        shape[axis] == length && shape[axis + 1..].iter().product::<usize>() == inner
    };
    let axis = (0..shape.len()).find(is_summed)?;
    let mut sum = Expr::constant(0.0, shape.clone());
    sum.shape[axis] = 1;
    for index in 0..length {
        let mut row = Expr { shape: sum.shape.clone(), terms: source.terms.clone() };
        for view in row.views_mut() {
            *view = view.slice(axis, index, 1, 1).ok()?;
        }
        sum = sum.binary(Binary::Add, row);
    }
    Some(sum)
}

/// Takes off a last multiplication by a power of two below 1, as keeps a sum from overflowing.
fn split_factor<'a>(terms: &'a [Term], binder: Binder) -> Option<(&'a [Term], f64)> {
    let [rest @ .., Term::Number(position), Term::Binary(Binary::Multiply)] = terms else {
        return None;
    };
    let factor = binder.number(*position);
    let divisor = factor.recip() as u64;
    (divisor.is_power_of_two() && factor * divisor as f64 == 1.0).then_some((rest, factor))
}

impl Reduce {
    pub fn new(
        target: Tensor,
        source: &Expr,
        reduction: Reduction,
        [length, inner]: [usize; 2],
        binder: Binder,
    ) -> Self {
        let of_magnitudes = source.terms.last() == Some(&Term::Unary(Unary::Abs))
            && matches!(reduction, Reduction::Sum | Reduction::Max)
            && inner == 1
            && !is_wide(source, binder);
        let terms = &source.terms[..source.terms.len() - usize::from(of_magnitudes)];
        let adds_rows = matches!(reduction, Reduction::Sum | Reduction::Norm)
            && inner == 1
            && !is_wide(source, binder);
        let (terms, factor) =
            split_factor(terms, binder).filter(|_| adds_rows).unwrap_or((terms, 1.0));
        let source = Program::of_terms(terms, source.len(), binder);
        let mut reduce = Self {
            target,
            source,
            scaled: None,
            summed: None,
            reduction,
            of_magnitudes,
            factor,
            length,
            inner,
        };
        let fits = |Scaled { scales, .. }: &Scaled| match inner {
            1 => reduce.takes_peaks() && scales.are_only(Each::Column, length),
            _ => inner <= LONGEST_TILE_SIDE && scales.are_only(Each::Row, inner),
        };
        let term = reduce.source.as_term();
        if reduction == Reduction::Sum && inner > LONGEST_TILE_SIDE && !reduce.is_exact() {
            reduce.summed = term.map(Box::new);
        } else {
            reduce.scaled = term.and_then(decoding::Term::into_scaled).filter(fits).map(Box::new);
        }
        reduce
    }

    /// Whether it has integers, which f32 may not hold.
    fn is_exact(&self) -> bool {
        self.source.is_wide || !self.target.dtype.is_float()
    }

    /// Whether it finds the largest magnitudes of short rows of whole vectors.
    fn takes_peaks(&self) -> bool {
        let is_peak = self.of_magnitudes && self.reduction == Reduction::Max;
        is_peak && self.length <= TILE && self.length.is_multiple_of(LANES)
    }

    /// How many loops advance a lookahead, for each element of its walk.
    pub fn loops(&self) -> usize {
        let formulas =
            if self.scaled.is_some() || self.summed.is_some() { 0 } else { self.source.loops() };
        (formulas + 1) * if self.inner == 1 { 1 } else { self.length }
    }

    /// Whether chunks each give a part of one result, and not results of their own.
    pub fn has_parts(&self) -> bool {
        self.target.len == 1 && self.length > LONGEST_FUSED_ROW
    }

    pub fn identity(&self) -> f64 {
        identity(self.reduction)
    }

    pub unsafe fn finish(&self, evaluator: &Evaluator, parts: impl Iterator<Item = f64>) {
        let total = parts.fold(self.identity(), |total, part| merge(self.reduction, total, part));
        self.store(evaluator, 0, total);
    }

    unsafe fn store(&self, evaluator: &Evaluator, index: usize, total: f64) {
        self.target.set(&evaluator.core, index, result(self.reduction, total));
    }
}

#[inline(always)]
fn identity(reduction: Reduction) -> f64 {
    match reduction {
        Reduction::Sum | Reduction::Norm => 0.0,
        Reduction::Min => f64::INFINITY,
        Reduction::Max => f64::NEG_INFINITY,
    }
}

#[inline(always)]
fn result(reduction: Reduction, total: f64) -> f64 {
    if reduction == Reduction::Norm { total.sqrt() } else { total }
}

#[inline(always)]
fn absorb(reduction: Reduction, total: f64, value: f64) -> f64 {
    merge(reduction, total, if reduction == Reduction::Norm { value * value } else { value })
}

#[inline(always)]
fn merge(reduction: Reduction, total: f64, part: f64) -> f64 {
    match reduction {
        Reduction::Sum | Reduction::Norm => total + part,
        Reduction::Min => {
            if (part < total) | part.is_nan() {
                part
            } else {
                total
            }
        }
        Reduction::Max => {
            if (part > total) | part.is_nan() {
                part
            } else {
                total
            }
        }
    }
}
