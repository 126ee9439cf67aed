//! Runs an f32 expression on a block of elements that stays in vector registers.
//!
//! The block is an accumulator: each step combines it with a scalar or with memory. Casts, the
//! loss scale and the checks for non-finite values happen on the way in and out.

use half::{bf16, f16};

use super::convert::Stored;
use super::elementwise::{Instruction, TILE};
use super::lookahead::{INTERVAL, Lookahead};
use super::scalar::{Real, has_exact_reciprocal};
use super::simd::{LANES, LINE, Lanes, PREFETCH_BYTES, kernel, prefetch};
use super::steps::{AccumulatorStep, Code, Setup, Value};
use super::tensor::{Core, Tensor};
use crate::DType;
use crate::dtype::{E4M3, E5M2};
use crate::plan::{Binary, Flag, each_binary, each_unary, overflow_bits};

/// From one instruction's tile to the next. A whole page would put them all in the same cache sets.
const TILE_STRIDE: usize = TILE + 4 * LANES;
/// The room of a slot for each position that an instruction can have, in f32.
const SLOTS: usize = (u8::MAX as usize + 1) * size_of::<ResultSlot>() / size_of::<f32>();

/// A loop over the vectors of a block. The compiler unrolls a plain one too late to keep the block
/// in registers.
macro_rules! unrolled {
    ($i:ident in $count:ident $body:block) => {
        unrolled!($i in $count $body 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($i:ident in $count:ident $body:block $($index:literal)+) => {{
        $(if const { $index < $count } {
            let $i: usize = $index;
            $body
        })+
    }};
}

/// Where an instruction's result is during a run. Pointers are to where the evaluation's first element
/// would be, if the run went back that far.
#[derive(Clone, Copy)]
struct ResultSlot {
    values: *const f32,
    /// The elements before they are widened.
    stored: *const u8,
    scalar: f32,
}

/// Contiguous memory for results, from the first of them on.
#[derive(Clone, Copy)]
pub struct Sink {
    pointer: *mut u8,
    dtype: DType,
    scale: f32,
    on_overflow: Option<Flag>,
}

impl Sink {
    pub fn plain(values: *mut f32) -> Self {
        Self { pointer: values.cast(), dtype: DType::F32, scale: 1.0, on_overflow: None }
    }

    pub fn of(tensor: &Tensor, start: usize) -> Option<Self> {
        let &Tensor { dtype, scale, on_overflow, .. } = tensor;
        (tensor.is_contiguous() && !dtype.is_index()).then(|| Self {
            pointer: tensor.pointer(start),
            dtype,
            scale,
            on_overflow,
        })
    }

    /// Its memory, if that holds values as they are.
    pub fn as_floats(self) -> Option<*mut f32> {
        (self.dtype == DType::F32 && self.scale == 1.0).then(|| self.pointer.cast())
    }

    pub fn is_watched(self) -> bool {
        self.on_overflow.is_some()
    }

    /// With the same scale and checks.
    pub fn diverted_to(self, values: *mut f32) -> Self {
        Self { pointer: values.cast(), ..self }
    }

    pub fn after(self, count: usize) -> Self {
        Self { pointer: self.pointer.wrapping_add(count * self.dtype.size()), ..self }
    }
}

/// One call's work.
pub struct Evaluation<'a> {
    pub code: &'a Code,
    pub instructions: &'a [Instruction],
    pub core: &'a Core,
    /// As many f32 as [`working_space`] says.
    pub space: *mut f32,
    pub product: *const f32,
    pub start: usize,
    pub count: usize,
    pub sink: Sink,
}

/// The slots, and a tile for each instruction.
pub fn working_space(instructions: &[Instruction]) -> usize {
    SLOTS + instructions.len() * TILE_STRIDE
}

impl Evaluation<'_> {
    #[inline(always)]
    unsafe fn slot(&self, at: u8) -> *mut ResultSlot {
        self.space.cast::<ResultSlot>().add(at.into())
    }

    #[inline(always)]
    unsafe fn tile(&self, at: u8) -> *mut f32 {
        self.space.add(SLOTS + usize::from(at) * TILE_STRIDE)
    }

    /// For the code's `row`th run, of which the evaluation's part starts after `done` of its elements.
    #[inline(always)]
    unsafe fn set_up(&self, setups: &[(u8, Setup)], row: usize, done: usize) {
        for &(at, setup) in setups {
            let (slot, index) = (self.slot(at), self.start + done);
            match (setup, &self.instructions[usize::from(at)]) {
                (Setup::Column, Instruction::Load(tensor)) => {
                    (*slot).scalar = tensor.first_of_row(row)
                }
                (Setup::Scalar([x, y, z]), instruction) => {
                    let scalar = |at| (*self.slot(at)).scalar;
                    (*slot).scalar = match *instruction {
                        Instruction::Load(ref tensor) => tensor.get(self.core, index) as f32,
                        Instruction::Constant(value) => value as f32,
                        Instruction::Unary(op) => scalar(x).unary(op),
                        Instruction::Binary(op) => scalar(x).binary(op, scalar(y)),
                        _ => scalar(x).select(scalar(y), scalar(z)),
                    }
                }
                (Setup::InPlace, Instruction::Load(tensor)) => {
                    let first = tensor.pointer(index).wrapping_sub(done * tensor.dtype.size());
                    ((*slot).stored, (*slot).values) = (first, first.cast());
                }
                (Setup::Gathered, Instruction::Load(tensor)) => {
                    (*slot).values = tensor.load(self.core, index, self.count, self.tile(at));
                }
                _ => (*slot).values = self.product,
            }
        }
    }
}

/// Which elements a block holds.
#[derive(Clone, Copy)]
struct BlockExtent {
    /// How many of the evaluation's come before it.
    offset: usize,
    /// In each vector. Only a block of one vector may have fewer than 16.
    lanes: usize,
    /// Whether loads and stores ask for the memory ahead of them.
    prefetches: bool,
}

#[inline(always)]
fn prefetch_block<S, const N: usize>(first: *const S) {
    for line in 0..(N * LANES * size_of::<S>()).div_ceil(LINE) {
        prefetch(first, PREFETCH_BYTES + line * LINE);
    }
}

#[inline(always)]
unsafe fn source<S, const N: usize>(elements: *const S, extent: BlockExtent) -> *const S {
    let first = elements.wrapping_add(extent.offset);
    // Bytes are cheap to ask for, and the lookahead misses those that a sum along columns reads.
    if extent.prefetches || size_of::<S>() == 1 {
        prefetch_block::<S, N>(first);
    }
    first
}

#[inline(always)]
unsafe fn widen<L: Lanes, S: Stored, const N: usize>(
    block: &mut [L; N],
    slot: *const ResultSlot,
    extent: BlockExtent,
) {
    let first = source::<S, N>((*slot).stored.cast(), extent);
    unrolled!(i in N {
        block[i] = S::load(first.add(i * LANES), extent.lanes);
    });
}

#[inline(always)]
unsafe fn narrow<L: Lanes, S: Stored, const N: usize>(
    block: &[L; N],
    sink: Sink,
    extent: BlockExtent,
) {
    let first = sink.pointer.cast::<S>().add(extent.offset);
    if extent.prefetches {
        prefetch_block::<S, N>(first);
    }
    unrolled!(i in N {
        S::store(block[i], first.add(i * LANES), extent.lanes);
    });
}

/// Whether the magnitude of any element, as an integer, is at least `bits`.
#[inline(always)]
unsafe fn reaches<L: Lanes, const N: usize>(block: &[L; N], lanes: usize, bits: u32) -> bool {
    let mut peaks = [L::splat(0.0); 2];
    unrolled!(i in N {
        peaks[i % 2] = peaks[i % 2].peak(block[i]);
    });
    // Lanes past the end hold what the steps made of 0, which may be NaN.
    peaks[0].peak(peaks[1]).at_least(bits) & ((1 << lanes) - 1) != 0
}

#[inline(always)]
unsafe fn run_block<L: Lanes, const N: usize>(
    evaluation: &Evaluation,
    steps: &[AccumulatorStep],
    extent: BlockExtent,
) {
    let mut block = [L::splat(0.0); N];

    // Replaces each vector `$x` by `$result`, with a loop for each kind of each other operand.
    macro_rules! update {
        ($x:ident => $result:expr) => {
            unrolled!(i in N {
                let $x = block[i];
                block[i] = $result;
            })
        };
        ($x:ident $(, $name:ident = $value:ident)+ => $result:expr) => {
            update!(@[i] $x $(, $name = $value)+ => $result)
        };
        (@[$i:ident] $x:ident => $result:expr) => {
            unrolled!($i in N {
                let $x = block[$i];
                block[$i] = $result;
            })
        };
        (@[$i:ident] $x:ident, $name:ident = $value:ident $(, $names:ident = $values:ident)*
            => $result:expr) => {
            if $value.is_scalar {
                let $name = L::splat((*evaluation.slot($value.at)).scalar);
                update!(@[$i] $x $(, $names = $values)* => $result)
            } else {
                let first = source::<f32, N>((*evaluation.slot($value.at)).values, extent);
                update!(@[$i] $x $(, $names = $values)* => {
                    let $name: L = f32::load(first.add($i * LANES), extent.lanes);
                    $result
                })
            }
        };
    }

    for &step in steps {
        match step {
            AccumulatorStep::Load(value) => update!(_x, y = value => y),
            AccumulatorStep::Widen(at, dtype) => match dtype {
                DType::F16 => widen::<L, f16, N>(&mut block, evaluation.slot(at), extent),
                DType::BF16 => widen::<L, bf16, N>(&mut block, evaluation.slot(at), extent),
                DType::I8 => widen::<L, i8, N>(&mut block, evaluation.slot(at), extent),
                DType::U8 => widen::<L, u8, N>(&mut block, evaluation.slot(at), extent),
                DType::F8E4M3 => widen::<L, E4M3, N>(&mut block, evaluation.slot(at), extent),
                DType::F8E5M2 => widen::<L, E5M2, N>(&mut block, evaluation.slot(at), extent),
                _ => widen::<L, f32, N>(&mut block, evaluation.slot(at), extent),
            },
            AccumulatorStep::Times(factor) => update!(x => x.times(factor)),
            AccumulatorStep::Clean => {
                let limit = overflow_bits(DType::F32);
                if reaches(&block, extent.lanes, limit) {
                    evaluation.core.raise(Flag::BadInput);
                    update!(x => x.zero_from(limit));
                }
            }
            AccumulatorStep::Spill(at) => {
                let tile = evaluation.tile(at);
                (*evaluation.slot(at)).values = tile.wrapping_sub(extent.offset);
                unrolled!(i in N {
                    block[i].store(tile.add(i * LANES));
                });
            }
            AccumulatorStep::Unary(op) => each_unary!(op => update!(x => x.unary(op))),
            AccumulatorStep::Left(Binary::Divide, Value { at, is_scalar: true })
                if has_exact_reciprocal((*evaluation.slot(at)).scalar) =>
            {
                let factor = (*evaluation.slot(at)).scalar.recip();
                update!(x => x.times(factor));
            }
            AccumulatorStep::Left(op, value) => {
                each_binary!(op => update!(x, y = value => x.binary(op, y)))
            }
            AccumulatorStep::Right(op, value) => {
                each_binary!(op => update!(y, x = value => x.binary(op, y)))
            }
            AccumulatorStep::Select(first, second) => {
                update!(x, yes = first, no = second => x.select(yes, no))
            }
        }
    }

    let sink = evaluation.sink;
    if sink.scale != 1.0 {
        update!(x => x.times(sink.scale));
    }
    if let Some(flag) = sink.on_overflow
        && reaches(&block, extent.lanes, overflow_bits(sink.dtype))
    {
        evaluation.core.raise(flag);
    }
    match sink.dtype {
        DType::F16 => narrow::<L, f16, N>(&block, sink, extent),
        DType::BF16 => narrow::<L, bf16, N>(&block, sink, extent),
        DType::I8 => narrow::<L, i8, N>(&block, sink, extent),
        DType::U8 => narrow::<L, u8, N>(&block, sink, extent),
        DType::F8E4M3 => narrow::<L, E4M3, N>(&block, sink, extent),
        DType::F8E5M2 => narrow::<L, E5M2, N>(&block, sink, extent),
        _ => narrow::<L, f32, N>(&block, sink, extent),
    }
}

/// Takes whole blocks of `N` vectors, up to `end`.
#[inline(always)]
unsafe fn run_blocks<L: Lanes, const N: usize>(
    evaluation: &Evaluation,
    lookahead: &mut Lookahead,
    extent: &mut BlockExtent,
    end: usize,
) {
    let steps = &evaluation.code.steps[..];
    while end - extent.offset >= N * LANES {
        if extent.offset % INTERVAL < N * LANES {
            lookahead.advance();
        }
        run_block::<L, N>(evaluation, steps, BlockExtent { lanes: LANES, ..*extent });
        extent.offset += N * LANES;
    }
}

kernel! {
    pub unsafe fn run<L>(evaluation: &Evaluation, lookahead: &mut Lookahead) {
        let Code { once, each_run, steps, run, .. } = evaluation.code;
        let (mut row, mut end) = match *run {
            usize::MAX => (0, evaluation.count),
            run => (evaluation.start / run, evaluation.count.min(run - evaluation.start % run)),
        };
        let mut extent = BlockExtent { offset: 0, lanes: LANES, prefetches: lookahead.is_idle() };
        evaluation.set_up(once, row, 0);
        while extent.offset < evaluation.count {
            evaluation.set_up(each_run, row, extent.offset);
            if L::REGISTERS >= 32 {
                run_blocks::<L, 16>(evaluation, lookahead, &mut extent, end);
            }
            run_blocks::<L, 8>(evaluation, lookahead, &mut extent, end);
            run_blocks::<L, 4>(evaluation, lookahead, &mut extent, end);
            while extent.offset < end {
                extent.lanes = LANES.min(end - extent.offset);
                run_block::<L, 1>(evaluation, steps, extent);
                extent.offset += extent.lanes;
            }
            (row, end) = (row + 1, evaluation.count.min(end.saturating_add(*run)));
        }
    }
}
