//! Turns passes into jobs, and gathers jobs into as few launches as their order allows.
//!
//! Each job's struct has a twin in the kernel file of the same name. Nothing here calls the driver.

mod bits;
mod checksum;
mod elementwise;
mod indexing;
mod levels;
mod matmul;
mod orthonormalize;
mod pass;
mod random;
mod reduce;
mod selection;
mod settle;
mod tables;
mod tensor;

use std::ops::Range;

pub use tables::Tables;

use crate::Result;
use crate::plan::{Buffers, Expr, Op, Pass, View};
use elementwise::{Formula, Leaf};
use levels::Levels;
use pass::Step;
use tensor::{Format, Operand};

/// Past this much working memory, later jobs wait for the earlier ones and use theirs again.
/// The conformance suite's tensors are small, and must get there too.
const WORKSPACE_WORTH_REUSING: usize = if cfg!(test) { 4 << 10 } else { 256 << 20 };

pub struct Lowering<'a> {
    tables: &'a mut Tables,
    buffers: &'a Buffers,
}

impl<'a> Lowering<'a> {
    pub fn new(tables: &'a mut Tables, buffers: &'a Buffers) -> Self {
        Self { tables, buffers }
    }

    /// Lowers stages that follow each other with no collective between them.
    pub fn stages<'p>(
        &mut self,
        ops: &[Op],
        stages: impl Iterator<Item = &'p [Pass]>,
    ) -> Result<Range<usize>> {
        let mut levels = Levels::default();
        for stage in stages {
            let mut passes: Vec<&Pass> = stage.iter().collect();
            passes.sort_by_key(|pass| pass.wave);
            for wave in passes.chunk_by(|a, b| a.wave == b.wave) {
                for pass in wave {
                    if self.tables.workspace_in_use() > WORKSPACE_WORTH_REUSING {
                        levels.wait_for_all();
                        self.tables.reuse_workspace();
                    }
                    let ops = || pass.ops.iter().map(|&index| &ops[index]);
                    self.tables.level = levels.start(ops(), self.buffers);
                    self.pass(ops())?;
                    levels.end(self.tables.level);
                }
                levels.end_wave();
            }
        }
        self.tables.close()
    }

    /// Returns launches that put the sources' elements in a row of f64, and that row's address.
    pub fn read(&mut self, sources: &[View]) -> Result<(Range<usize>, usize)> {
        let row = self.temporary(Format::F64, sources.iter().map(View::len).sum());
        let mut address = row.address;
        for source in sources.iter().filter(|source| source.len() > 0) {
            self.tables.level = 0;
            let target = Operand::contiguous(address, Format::F64, source.len());
            self.assign(target, Leaf::Tensor(self.operand(source)).into())?;
            address += source.len() * size_of::<f64>();
        }
        Ok((self.tables.close()?, row.address))
    }

    fn pass<'o>(&mut self, ops: impl Iterator<Item = &'o Op>) -> Result<()> {
        let mut steps = Vec::new();
        for op in ops {
            match self.step(op, &mut steps)? {
                Some(step) => steps.push(step),
                None => {
                    self.walk(std::mem::take(&mut steps))?;
                    self.on_its_own(op)?;
                }
            }
        }
        self.walk(steps)
    }

    /// For the ops that the pass kernels run, which can share a walk over memory.
    fn step(&mut self, op: &Op, earlier: &mut Vec<Step>) -> Result<Option<Step>> {
        Ok(Some(match op {
            Op::Assign { target, source } => {
                Step::store(self.operand(target), self.formula(source))
            }
            Op::Inspect { source } => Step::inspect(self.operand(source)),
            &Op::Reduce { ref target, ref source, reduction, length, inner } => {
                reduce::step(self.operand(target), self.formula(source), reduction, [length, inner])
            }
            Op::Matmul(matmul) => self.matmul(matmul, earlier)?,
            Op::Upload { target, values } => {
                let values = Leaf::Tensor(self.constants(values));
                Step::store(self.operand(target), values.into())
            }
            _ => return Ok(None),
        }))
    }

    fn on_its_own(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Orthonormalize { target, epsilon } => self.orthonormalize(target, *epsilon),
            Op::Random { target, distribution, stream } => {
                self.random(target, *distribution, *stream)
            }
            Op::Compact { indices, count, source, threshold } => {
                self.select(source, indices, count, Some(threshold))?;
            }
            Op::TopK { values, indices, source } => self.select(source, indices, values, None)?,
            Op::Gather { target, source, indices } => self.gather(target, source, indices),
            Op::Scatter { target, indices, values, add } => {
                self.scatter(target, indices, values, *add)?;
            }
            Op::Pack { target, source, bits } => self.pack(target, source, *bits)?,
            Op::Unpack { target, source, bits } => self.unpack(target, source, *bits)?,
            Op::Assign { .. }
            | Op::Inspect { .. }
            | Op::Reduce { .. }
            | Op::Matmul(_)
            | Op::Upload { .. }
            | Op::Collective(_) => {}
        }
        Ok(())
    }

    fn assign(&mut self, target: Operand, source: Formula) -> Result<()> {
        self.walk(vec![Step::store(target, source)])
    }

    fn operand(&self, view: &View) -> Operand {
        Operand::new(view, self.buffers)
    }

    fn formula(&self, expr: &Expr) -> Formula {
        Formula::new(expr, self.buffers)
    }

    /// Uninitialised working memory.
    fn temporary(&mut self, format: Format, len: usize) -> Operand {
        Operand::contiguous(self.tables.workspace(len.saturating_mul(format.size())), format, len)
    }

    fn constants(&mut self, values: &[f64]) -> Operand {
        Operand::contiguous(self.tables.put(values), Format::F64, values.len())
    }

    /// The values of a formula in working memory.
    fn evaluated(&mut self, source: Formula, format: Format, len: usize) -> Result<Operand> {
        let values = self.temporary(format, len);
        self.assign(values.clone(), source)?;
        Ok(values)
    }
}

fn last_axis(view: &View) -> usize {
    view.dims.last().map_or(1, |dim| dim.size)
}
