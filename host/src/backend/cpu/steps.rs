//! Compiles an f32 expression into steps on one accumulator, which `registers` runs.
//!
//! A run is a stretch of elements in which each operand is either contiguous or one number. So
//! a value that is broadcast along a row is loaded once, and never expanded.

use smallvec::SmallVec;

use super::elementwise::Instruction;
use super::tensor::Tensor;
use crate::DType;
use crate::plan::{Binary, Unary};

/// Shorter rows are cheaper to gather into a tile than to start one by one.
const SHORTEST_RUN: usize = 64;

/// The result of the instruction at this position.
#[derive(Clone, Copy, PartialEq)]
pub struct Value {
    pub at: u8,
    /// It is one number throughout a run.
    pub is_scalar: bool,
}

/// How to find an instruction's result before the steps need it.
#[derive(Clone, Copy)]
pub enum Setup {
    /// Loads a scalar, or computes it from those at these positions.
    Scalar([u8; 3]),
    /// Loads a scalar from an f32 or bf16 tensor that has one for each run.
    Column,
    /// Points at the elements in their tensor.
    InPlace,
    /// Copies them into a tile.
    Gathered,
    Product,
}

#[derive(Clone, Copy)]
pub enum AccumulatorStep {
    Load(Value),
    Widen(u8, DType),
    /// Undoes the loss scale.
    Times(f32),
    /// Replaces non-finite elements by 0, and reports them.
    Clean,
    /// Saves the accumulator for a later step, as the result at this position.
    Spill(u8),
    Unary(Unary),
    /// The accumulator is the left argument.
    Left(Binary, Value),
    Right(Binary, Value),
    /// The accumulator is the condition.
    Select(Value, Value),
}

#[derive(Default)]
pub struct Code {
    /// Setups that hold for any number of runs, by position.
    pub once: SmallVec<[(u8, Setup); 4]>,
    pub each_run: SmallVec<[(u8, Setup); 4]>,
    pub steps: SmallVec<[AccumulatorStep; 6]>,
    /// Its length, or `usize::MAX` if all elements are one run.
    pub run: usize,
    /// Whether it needs tiles, and so takes at most one at a time.
    pub gathers: bool,
}

fn must_gather(tensor: &Tensor) -> bool {
    let (run, stride) = tensor.run();
    run < SHORTEST_RUN || stride > 1 || tensor.dtype.is_index()
}

impl Code {
    pub fn new(instructions: &[Instruction]) -> Self {
        let runs = instructions.iter().filter_map(|instruction| match instruction {
            Instruction::Load(tensor) if !must_gather(tensor) => Some(tensor.run().0),
            _ => None,
        });
        // All operands have one shape, so the shortest run divides the others.
        let mut code = Self { run: runs.min().unwrap_or(usize::MAX), ..Self::default() };
        let (mut stack, mut held) = (SmallVec::<[Value; 8]>::new(), None);
        for (instruction, at) in instructions.iter().zip(0..=u8::MAX) {
            let depth = stack.len() - instruction.arity();
            let is_scalar = code.add(instruction, at, &stack[depth..], &mut held);
            stack.truncate(depth);
            stack.push(Value { at, is_scalar });
        }
        code.hold(stack[0], &mut held);
        code
    }

    /// Returns whether the result is a scalar. `held` is the position of the accumulator's value.
    fn add(
        &mut self,
        instruction: &Instruction,
        at: u8,
        arguments: &[Value],
        held: &mut Option<u8>,
    ) -> bool {
        let step = match (instruction, arguments) {
            (Instruction::Load(tensor), _) => return self.load(tensor, at, held),
            (Instruction::Product, _) => {
                self.once.push((at, Setup::Product));
                return false;
            }
            _ if arguments.iter().all(|argument| argument.is_scalar) => {
                let positions = [0, 1, 2].map(|index| arguments.get(index).map_or(at, |x| x.at));
                let varies = self.each_run.iter().any(|(at, _)| positions.contains(at));
                self.set_up(varies, at, Setup::Scalar(positions));
                return true;
            }
            (&Instruction::Binary(op), &[x, y]) if *held == Some(y.at) => {
                AccumulatorStep::Right(op, x)
            }
            _ => {
                self.hold(arguments[0], held);
                match *instruction {
                    Instruction::Unary(op) => AccumulatorStep::Unary(op),
                    Instruction::Binary(op) => AccumulatorStep::Left(op, arguments[1]),
                    _ => AccumulatorStep::Select(arguments[1], arguments[2]),
                }
            }
        };
        self.steps.push(step);
        *held = Some(at);
        false
    }

    fn set_up(&mut self, varies: bool, at: u8, setup: Setup) {
        if varies { &mut self.each_run } else { &mut self.once }.push((at, setup));
    }

    fn load(&mut self, tensor: &Tensor, at: u8, held: &mut Option<u8>) -> bool {
        if must_gather(tensor) {
            self.once.push((at, Setup::Gathered));
            self.gathers = true;
            return false;
        }
        let (run, stride) = tensor.run();
        let is_as_stored = tensor.scale == 1.0 && !tensor.is_input;
        let is_plain = tensor.dtype == DType::F32 && is_as_stored;
        let is_column = matches!(tensor.dtype, DType::F32 | DType::BF16) && tensor.is_matrix();
        let setup = match stride {
            0 if is_as_stored && is_column && run == self.run => Setup::Column,
            0 => Setup::Scalar([at; 3]),
            _ => Setup::InPlace,
        };
        self.set_up(run != usize::MAX, at, setup);
        if stride == 1 && !is_plain {
            self.steps.extend(held.replace(at).map(AccumulatorStep::Spill));
            self.steps.push(AccumulatorStep::Widen(at, tensor.dtype));
            self.steps
                .extend((tensor.scale != 1.0).then(|| AccumulatorStep::Times(1.0 / tensor.scale)));
            self.steps.extend(tensor.is_input.then_some(AccumulatorStep::Clean));
        }
        stride == 0
    }

    fn hold(&mut self, value: Value, held: &mut Option<u8>) {
        if *held != Some(value.at) {
            self.steps.extend(held.replace(value.at).map(AccumulatorStep::Spill));
            self.steps.push(AccumulatorStep::Load(value));
        }
    }
}
