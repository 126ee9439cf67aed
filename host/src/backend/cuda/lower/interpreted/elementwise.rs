//! Compiles expressions for the kernels' accumulator machine.

use bytemuck::NoUninit;
use smallvec::SmallVec;

use super::grid::Grid;
use super::matmul::{Factors, Parts};
use crate::Result;
use crate::backend::cuda::code::{Reloc, relocatable, without_relocs};
use crate::backend::cuda::lower::Tables;
use crate::backend::cuda::lower::formula::{self, Formula};
use crate::backend::cuda::lower::tensor::Operand;
use crate::error::require;
use crate::plan::{Binary, Unary};

const SLOTS: u8 = 7;

/// As in elementwise.cu: the unary ops, the binary ones, and then the machine's own.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(transparent)]
struct Opcode(u8);

impl Opcode {
    const TAKE: Self = Self((Unary::ALL.len() + Binary::ALL.len()) as u8);
    const SELECT: Self = Self(Self::TAKE.0 + 1);
    const SAVE: Self = Self(Self::TAKE.0 + 2);
    const STORE: Self = Self(Self::TAKE.0 + 3);
    const ACCUMULATE: Self = Self(Self::TAKE.0 + 4);
}

impl From<Unary> for Opcode {
    fn from(op: Unary) -> Self {
        Self(op as u8)
    }
}

impl From<Binary> for Opcode {
    fn from(op: Binary) -> Self {
        Self(Unary::ALL.len() as u8 + op as u8)
    }
}

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(u8)]
enum Source {
    #[default]
    Nothing,
    Tensor,
    Constant,
    Slot,
    Product,
    Parts,
}

/// An instruction's second operand.
#[derive(Clone, Copy)]
struct Argument(Source, Reloc);

impl Argument {
    fn nothing() -> Self {
        Self(Source::Nothing, Reloc::default())
    }
}
without_relocs!(Opcode, Source);

relocatable! {
    struct Instruction {
        argument: Reloc,
        opcode: Opcode,
        source: Source,
        condition: u8,
        is_swapped: bool,
        padding: u32,
    }
}
const _: () = assert!(size_of::<Instruction>() == 16);

/// Where an epilogue gets its product from.
pub enum Given {
    Product(Box<Factors>),
    Parts(Parts),
}

enum Leaf<'a> {
    Tensor(&'a Operand),
    Number(Reloc),
    Given(Option<&'a Given>),
}

/// Arguments are indices of earlier nodes.
enum Node<'a> {
    Leaf(Leaf<'a>),
    Unary(Unary, usize),
    Binary(Binary, [usize; 2]),
    Select([usize; 3]),
}

/// A formula's tree. The root comes last.
struct Tree<'a> {
    /// Each with the number of slots that it takes to compute.
    nodes: SmallVec<[(Node<'a>, u8); 8]>,
}

impl<'a> Tree<'a> {
    fn new(formula: &'a Formula, given: Option<&'a Given>) -> Self {
        let (mut tree, mut stack) =
            (Self { nodes: SmallVec::new() }, SmallVec::<[usize; 8]>::new());
        for (index, node) in formula.0.iter().enumerate() {
            // The recorder has checked that no argument is missing.
            let mut pop = || stack.pop().unwrap_or(0);
            let node = match *node {
                formula::Node::Load(ref operand) => Node::Leaf(Leaf::Tensor(operand)),
                formula::Node::Number(number) => Node::Leaf(Leaf::Number(number)),
                formula::Node::Given => Node::Leaf(Leaf::Given(given)),
                formula::Node::Unary(op) => Node::Unary(op, pop()),
                formula::Node::Binary(op) => {
                    let [right, left] = [pop(), pop()];
                    Node::Binary(op, [left, right])
                }
                formula::Node::Select => {
                    let [no, yes, condition] = [pop(), pop(), pop()];
                    Node::Select([condition, yes, no])
                }
            };
            let slots = tree.slots_for(&node);
            tree.nodes.push((node, slots));
            stack.push(index);
        }
        tree
    }

    fn leaf(&self, index: usize) -> Option<&Leaf<'a>> {
        if let Node::Leaf(leaf) = &self.nodes[index].0 { Some(leaf) } else { None }
    }

    /// The arguments that need instructions of their own, and whether each then goes to a slot.
    /// The one that takes the most slots goes first, while all are free.
    fn agenda(&self, condition: Option<usize>, pair: [usize; 2]) -> SmallVec<[(usize, bool); 3]> {
        let computed = pair.into_iter().filter(|&index| self.leaf(index).is_none());
        let mut agenda: SmallVec<[_; 3]> =
            condition.into_iter().chain(computed).map(|index| (index, true)).collect();
        agenda.sort_by_key(|&(index, _)| std::cmp::Reverse(self.nodes[index].1.max(1)));
        if let Some((last, is_saved)) = agenda.last_mut() {
            *is_saved = Some(*last) == condition;
        }
        agenda
    }

    fn slots_for(&self, node: &Node) -> u8 {
        let agenda = match *node {
            Node::Leaf(_) => return 0,
            Node::Unary(_, argument) => return self.nodes[argument].1,
            Node::Binary(_, pair) => self.agenda(None, pair),
            Node::Select([condition, yes, no]) => self.agenda(Some(condition), [yes, no]),
        };
        let peak = |(&(index, is_saved), held): (&(usize, bool), u8)| {
            held + self.nodes[index].1.max(is_saved.into())
        };
        agenda.iter().zip(0..).map(peak).max().unwrap_or(0)
    }
}

/// The instructions of one job.
pub struct Program<'a> {
    tables: &'a mut Tables,
    grid: Grid,
    is_wide: bool,
    instructions: SmallVec<[Instruction; 16]>,
    /// A tensor whose values are in the accumulator.
    held: Option<&'a Operand>,
}

impl<'a> Program<'a> {
    pub fn new(tables: &'a mut Tables, grid: Grid, is_wide: bool) -> Self {
        Self { tables, grid, is_wide, instructions: SmallVec::new(), held: None }
    }

    /// Leaves the formula's values in the accumulator.
    pub fn compute(&mut self, formula: &Formula, given: Option<&Given>) -> Result<()> {
        let formula = &Tree::new(formula, given);
        let root = formula.nodes.len() - 1;
        require!(formula.nodes[root].1 <= SLOTS, "an expression is nested too deeply; split it");
        self.node(formula, root, 0);
        Ok(())
    }

    pub fn store(&mut self, target: &'a Operand) {
        let argument = self.tensor(target);
        self.emit(Opcode::STORE, argument);
        self.held = (target.is_plain() && !self.is_wide).then_some(target);
    }

    pub fn accumulate(&mut self) {
        let held = self.held;
        self.emit(Opcode::ACCUMULATE, Argument::nothing());
        self.held = held;
    }

    /// Returns its address and its length.
    pub fn finish(self) -> (Reloc, u32) {
        (self.tables.put(&self.instructions), self.instructions.len() as u32)
    }

    /// Slots from `free` on may be used.
    fn node(&mut self, formula: &Tree, index: usize, free: u8) {
        match formula.nodes[index].0 {
            Node::Leaf(ref leaf) if self.holds(leaf) => {}
            Node::Leaf(ref leaf) => {
                let argument = self.leaf(leaf);
                self.emit(Opcode::TAKE, argument);
            }
            Node::Unary(op, argument) => {
                self.node(formula, argument, free);
                self.emit(op.into(), Argument::nothing());
            }
            Node::Binary(op, pair) => self.combine(formula, op.into(), None, pair, free),
            Node::Select([condition, yes, no]) => {
                self.combine(formula, Opcode::SELECT, Some(condition), [yes, no], free);
            }
        }
    }

    fn combine(
        &mut self,
        formula: &Tree,
        opcode: Opcode,
        condition: Option<usize>,
        [left, right]: [usize; 2],
        free: u8,
    ) {
        let agenda = formula.agenda(condition, [left, right]);
        for (&(index, is_saved), slot) in agenda.iter().zip(free..) {
            self.node(formula, index, slot);
            if is_saved {
                self.emit(Opcode::SAVE, Argument(Source::Nothing, Reloc::plain(slot.into())));
            }
        }
        let slot = |index| Some(free + agenda.iter().position(|&(at, _)| at == index)? as u8);
        let argument = |program: &mut Self, index| match formula.leaf(index) {
            Some(leaf) => program.leaf(leaf),
            None => Argument(Source::Slot, Reloc::plain(slot(index).unwrap_or(0).into())),
        };
        let is_in_accumulator = |index| match formula.leaf(index) {
            Some(leaf) => self.holds(leaf),
            None => agenda.last() == Some(&(index, false)),
        };
        let is_swapped = is_in_accumulator(right);
        if !is_swapped && !is_in_accumulator(left) {
            let left = argument(self, left);
            self.emit(Opcode::TAKE, left);
        }
        let other = argument(self, if is_swapped { left } else { right });
        let instruction = self.emit(opcode, other);
        instruction.is_swapped = is_swapped;
        instruction.condition = condition.and_then(slot).unwrap_or(0);
    }

    fn holds(&self, leaf: &Leaf) -> bool {
        matches!(leaf, Leaf::Tensor(operand) if self.held == Some(*operand))
    }

    fn leaf(&mut self, leaf: &Leaf) -> Argument {
        match leaf {
            Leaf::Tensor(operand) => self.tensor(operand),
            Leaf::Number(number) => Argument(Source::Constant, *number),
            Leaf::Given(Some(Given::Product(factors))) => {
                Argument(Source::Product, self.tables.put(&[**factors]))
            }
            Leaf::Given(Some(Given::Parts(parts))) => {
                Argument(Source::Parts, parts.put(self.grid, self.tables))
            }
            Leaf::Given(None) => Argument::nothing(),
        }
    }

    fn tensor(&mut self, operand: &Operand) -> Argument {
        let tensor = operand.describe_on(self.grid, self.tables);
        Argument(Source::Tensor, self.tables.put(&[tensor]))
    }

    fn emit(&mut self, opcode: Opcode, Argument(source, argument): Argument) -> &mut Instruction {
        let (condition, is_swapped, last) = (0, false, self.instructions.len());
        self.held = None;
        self.instructions.push(Instruction {
            argument,
            opcode,
            source,
            condition,
            is_swapped,
            padding: 0,
        });
        &mut self.instructions[last]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_number_the_ops_as_the_host_does() {
        let rows = include_str!("../../kernels/scalar.cu").lines();
        let rows = rows.filter_map(|row| Some(row.trim().strip_prefix("OP(")?.split_once(',')?.0));
        let unary = Unary::ALL.map(|op| format!("{op:?}"));
        let binary = Binary::ALL.map(|op| format!("{op:?}"));
        assert_eq!(Vec::from_iter(rows), [&unary[..], &binary].concat());
    }
}
