//! Evaluates expressions a tile at a time, so that intermediate values stay in the cache.

use smallvec::SmallVec;

use super::convert::Stored;
use super::memory::Workspace;
use super::scalar::{Real, has_exact_reciprocal};
use super::simd::{LANES, Lanes, PREFETCH_BYTES, kernel, prefetch};
use super::tensor::{Binder, Core, Tensor};
use crate::plan::{Binary, Expr, Term, Unary};

/// Long enough to hide the cost of interpreting, and short enough for several to fit in L1.
pub const TILE: usize = 1024;

/// Gives each op a loop of its own, in which it is a constant.
macro_rules! each_op {
    (Unary $op:ident => $body:expr) => {
        each_op!($op in Unary [Negate Abs Sign Sqrt Round Floor IsFinite] => $body)
    };
    (Binary $op:ident => $body:expr) => {
        each_op!($op in Binary [Add Subtract Multiply Divide Min Max Less LessOrEqual Equal NotEqual] => $body)
    };
    ($op:ident in $type:ident [$($variant:ident)*] => $body:expr) => {
        match $op {
            $($type::$variant => {
                let $op = $type::$variant;
                $body
            })*
        }
    };
}

enum Instruction {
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
    pub len: usize,
    /// Whether it needs f64, to be exact on i32 and i64 values.
    pub is_wide: bool,
}

/// A thread's means to run programs.
pub struct Evaluator {
    pub core: Core,
    tiles: Workspace,
}

#[derive(Clone, Copy)]
enum Value {
    Tile(*const f32),
    Scalar(f32),
}

impl Program {
    pub fn new(expr: &Expr, binder: Binder) -> Self {
        let bind = |term: &Term| match *term {
            Term::Load(ref view) => Instruction::Load(binder.tensor(view)),
            Term::Constant(value) => Instruction::Constant(value),
            Term::Number(position) => Instruction::Constant(binder.number(position)),
            Term::Product => Instruction::Product,
            Term::Unary(op) => Instruction::Unary(op),
            Term::Binary(op) => Instruction::Binary(op),
            Term::Select => Instruction::Select,
        };
        let is_wide = expr.views().any(|view| binder.operands[view].dtype.is_index());
        Self { instructions: expr.terms.iter().map(bind).collect(), len: expr.len(), is_wide }
    }

    /// The same program, with its results going to `target`.
    pub fn for_target(self, target: &Tensor) -> Self {
        Self { is_wide: self.is_wide || target.dtype.is_index(), ..self }
    }

    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let [Instruction::Load(tensor)] = &self.instructions[..] { Some(tensor) } else { None }
    }

    pub fn is_zero(&self) -> bool {
        matches!(self.instructions[..], [Instruction::Constant(value)] if value.to_bits() == 0)
    }

    pub fn is_product(&self) -> bool {
        matches!(self.instructions[..], [Instruction::Product])
    }
}

impl Evaluator {
    pub fn new(core: Core) -> Self {
        Self { core, tiles: Workspace::default() }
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
        let (core, instructions) = (&self.core, &program.instructions);
        let tiles = self.tiles.reserve::<f32>(instructions.len() * TILE);
        let mut stack = SmallVec::<[Value; 8]>::new();
        for (position, instruction) in instructions.iter().enumerate() {
            let depth = stack.len() - instruction.arity();
            // Only the last instruction may store to the target, which others may still read.
            let is_last = position + 1 == instructions.len();
            let result = target.filter(|_| is_last).unwrap_or(tiles.add(depth * TILE));
            let value = match (instruction, &stack[depth..]) {
                (Instruction::Load(tensor), _) if tensor.is_uniform() => {
                    Value::Scalar(tensor.get(core, 0) as f32)
                }
                (Instruction::Load(tensor), _) => {
                    Value::Tile(tensor.load(core, start, count, result))
                }
                (&Instruction::Constant(value), _) => Value::Scalar(value as f32),
                (Instruction::Product, _) => Value::Tile(product),
                (&Instruction::Unary(op), &[Value::Scalar(x)]) => Value::Scalar(x.unary(op)),
                (&Instruction::Binary(op), &[Value::Scalar(x), Value::Scalar(y)]) => {
                    Value::Scalar(x.binary(op, y))
                }
                (instruction, arguments) => {
                    apply(core.level, instruction, arguments, result, count);
                    Value::Tile(result)
                }
            };
            stack.truncate(depth);
            stack.push(value);
        }
        match (stack[0], target) {
            (Value::Tile(values), None) => values,
            (Value::Tile(values), Some(target)) if values == target => values,
            (value, target) => {
                let target = target.unwrap_or(tiles);
                apply(core.level, &Instruction::Product, &[value], target, count);
                target
            }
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
                    each_op!(Unary op => values.iter_mut().for_each(|x| *x = x.unary(op)))
                }
                Instruction::Binary(op) => each_op!(Binary op => {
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
    fn arity(&self) -> usize {
        match self {
            Self::Load(_) | Self::Constant(_) | Self::Product => 0,
            Self::Unary(_) => 1,
            Self::Binary(_) => 2,
            Self::Select => 3,
        }
    }
}

/// A tile, or a scalar as a vector that doesn't advance, so that one loop serves both.
#[derive(Clone, Copy)]
struct Source(*const f32, usize);

impl Source {
    #[inline(always)]
    unsafe fn load<L: Lanes>(self, at: usize, lanes: usize) -> L {
        prefetch(self.0.add(at * self.1), PREFETCH_BYTES);
        f32::load(self.0.add(at * self.1), lanes)
    }
}

/// Stores `$vector` to each part of `$result`, which may be one of the sources.
macro_rules! map {
    ($result:ident, $count:ident, |$at:ident, $lanes:ident| $vector:expr) => {{
        let whole = $count - $count % LANES;
        for $at in (0..whole).step_by(LANES) {
            let $lanes = LANES;
            L::store($vector, $result.add($at));
        }
        let ($at, $lanes) = (whole, $count - whole);
        if $lanes > 0 {
            L::store_first($vector, $result.add($at), $lanes);
        }
    }};
}

kernel! {
    /// Applies an instruction to tiles. One that takes no arguments copies the one it is given.
    unsafe fn apply<L>(instruction: &Instruction, arguments: &[Value], result: *mut f32, count: usize) {
        let mut splats = [[0.0; LANES]; 3];
        let mut sources = [Source(std::ptr::null(), 0); 3];
        for ((source, splat), argument) in sources.iter_mut().zip(&mut splats).zip(arguments) {
            *source = match *argument {
                Value::Tile(values) => Source(values, 1),
                Value::Scalar(value) => {
                    *splat = [value; LANES];
                    Source(splat.as_ptr(), 0)
                }
            };
        }
        let [x, y, z] = sources;
        match (instruction, arguments) {
            (Instruction::Binary(Binary::Divide), &[_, Value::Scalar(divisor)]) if has_exact_reciprocal(divisor) => {
                map!(result, count, |at, lanes| x.load::<L>(at, lanes).times(divisor.recip()));
            }
            (&Instruction::Unary(op), _) => each_op!(Unary op => {
                map!(result, count, |at, lanes| x.load::<L>(at, lanes).unary(op))
            }),
            (&Instruction::Binary(op), _) => each_op!(Binary op => {
                map!(result, count, |at, lanes| x.load::<L>(at, lanes).binary(op, y.load(at, lanes)))
            }),
            (Instruction::Select, _) => map!(result, count, |at, lanes| {
                x.load::<L>(at, lanes).select(y.load(at, lanes), z.load(at, lanes))
            }),
            _ => map!(result, count, |at, lanes| x.load::<L>(at, lanes)),
        }
    }

    pub unsafe fn scale<L>(source: *const f32, factor: f32, target: *mut f32, count: usize) {
        map!(target, count, |at, lanes| Source(source, 1).load::<L>(at, lanes).times(factor));
    }
}
