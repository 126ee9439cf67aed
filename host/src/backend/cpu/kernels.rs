//! Picks the loop for an op that walks memory, and runs it on a strip.

use std::ops::Range;

use super::bits::Fields;
use super::elementwise::{Evaluator, Program, TILE, takes_codes};
use super::hadamard::hadamard;
use super::linear::{Linear, PlainSum, is_worth_bypassing, zero_around_cache};
use super::matmul::{Matmul, Panels};
use super::random::Random;
use super::reduce::{Reduce, unrolled_sum};
use super::table::Table;
use super::tensor::{Binder, Tensor};
use crate::plan::{Expr, Op, Reduction, View};

/// Parts are a whole number of cache lines, so that threads don't share one.
const PART_ALIGNMENT: usize = 16;

/// An op with a walk, bound to memory.
#[expect(clippy::large_enum_variant, reason = "a box would be allocated for each product")]
pub enum Kernel {
    Assign(Tensor, Program),
    Linear(Linear),
    Zero(Tensor),
    SumThenProduct(Box<(PlainSum, Matmul)>),
    ProductThenSum(Box<(Matmul, PlainSum)>),
    Reduce(Reduce),
    /// A tensor's copy in a transient one, and the sums of its rows.
    CopyThenSums(Box<(Tensor, Program, Reduce)>),
    Matmul(Matmul),
    /// Of rows of this length.
    Hadamard(usize, Tensor, Program),
    Table(Table, Tensor, Program),
    Random(Random),
    Inspect(Program),
    Pack(Fields, Tensor, Program),
    Unpack(Fields, Tensor, Tensor),
}

impl Kernel {
    pub fn new(op: &Op, binder: Binder, is_last: bool) -> Option<Self> {
        Some(match op {
            Op::Assign { target, source } => {
                let target = binder.tensor(target);
                match Linear::recognize(&target, source, binder, !is_last) {
                    Some(linear) => Self::Linear(linear),
                    None => Self::assign(target, source, binder, is_last),
                }
            }
            &Op::Reduce { ref target, ref source, reduction, length, inner } => {
                let target = binder.tensor(target);
                let is_float_sum = reduction == Reduction::Sum && target.dtype.is_float();
                match is_float_sum.then(|| unrolled_sum(source, length, inner, binder)).flatten() {
                    Some(sum) => Self::assign(target, &sum, binder, is_last),
                    None => Self::Reduce(Reduce::new(
                        target,
                        source,
                        reduction,
                        [length, inner],
                        binder,
                    )),
                }
            }
            Op::Matmul(matmul) => Self::Matmul(Matmul::new(matmul, binder)),
            Op::Hadamard { target, source } => Self::Hadamard(
                last_axis(target),
                binder.tensor(target),
                Program::new(source, binder),
            ),
            &Op::Table { ref target, ref source, ref table, usage } => {
                let table = Table { entries: binder.tensor(table), usage };
                Self::Table(table, binder.tensor(target), Program::new(source, binder))
            }
            &Op::Random { ref target, law, parameters, stream } => {
                let parameters = parameters.map(|at| binder.number(at));
                let stream = binder.bindings.arguments.random_streams[stream];
                Self::Random(Random { target: binder.tensor(target), law, parameters, stream })
            }
            Op::Inspect { source } => Self::Inspect(Program::new(&source.clone().into(), binder)),
            Op::Pack { target, source, bits } => {
                let fields = source.shape.last().copied().unwrap_or(1);
                let fields = Fields::new(fields, *bits);
                Self::Pack(fields, binder.tensor(target), Program::new(source, binder))
            }
            Op::Unpack { target, source, bits } => {
                let fields = Fields::new(last_axis(target), *bits);
                Self::Unpack(fields, binder.tensor(target), binder.tensor(source))
            }
            _ => return None,
        })
    }

    pub fn assign(target: Tensor, source: &Expr, binder: Binder, is_last: bool) -> Self {
        let source = Program::new(source, binder).for_target(&target);
        if is_last && source.is_zero() && target.is_contiguous() && is_worth_bypassing(&target) {
            Self::Zero(target)
        } else {
            Self::Assign(target, source)
        }
    }

    /// How many of its loops over each element advance a lookahead, unless it has no use for one.
    pub fn loops(&self) -> Option<usize> {
        match self {
            Self::Assign(_, source) | Self::Pack(_, _, source) => Some(source.loops()),
            Self::Hadamard(_, _, source) | Self::Table(_, _, source) => Some(source.loops() + 1),
            Self::Reduce(reduce) => Some(reduce.loops()),
            Self::Linear(_) | Self::Unpack(..) => Some(0),
            Self::Random(random) => random.law.fuses().then_some(0),
            _ => None,
        }
    }

    /// Whether it will draw this dither in its own loop.
    pub fn take_dither(&mut self, random: &Random) -> bool {
        match self {
            Self::Pack(fields, _, source) => fields.takes_codes() && source.take_dither(random),
            Self::Assign(target, source) => takes_codes(target) && source.take_dither(random),
            _ => false,
        }
    }

    /// How many f32 each chunk needs for its part of the result.
    pub fn part_len(&self) -> usize {
        match self {
            Self::Reduce(reduce) if reduce.has_parts() => PART_ALIGNMENT,
            Self::Matmul(matmul) => matmul.part_len().next_multiple_of(PART_ALIGNMENT),
            _ => 0,
        }
    }

    pub unsafe fn strip(
        &self,
        evaluator: &mut Evaluator,
        panels: &mut Panels,
        strip: Range<usize>,
        part: *mut f32,
        is_first: bool,
    ) {
        match self {
            Self::Assign(target, source) => {
                evaluator.assign(target, source, strip.start, strip.len(), std::ptr::null())
            }
            Self::Linear(linear) => linear.run(&evaluator.core, strip.start, strip.len()),
            Self::Zero(target) => zero_around_cache(
                evaluator.core.level,
                target.pointer(strip.start),
                strip.len() * target.dtype.size(),
            ),
            Self::SumThenProduct(pair) => pair.1.rows_of_sum(&pair.0, evaluator, panels, strip),
            Self::ProductThenSum(pair) => pair.0.rows_into_sum(&pair.1, evaluator, panels, strip),
            Self::CopyThenSums(all) => {
                let (copy, program, reduce) = &**all;
                let try_both =
                    |source| reduce.copy_and_sum(evaluator, [copy, source], strip.clone());
                if !program.as_tensor().is_some_and(try_both) {
                    evaluator.assign(copy, program, strip.start, strip.len(), std::ptr::null());
                    reduce.rows(evaluator, strip);
                }
            }
            Self::Reduce(reduce) if reduce.has_parts() => {
                let total = if is_first { reduce.identity() } else { *part.cast() };
                *part.cast() = reduce.fold(evaluator, strip, total);
            }
            Self::Reduce(reduce) if reduce.inner > 1 => reduce.columns(evaluator, strip),
            Self::Reduce(reduce) => reduce.rows(evaluator, strip),
            Self::Matmul(matmul) if matmul.part_len() > 0 => {
                matmul.accumulate(evaluator, panels, strip, part, !is_first)
            }
            Self::Matmul(matmul) => matmul.rows(evaluator, panels, strip),
            Self::Hadamard(length, target, source) => {
                hadamard(evaluator, target, source, *length, strip)
            }
            Self::Table(table, target, source) => table.apply(evaluator, target, source, strip),
            Self::Random(random) => random.fill(&evaluator.core, strip),
            Self::Pack(fields, target, source) => fields.pack(evaluator, target, source, strip),
            Self::Unpack(fields, target, source) => {
                fields.unpack(&evaluator.core, target, source, strip)
            }
            Self::Inspect(source) => {
                for start in strip.clone().step_by(TILE) {
                    evaluator.tile(
                        source,
                        start,
                        TILE.min(strip.end - start),
                        std::ptr::null(),
                        None,
                    );
                }
            }
        }
    }
}

pub fn last_axis(view: &View) -> usize {
    view.dims.last().map_or(1, |dim| dim.size)
}
