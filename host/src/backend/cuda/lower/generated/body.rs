//! Turns a job's steps into a key and arguments. A value that one step stores and a later one
//! loads stays in registers, and only the last value of each operand goes to memory.

use smallvec::SmallVec;

use super::grid::{Grid, Tiling};
use super::reduce::Fold;
use super::{FusedStep, Packed, Sink, Start, Transform, repeated, repeated_down};
use crate::backend::cuda::code::Reloc;
use crate::backend::cuda::generate::{
    Access, Action, KernelKey, Layout, Merge, Skeleton, Statement, Type, Value,
};
use crate::backend::cuda::lower::formula::{Formula, Node};
use crate::backend::cuda::lower::tables::{KernelJob, Tables};
use crate::backend::cuda::lower::tensor::{Format, Operand};
use crate::plan::{Binary, Flag, LONGEST_FUSED_ROW, Unary, VECTOR_BYTES, Watch, hadamard_factor};

/// Memory that the body has loaded or stored, and the bits that belong there now.
struct Held {
    operand: Operand,
    /// None if it has no memory.
    position: Option<usize>,
    /// An f32 that was stored stays a float, until it goes to memory.
    bits: Value,
    is_stored: bool,
}

pub struct Body<'a> {
    tables: &'a mut Tables,
    grid: Grid,
    shares_columns: bool,
    accesses: Vec<Access>,
    /// Those of `Strides` in skeletons/operands.cu, for each operand.
    strides: Vec<Reloc>,
    numbers: Vec<Reloc>,
    statements: Vec<Statement>,
    held: Vec<Held>,
    result: Option<Value>,
}

impl<'a> Body<'a> {
    pub fn new(tables: &'a mut Tables, grid: Grid) -> Self {
        Self {
            tables,
            grid,
            shares_columns: false,
            accesses: Vec::new(),
            strides: Vec::with_capacity(32),
            numbers: Vec::new(),
            statements: Vec::with_capacity(16),
            held: Vec::new(),
            result: None,
        }
    }

    /// Gives the skeleton its next operand, which is plain f32 on a grid of its own.
    pub fn lend(&mut self, operand: &Operand, grid: Grid) {
        let layout = match self.place(operand, grid) {
            Layout::ByRow => Layout::Strided,
            layout => layout,
        };
        self.accesses.push(Access::Floats(layout));
    }

    /// Gives the skeleton memory that it lays out itself, with this far from one matrix's to the next.
    pub fn lend_memory(&mut self, address: Reloc, stride: usize) {
        self.strides.push(address);
        self.strides.extend([0, 0, stride, 0, 0].map(Reloc::plain));
        self.accesses.push(Access::Floats(Layout::Strided));
    }

    pub fn finish(mut self, steps: &[FusedStep], skeleton: Skeleton, tiling: Tiling) -> KernelJob {
        self.shares_columns = skeleton.shares_columns();
        steps.iter().for_each(|step| self.step(step));
        for Held { position, mut bits, is_stored, .. } in std::mem::take(&mut self.held) {
            if let Some(position) = position.filter(|_| is_stored) {
                if self.is_float(bits) {
                    bits = self.emit(Action::Encode(bits), Type::Bits(Format::F32));
                }
                self.emit(Action::Store { operand: position, bits }, Type::Nothing);
            }
        }
        if self.numbers.is_empty() {
            // An array needs an element.
            self.numbers.push(Reloc::default());
        }

        let (Grid { stack, rows, columns }, matrices) = (self.grid, self.grid.matrices());
        let Tiling { row_blocks, column_blocks, width, span, thin } = tiling;
        let width_bits = width.max(1).ilog2() as usize;
        let header = [rows, columns, stack[1], row_blocks, column_blocks, width_bits, span, thin];
        let words = [&header.map(Reloc::plain)[..], &self.strides, &self.numbers].concat();
        let key = KernelKey {
            skeleton,
            axes: match (matrices, rows, skeleton) {
                (2.., ..) | (.., Skeleton::Tiles { .. }) => 4,
                (_, 1, Skeleton::Map { goes_across: true, .. }) => 1,
                _ => 2,
            },
            has_full_quads: columns.is_multiple_of(4),
            operands: self.accesses,
            numbers: self.numbers.len(),
            statements: self.statements,
            result: self.result,
        };
        KernelJob { key, words, blocks: matrices * row_blocks * column_blocks }
    }

    fn step(&mut self, FusedStep { start, formula, transform, sink, .. }: &FusedStep) {
        let given = match start {
            Start::Nothing => None,
            Start::Outer(_) => Some(self.emit(Action::Product, Type::Float)),
            Start::Unpack(packed) => {
                let operand = self.fields(packed);
                Some(self.emit(Action::Unpack { operand }, Type::Float))
            }
            &Start::Dither { stream, position, are_signs } => {
                self.strides
                    .extend([stream].into_iter().chain([Reloc::default(); 4]).chain([position]));
                self.accesses.push(Access::Dither);
                Some(self.emit(
                    Action::Draw { operand: self.accesses.len() - 1, are_signs },
                    Type::Float,
                ))
            }
            Start::Loop(looped) => {
                let is_wide = looped.source.is_wide();
                let kind = if looped.is_of_parts { Type::Float } else { looped.fold.kind(is_wide) };
                let (merge, turns) = (looped.fold.merge, self.number(Reloc::plain(looped.turns)));
                let begin = self.emit(Action::Loop { merge, turns }, kind);
                let value = self.formula(&looped.source, is_wide, None, Self::load_in_loop);
                let value = self.term(value, looped.fold, kind);
                self.emit(Action::EndLoop { begin, value }, Type::Nothing);
                Some(self.root(begin, looped.fold))
            }
        };
        let has_wide_target = matches!(sink, Sink::Store(target) if target.format.is_wide());
        let is_wide = has_wide_target && transform.is_none() || formula.is_wide();
        let value = match given {
            Some(given) if formula.is_just_given() => given,
            _ => self.formula(formula, is_wide, given, Self::load),
        };
        let value = transform.as_ref().map_or(value, |transform| self.transform(transform, value));
        match *sink {
            Sink::Nowhere => {}
            Sink::Store(ref target) => self.store(target, value),
            Sink::Pack(ref packed) => {
                let (operand, value) = (self.fields(packed), self.cast(value, Type::Float));
                self.emit(Action::Pack { operand, value }, Type::Nothing);
            }
            Sink::Rows { ref target, fold, length } => {
                let kind = fold.kind(is_wide);
                let value = self.term(value, fold, kind);
                if length > LONGEST_FUSED_ROW {
                    self.result = Some(value);
                } else {
                    let total = self.emit(Action::FoldRow(fold.merge, value), kind);
                    let total = self.root(total, fold);
                    self.store(&repeated(target, length), total);
                }
            }
            Sink::Columns { ref target, fold: fold @ Fold { merge, takes_root, .. }, tile } => {
                let kind = fold.kind(is_wide);
                let value = self.term(value, fold, kind);
                let total = self.emit(Action::FoldColumn { merge, value, takes_root }, kind);
                self.store(&repeated_down(target, tile), total);
            }
            Sink::Sums(_) | Sink::FirstDigits { .. } => {
                self.result = Some(self.cast(value, Type::Float));
            }
        }
    }

    fn formula(
        &mut self,
        formula: &Formula,
        is_wide: bool,
        given: Option<Value>,
        load: fn(&mut Self, &Operand) -> Value,
    ) -> Value {
        let kind = if is_wide { Type::Double } else { Type::Float };
        let mut stack = SmallVec::<[Value; 8]>::new();
        for node in &formula.0 {
            // The recorder has checked that no argument is missing.
            let mut pop = || stack.pop().unwrap_or(0);
            let value = match *node {
                Node::Load(ref operand) => {
                    let bits = load(self, operand);
                    self.decode(operand, bits)
                }
                Node::Number(number) => {
                    let position = self.number(number);
                    self.emit(Action::Number(position), kind)
                }
                Node::Given => given.unwrap_or(0),
                Node::Unary(op) => self.emit(Action::Unary(op, pop()), kind),
                Node::Binary(op) => {
                    let [right, left] = [pop(), pop()];
                    self.emit(Action::Binary(op, [left, right]), kind)
                }
                Node::Select => {
                    let [no, yes, condition] = [pop(), pop(), pop()];
                    self.emit(Action::Select([condition, yes, no]), kind)
                }
            };
            stack.push(self.cast(value, kind));
        }
        stack[0]
    }

    fn transform(&mut self, transform: &Transform, value: Value) -> Value {
        let value = self.cast(value, Type::Float);
        let action = match *transform {
            Transform::Hadamard(length) => {
                let factor = self.number(Reloc::constant(hadamard_factor(length).into()));
                Action::Hadamard { value, rounds: length.ilog2() as u8, factor }
            }
            Transform::Table(ref table, usage) => {
                self.strides.push(table.address);
                self.strides.extend([table.len(), table.dims[0].stride, 0, 0, 0].map(Reloc::plain));
                self.accesses.push(Access::Table);
                Action::Consult { operand: self.accesses.len() - 1, usage, value }
            }
        };
        self.emit(action, Type::Float)
    }

    /// What a fold merges for a value.
    fn term(&mut self, value: Value, fold: Fold, kind: Type) -> Value {
        let value = self.cast(value, kind);
        match fold.squares {
            true => self.emit(Action::Binary(Binary::Multiply, [value; 2]), kind),
            false => value,
        }
    }

    fn root(&mut self, total: Value, fold: Fold) -> Value {
        if fold.takes_root {
            self.emit(Action::Unary(Unary::Sqrt, total), Type::Double)
        } else {
            total
        }
    }

    fn load(&mut self, operand: &Operand) -> Value {
        if let Some(held) = self.find(operand) {
            return held.bits;
        }
        let position = self.elements(operand);
        let bits = self.emit(Action::Fetch { operand: position }, Type::Bits(operand.format));
        self.held.push(Held {
            operand: operand.clone(),
            position: Some(position),
            bits,
            is_stored: false,
        });
        bits
    }

    /// No op of the pass stores to what a loop loads.
    fn load_in_loop(&mut self, operand: &Operand) -> Value {
        let position = self.elements(operand);
        self.emit(Action::Load { operand: position }, Type::Bits(operand.format))
    }

    fn decode(&mut self, operand: &Operand, bits: Value) -> Value {
        let kind = if operand.format.is_wide() { Type::Double } else { Type::Float };
        let mut value =
            if self.is_float(bits) { bits } else { self.emit(Action::Decode(bits), kind) };
        if operand.is_scaled {
            value = self.emit(Action::Unscale(value), kind);
        }
        if operand.watch == Watch::Loads { self.emit(Action::Clean(value), kind) } else { value }
    }

    fn store(&mut self, target: &Operand, mut value: Value) {
        if target.is_scaled {
            value = self.emit(Action::Scale(value), Type::Float);
        }
        if let Some(flag) = target.watch.on_overflow() {
            self.emit(Action::Watch { value, flag, limit: target.overflow_bits }, Type::Nothing);
        }
        if target.format.is_wide() {
            value = self.cast(value, Type::Double);
        }
        let bits = match target.format {
            Format::F32 if self.is_float(value) => value,
            format => self.emit(Action::Encode(value), Type::Bits(format)),
        };
        if let Some(held) = self.find(target) {
            (held.bits, held.is_stored) = (bits, true);
            return;
        }
        let position = (!target.is_in_registers).then(|| self.elements(target));
        self.held.push(Held { operand: target.clone(), position, bits, is_stored: true });
    }

    /// An input and its output are the same memory.
    fn find(&mut self, wanted: &Operand) -> Option<&mut Held> {
        self.held.iter_mut().find(|Held { operand, .. }| {
            (operand.address, operand.format) == (wanted.address, wanted.format)
                && operand.dims == wanted.dims
        })
    }

    fn elements(&mut self, operand: &Operand) -> usize {
        // A gradient is loaded once and stored once, so it shouldn't push state out of the cache.
        let is_passing = matches!(operand.watch, Watch::Loads | Watch::Stores(Flag::Overflow));
        let layout = match self.place(operand, self.grid) {
            Layout::Vectors if is_passing && operand.format == Format::F32 => Layout::Streamed,
            layout => layout,
        };
        self.accesses.push(Access::Elements(operand.format, layout));
        self.accesses.len() - 1
    }

    fn fields(&mut self, &Packed { ref bytes, bits, fields }: &Packed) -> usize {
        let grid = self.grid.with(self.grid.rows, (fields * usize::from(bits)).div_ceil(8));
        let layout = match self.place(bytes, grid) {
            Layout::Vectors if matches!(bits, 4 | 8) => Layout::Vectors,
            Layout::Irregular => Layout::Irregular,
            _ => Layout::Strided,
        };
        self.accesses.push(Access::Fields(bits, layout));
        self.accesses.len() - 1
    }

    /// Adds an operand's strides to the job.
    fn place(&mut self, operand: &Operand, grid: Grid) -> Layout {
        self.strides.push(operand.address);
        let Some([outer, inner, down, across]) = operand.strides_on(grid.shape()) else {
            let (count, axes) =
                (Reloc::plain(operand.dims.len()), operand.put_axes(0, self.tables));
            self.strides
                .extend([count, axes].into_iter().chain([0, 0, operand.turn].map(Reloc::plain)));
            return Layout::Irregular;
        };
        self.strides.extend([down, across, inner, outer, operand.turn].map(Reloc::plain));
        let is_aligned = operand.alignment >= (4 * operand.format.size()).min(VECTOR_BYTES)
            && (outer | inner | down | operand.turn | grid.columns).is_multiple_of(4);
        match across {
            0 if grid.columns > 1 => Layout::ByRow,
            _ if down == 0 && grid.rows > 1 && self.shares_columns => Layout::ByColumn,
            1 if is_aligned && u32::try_from(down * operand.format.size()).is_ok() => {
                Layout::Vectors
            }
            _ => Layout::Strided,
        }
    }

    fn number(&mut self, number: Reloc) -> usize {
        self.numbers.push(number);
        self.numbers.len() - 1
    }

    fn is_float(&self, value: Value) -> bool {
        self.statements[value].gives == Type::Float
    }

    fn cast(&mut self, value: Value, kind: Type) -> Value {
        if self.statements[value].gives == kind {
            value
        } else {
            self.emit(Action::Cast(value), kind)
        }
    }

    fn emit(&mut self, action: Action, gives: Type) -> Value {
        self.statements.push(Statement { action, gives });
        self.statements.len() - 1
    }
}

impl Fold {
    /// Sums are in f64, so counts are exact and squares can't overflow. Extremes need no more
    /// than their values have.
    fn kind(self, is_wide: bool) -> Type {
        if is_wide || self.merge == Merge::Sum { Type::Double } else { Type::Float }
    }
}
