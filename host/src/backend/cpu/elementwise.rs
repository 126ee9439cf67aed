//! Evaluates expressions: in registers if they are f32, and else a tile at a time.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::decoding::{self, Decoding};
use super::encoding::Encoding;
use super::linear::{copy_around_cache, is_worth_bypassing};
use super::lookahead::Lookahead;
use super::memory::Workspace;
use super::random::Random;
use super::registers::{self, Evaluation, Sink};
use super::scalar::Real;
use super::scales::{SPAN, Stretch};
use super::simd::{LANES, LINE};
use super::steps::Code;
use super::tensor::{Binder, Core, Tensor};
use crate::DType;
use crate::plan::{Binary, Expr, Term, Unary, each_binary, each_unary};

/// Long enough to hide the cost of starting one, and short enough for several to fit in L1.
pub const TILE: usize = 1024;

/// A shorter run has too few whole cache lines to store around the cache.
const SHORTEST_BYPASSED_RUN: usize = 4 * LANES;

pub enum Instruction {
    Load(Tensor),
    Constant(f64),
    Product,
    Unary(Unary),
    Binary(Binary),
    Select,
}

/// An expression bound to memory.
pub struct Program {
    instructions: Vec<Instruction>,
    code: Code,
    encoding: Option<Box<Encoding>>,
    decoding: Option<Box<Decoding>>,
    pub len: usize,
    /// Whether it needs f64, to be exact on i32 and i64 values.
    pub is_wide: bool,
    /// Whether it is assigned by stores around the cache, which a fence must follow.
    bypasses_cache: bool,
}

/// A thread's means to run programs.
pub struct Evaluator {
    pub core: Core,
    pub lookahead: Lookahead,
    tiles: Workspace,
}

fn loads(instructions: &[Instruction]) -> impl Iterator<Item = &Tensor> {
    instructions.iter().filter_map(|instruction| match instruction {
        Instruction::Load(tensor) => Some(tensor),
        _ => None,
    })
}

/// Whether an assignment to it goes by way of the program's encoding.
pub fn takes_codes(target: &Tensor) -> bool {
    target.dtype == DType::I8 && target.is_contiguous()
}

/// Whether it needs f64, to be exact on i32 and i64 values.
pub fn is_wide(expr: &Expr, binder: Binder) -> bool {
    expr.views().any(|view| binder.operands[view].dtype.is_index())
}

impl Program {
    pub fn new(expr: &Expr, binder: Binder) -> Self {
        Self::of_terms(&expr.terms, expr.len(), binder)
    }

    pub fn of_terms(terms: &[Term], len: usize, binder: Binder) -> Self {
        let bind = |term: &Term| match *term {
            Term::Load(ref view) => Instruction::Load(binder.tensor(view)),
            Term::Constant(value) => Instruction::Constant(value),
            Term::Number(position) => Instruction::Constant(binder.number(position)),
            Term::Product => Instruction::Product,
            Term::Unary(op) => Instruction::Unary(op),
            Term::Binary(op) => Instruction::Binary(op),
            Term::Select => Instruction::Select,
        };
        let instructions: Vec<_> = terms.iter().map(bind).collect();
        let is_wide = loads(&instructions).any(|tensor| tensor.dtype.is_index());
        let encoding = Encoding::recognize(&instructions).filter(|_| !is_wide).map(Box::new);
        let decoding = Decoding::recognize(&instructions).filter(|_| !is_wide).map(Box::new);
        let code = Code::new(&instructions);
        Self { instructions, code, encoding, decoding, len, is_wide, bypasses_cache: false }
    }

    /// For a target that nothing reads soon. A small one, or one that it reads, stays cached.
    pub fn bypass_cache_for(&mut self, target: &Tensor) {
        let is_in_place = loads(&self.instructions).any(|x| x.pointer(0) == target.pointer(0));
        let has_lines = matches!(target.run(), (SHORTEST_BYPASSED_RUN.., 1));
        self.bypasses_cache =
            target.dtype == DType::F32 && is_worth_bypassing(target) && has_lines && !is_in_place;
    }

    /// The same program, with its results going to `target`.
    pub fn for_target(self, target: &Tensor) -> Self {
        Self { is_wide: self.is_wide || target.dtype.is_index(), ..self }
    }

    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let [Instruction::Load(tensor)] = &self.instructions[..] { Some(tensor) } else { None }
    }

    /// Whether it only loads a tensor whose elements lie apart, or in short runs.
    fn is_gathered(&self) -> bool {
        self.as_tensor()
            .is_some_and(|tensor| self.code.gathers || matches!(tensor.run(), (..TILE, 1)))
    }

    /// See [`Encoding::take_dither`]. The program must then run only by way of its encoding.
    pub fn take_dither(&mut self, random: &Random) -> bool {
        self.encoding.as_mut().is_some_and(|encoding| encoding.take_dither(random))
    }

    pub fn as_term(&self) -> Option<decoding::Term> {
        decoding::Term::parse(&self.instructions)
            .filter(|(_, rest)| rest.is_empty())
            .map(|(term, _)| term)
    }

    /// How many of its loops advance a lookahead.
    pub fn loops(&self) -> usize {
        usize::from(self.as_tensor().is_none() && !self.is_zero())
    }

    pub fn is_zero(&self) -> bool {
        matches!(self.instructions[..], [Instruction::Constant(value)] if value.to_bits() == 0)
    }

    pub fn is_product(&self) -> bool {
        matches!(self.instructions[..], [Instruction::Product])
    }

    pub fn subtracts_product_from(&self, target: &Tensor) -> bool {
        use Instruction::{Load, Product};
        matches!(
            &self.instructions[..],
            [Load(old), Product, Instruction::Binary(Binary::Subtract)]
                if old.coincides_with(target) && old.plain().is_some()
        )
    }
}

impl Evaluator {
    pub fn new(core: Core) -> Self {
        Self { core, lookahead: Lookahead::default(), tiles: Workspace::default() }
    }

    /// Returns where the values are: in a tensor that already holds them, or else in `spare`.
    pub unsafe fn values(
        &mut self,
        program: &Program,
        start: usize,
        count: usize,
        spare: *mut f32,
    ) -> *const f32 {
        if let Some(tensor) = program.as_tensor() {
            return tensor.load(&self.core, start, count, spare);
        }
        if program.decoding.is_some() {
            self.run(program, start, count, std::ptr::null(), Sink::plain(spare));
            return spare;
        }
        for done in (0..count).step_by(TILE) {
            let (length, spare) = (TILE.min(count - done), spare.add(done));
            if program.is_wide {
                let values = self.wide_tile(program, start + done, length, std::ptr::null());
                values
                    .iter()
                    .enumerate()
                    .for_each(|(index, &value)| spare.add(index).write(value as f32));
            } else {
                self.tile(program, start + done, length, std::ptr::null(), Some(spare));
            }
        }
        spare
    }

    /// Assigns a function of the program's values, a [`SPAN`] at a time. `apply` gets where they
    /// are, where its results go, which may be the same place, and their count.
    pub unsafe fn assign_with(
        &mut self,
        target: &Tensor,
        program: &Program,
        range: Range<usize>,
        mut apply: impl FnMut(&mut Self, *const f32, *mut f32, usize),
    ) {
        let mut spare = Stretch::new();
        for start in range.clone().step_by(SPAN) {
            let count = SPAN.min(range.end - start);
            let values = self.values(program, start, count, spare.floats());
            let results = target.direct(start).unwrap_or(spare.floats());
            apply(self, values, results, count);
            target.store(&self.core, start, count, results);
        }
    }

    /// Calls `visit(core, index, value)` for each element, at the program's full precision.
    pub unsafe fn for_each(
        &mut self,
        program: &Program,
        start: usize,
        count: usize,
        mut visit: impl FnMut(&Core, usize, f64),
    ) {
        for start_of_tile in (start..start + count).step_by(TILE) {
            let length = TILE.min(start + count - start_of_tile);
            if program.is_wide {
                let values =
                    self.wide_tile(program, start_of_tile, length, std::ptr::null()).as_ptr();
                (0..length).for_each(|at| visit(&self.core, start_of_tile + at, *values.add(at)));
            } else {
                let values = self.tile(program, start_of_tile, length, std::ptr::null(), None);
                (0..length)
                    .for_each(|at| visit(&self.core, start_of_tile + at, (*values.add(at)).into()));
            }
        }
    }

    /// Stores at most a [`SPAN`] as bytes, if the program rounds to codes, all from `low` to `high`.
    pub unsafe fn try_encode(
        &mut self,
        program: &Program,
        stretch: (usize, usize),
        [low, high]: [f32; 2],
        codes: *mut u8,
    ) -> bool {
        program.encoding.as_ref().is_some_and(|encoding| {
            encoding.try_run((&self.core, &mut self.lookahead), stretch, [low, high], codes)
        })
    }

    /// `product` holds the values of [`Term::Product`] from `start` on, if the program has it.
    pub unsafe fn assign(
        &mut self,
        target: &Tensor,
        program: &Program,
        start: usize,
        count: usize,
        product: *const f32,
    ) {
        if program.is_zero() && target.is_contiguous() {
            return target.pointer(start).write_bytes(0, count * target.dtype.size());
        }
        if let Some(source) = program.as_tensor().filter(|source| target.copies_raw_from(source)) {
            return target.copy_raw(source, start, count);
        }
        if program.encoding.is_some() && takes_codes(target) {
            return self.assign_codes(target, program, start..start + count);
        }
        if program.bypasses_cache
            && program.decoding.as_ref().is_some_and(|decoding| {
                decoding.try_run_around_cache(&self.core, (start, count), target)
            })
        {
            return;
        }
        let is_only_moved = program.is_product() || program.is_gathered();
        if let Some(sink) = Sink::of(target, start).filter(|_| !program.is_wide && !is_only_moved) {
            return match program.bypasses_cache {
                true => {
                    self.run_around_cache(program, start, count, sink, target.pointer(start).cast())
                }
                false => self.run(program, start, count, product, sink),
            };
        }
        for done in (0..count).step_by(TILE) {
            let (start, length, product) =
                (start + done, TILE.min(count - done), product.wrapping_add(done));
            if program.is_wide {
                let values = self.wide_tile(program, start, length, product).as_ptr();
                target.store_wide(&self.core, start, std::slice::from_raw_parts(values, length));
            } else {
                let values = self.tile(program, start, length, product, target.direct(start));
                target.store(&self.core, start, length, values);
            }
        }
    }

    unsafe fn assign_codes(&mut self, target: &Tensor, program: &Program, range: Range<usize>) {
        // The program may load the target, which must stay whole if the attempt fails.
        let mut codes = MaybeUninit::<[u8; SPAN]>::uninit();
        let (codes, limits) = (codes.as_mut_ptr().cast(), [i8::MIN, i8::MAX].map(f32::from));
        for start in range.clone().step_by(SPAN) {
            let count = SPAN.min(range.end - start);
            if self.try_encode(program, (start, count), limits, codes) {
                target.pointer(start).copy_from_nonoverlapping(codes, count);
            } else {
                let mut spare = MaybeUninit::<[f32; SPAN]>::uninit();
                let values = self.values(program, start, count, spare.as_mut_ptr().cast());
                target.store(&self.core, start, count, values);
            }
        }
    }

    /// At most a tile, in f32. Returns `target` if there is one, and else memory that lasts
    /// until the next call.
    pub unsafe fn tile(
        &mut self,
        program: &Program,
        start: usize,
        count: usize,
        product: *const f32,
        target: Option<*mut f32>,
    ) -> *const f32 {
        let space = registers::working_space(&program.instructions);
        let spare = target.unwrap_or(self.tiles.reserve::<f32>(space + TILE).add(space));
        let values = match &program.instructions[..] {
            [Instruction::Load(tensor)] => tensor.load(&self.core, start, count, spare),
            [Instruction::Product] => product,
            _ => {
                self.run(program, start, count, product, Sink::plain(spare));
                spare
            }
        };
        match target {
            Some(target) if values != target => {
                values.copy_to(target, count);
                target
            }
            _ => values,
        }
    }

    unsafe fn run(
        &mut self,
        Program { instructions, code, decoding, .. }: &Program,
        start: usize,
        count: usize,
        product: *const f32,
        sink: Sink,
    ) {
        let space = self.tiles.reserve(registers::working_space(instructions));
        let (core, mut done) = (&self.core, 0);
        let most = if code.gathers { TILE } else { count };
        while done < count {
            let reach = decoding.as_ref().map_or(most, |decoding| decoding.reach(start + done));
            let count = (count - done).min(most).min(reach);
            let (start, product, sink) =
                (start + done, product.wrapping_add(done), sink.after(done));
            let evaluation =
                Evaluation { code, instructions, core, space, product, start, count, sink };
            let is_decoded =
                decoding.as_ref().zip(sink.as_floats()).is_some_and(|(decoding, values)| {
                    let values = (values, sink.is_watched());
                    decoding.try_run((core, &mut self.lookahead), (start, count), values)
                });
            if !is_decoded {
                registers::run(core.level, &evaluation, &mut self.lookahead);
            }
            done += count;
        }
    }

    /// Results wait in a tile until they fill the target's cache lines, as a store around the
    /// cache is slow for part of one.
    unsafe fn run_around_cache(
        &mut self,
        program: &Program,
        start: usize,
        count: usize,
        sink: Sink,
        target: *mut f32,
    ) {
        let space = registers::working_space(&program.instructions) + LANES;
        let tile = self.tiles.reserve::<f32>(space + TILE).add(space);
        let (overhang, mut stored) = (target.addr() % LINE / size_of::<f32>(), 0);
        for done in (0..count).step_by(TILE) {
            let end = count.min(done + TILE);
            self.run(program, start + done, end - done, std::ptr::null(), sink.diverted_to(tile));
            let ready = if end < count { end - overhang } else { end };
            copy_around_cache(
                self.core.level,
                tile.sub(done - stored),
                target.add(stored),
                ready - stored,
            );
            tile.sub(LANES).copy_from_nonoverlapping(tile.add(TILE - LANES), LANES);
            stored = ready;
        }
    }

    /// At most a tile, in f64. Such programs mostly handle indices, so this is plain code.
    pub unsafe fn wide_tile(
        &mut self,
        program: &Program,
        start: usize,
        count: usize,
        product: *const f32,
    ) -> &[f64] {
        let tiles = self.tiles.reserve::<f64>(program.instructions.len() * TILE);
        let mut height = 0;
        for instruction in &program.instructions {
            height -= instruction.arity();
            let result = tiles.add(height * TILE);
            let argument =
                |position| std::slice::from_raw_parts(result.add(position * TILE), count);
            let values = std::slice::from_raw_parts_mut(result, count);
            match *instruction {
                Instruction::Load(ref tensor) => tensor.load_wide(&self.core, start, values),
                Instruction::Constant(value) => values.fill(value),
                Instruction::Product => {
                    (0..count).for_each(|at| values[at] = (*product.add(at)).into())
                }
                Instruction::Unary(op) => {
                    each_unary!(op => values.iter_mut().for_each(|x| *x = x.unary(op)))
                }
                Instruction::Binary(op) => each_binary!(op => {
                    values.iter_mut().zip(argument(1)).for_each(|(x, &y)| *x = x.binary(op, y))
                }),
                Instruction::Select => {
                    for ((x, &yes), &no) in values.iter_mut().zip(argument(1)).zip(argument(2)) {
                        *x = x.select(yes, no);
                    }
                }
            }
            height += 1;
        }
        std::slice::from_raw_parts(tiles, count)
    }
}

impl Instruction {
    pub fn arity(&self) -> usize {
        match self {
            Self::Load(_) | Self::Constant(_) | Self::Product => 0,
            Self::Unary(_) => 1,
            Self::Binary(_) => 2,
            Self::Select => 3,
        }
    }
}
