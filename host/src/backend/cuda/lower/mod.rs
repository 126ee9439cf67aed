//! Turns a plan's passes into jobs, and gives all the jobs of a wave that share a kernel one launch.
//!
//! Expressions, reductions, products, transforms and packing are `generated` or `interpreted`. The other ops
//! have one kind of kernel. Each job's struct has a twin in the kernel file of the same name.
//! Nothing here calls the driver.

mod checksum;
mod formula;
mod generated;
mod indexing;
mod interpreted;
mod orthonormalize;
mod random;
mod selection;
mod settle;
mod tables;
mod tensor;

use std::collections::BTreeMap;
use std::ops::Range;

pub use checksum::checksum;
pub use orthonormalize::{Matrices, orthonormalize};
pub use tensor::Format;

use super::code::{Code, Reloc};
use super::generate::{KernelKey, Needed};
use crate::Result;
use crate::plan::{Expr, Op, Operands, Plan, Stage, Term, View, Walk, waves};
use formula::Formula;
use tables::Tables;
use tensor::Operand;

/// An assignment to up to this many elements takes about as long as a launch does. So it gets no
/// launch of its own: it joins a larger one's, or else the interpreter's, which serves all formulas
/// and gives the same bits. The conformance suite's tensors must get their own kernels.
const NOT_WORTH_A_LAUNCH: usize = if cfg!(test) { 2 } else { 1 << 16 };
/// The plan's own ops on its flags have this many elements.
const FLAGS: usize = 2;

struct Lowering<'a> {
    tables: Tables,
    operands: &'a Operands,
    /// Whether the current pass gets generated kernels.
    generates: bool,
    /// The memory of its transient tensors, unless they stay in registers.
    transients: Vec<Reloc>,
    /// What the current wave leaves to be orthonormalised.
    matrices: Vec<Matrices>,
}

/// Returns each segment's code.
pub fn plan(plan: &Plan, generates: bool) -> Result<(Vec<Code>, Needed)> {
    // Only lowering a pass shows how large its kernels are. If any is too large, we start again.
    let mut most_ops = BTreeMap::new();
    loop {
        let before = most_ops.clone();
        let (segments, keys) = stages(plan, generates, &mut most_ops)?;
        if most_ops == before {
            let lacks_large_ones = most_ops.values().any(|&most| most == 0);
            return Ok((segments, Needed { keys, lacks_large_ones }));
        }
    }
}

/// `most_ops` has, by their first ops, the passes that are too long for a kernel, and how many of
/// their ops may share one. That is halved if it is still too many. With 0 they are interpreted.
fn stages(
    plan: &Plan,
    generates: bool,
    most_ops: &mut BTreeMap<usize, usize>,
) -> Result<(Vec<Code>, Vec<KernelKey>)> {
    let mut lowering = Lowering::new(&plan.operands, generates);
    let mut segments = Vec::new();
    for stage in &plan.stages {
        let passes = match stage {
            Stage::Compute(passes) => passes,
            Stage::Exchange(_) => {
                segments.push(lowering.tables.end_segment()?);
                continue;
            }
        };
        for wave in waves(passes) {
            let mut small = Vec::new();
            for pass in wave {
                lowering.tables.begin_pass()?;
                let most = most_ops.get(&pass.ops[0]).copied().unwrap_or(pass.ops.len());
                lowering.generates =
                    generates && pass.walk.is_none_or(|walk| walk.len > FLAGS) && most > 0;
                let ops = pass.ops.iter().map(|&index| &plan.ops[index]);
                lowering.place_transients(ops.clone(), pass.walk, most == pass.ops.len());
                match &plan.ops[pass.ops[0]] {
                    _ if !lowering.generates => lowering.interpreted_pass(ops)?,
                    Op::Assign { target, source }
                        if pass.ops.len() == 1 && target.len() <= NOT_WORTH_A_LAUNCH =>
                    {
                        small.push((target, source))
                    }
                    _ => {
                        for part in pass.ops.chunks(most) {
                            let part = part.iter().map(|&index| &plan.ops[index]);
                            lowering.generated_pass(part, pass.walk)?;
                        }
                    }
                }
                if lowering.tables.has_large_key {
                    most_ops.insert(pass.ops[0], if most > 1 { most.div_ceil(2) } else { 0 });
                }
            }
            lowering.generates = generates;
            for (target, source) in small {
                lowering.tables.begin_pass()?;
                lowering.assign(lowering.operand(target), lowering.formula(source))?;
            }
            lowering.tables.close_and_stop_for(std::mem::take(&mut lowering.matrices))?;
        }
    }
    settle::overwrite(&mut lowering.tables, &plan.overwrites);
    segments.push(lowering.tables.end_segment()?);
    Ok((segments, lowering.tables.into_keys()))
}

/// Returns code that puts the sources' elements in the working memory as f64, and where.
pub fn read(sources: &[View], operands: &Operands) -> Result<(Code, Range<usize>)> {
    let mut lowering = Lowering::new(operands, false);
    let bytes = |source: &View| source.len() * size_of::<f64>();
    lowering.tables.workspace(sources.iter().map(bytes).sum());
    let mut end = 0;
    for source in sources.iter().filter(|source| source.len() > 0) {
        lowering.tables.level = 0;
        let target = Operand::contiguous(Reloc::workspace(end), Format::F64, source.len());
        lowering.assign(target, lowering.operand(source).into())?;
        end += bytes(source);
    }
    Ok((lowering.tables.end_segment()?, 0..end))
}

impl<'a> Lowering<'a> {
    fn new(operands: &'a Operands, generates: bool) -> Self {
        let (tables, transients, matrices) = Default::default();
        Self { tables, operands, generates, transients, matrices }
    }

    /// Gives a pass's transient tensors working memory, unless one generated job has all its ops.
    fn place_transients<'o>(
        &mut self,
        ops: impl Iterator<Item = &'o Op> + Clone,
        walk: Option<Walk>,
        is_whole: bool,
    ) {
        let mut sizes = BTreeMap::new();
        for op in ops.clone() {
            op.visit(|view, _| {
                let operand = self.operands[view];
                sizes.extend(
                    operand.transient.map(|number| (number, view.len() * operand.dtype.size())),
                );
            });
        }
        self.transients.clear();
        if !(sizes.is_empty() || self.generates && is_whole && self.is_one_job(ops, walk)) {
            self.transients =
                sizes.into_values().map(|bytes| self.tables.workspace(bytes)).collect();
        }
    }

    /// For the ops that share no walk with others.
    fn on_its_own(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Orthonormalize { target, epsilon } => self.orthonormalize(target, *epsilon)?,
            Op::Random { target, law, parameters, stream } => {
                self.random(target, *law, *parameters, *stream)
            }
            Op::Compact { indices, count, source, threshold } => {
                self.compact(source, indices, count, threshold)?;
            }
            Op::TopK { values, indices, source } => self.top_k(source, indices, values)?,
            Op::Gather { target, source, indices } => self.gather(target, source, indices),
            Op::Scatter { target, indices, values, add } => {
                self.scatter(target, indices, values, *add)?;
            }
            Op::Upload { target, values } => {
                let source = self.tables.upload(values.clone());
                let source = Operand::contiguous(source, Format::F64, values.len());
                self.interpreted_assign(self.operand(target), source.into())?;
            }
            Op::Assign { .. }
            | Op::Inspect { .. }
            | Op::Reduce { .. }
            | Op::Matmul(_)
            | Op::Hadamard { .. }
            | Op::Table { .. }
            | Op::Pack { .. }
            | Op::Unpack { .. }
            | Op::Collective(_) => {}
        }
        Ok(())
    }

    fn assign(&mut self, target: Operand, source: Formula) -> Result<()> {
        match self.generates {
            true => self.generated_assign(target, source),
            false => self.interpreted_assign(target, source),
        }
    }

    fn operand(&self, view: &View) -> Operand {
        Operand::new(view, self.operands, &self.transients)
    }

    fn formula(&self, expr: &Expr) -> Formula {
        Formula::new(expr, |view| self.operand(view))
    }

    /// Uninitialised working memory.
    fn temporary(&mut self, format: Format, len: usize) -> Operand {
        Operand::contiguous(self.tables.workspace(len.saturating_mul(format.size())), format, len)
    }

    /// The values of a formula in working memory.
    fn evaluated(&mut self, source: Formula, format: Format, len: usize) -> Result<Operand> {
        let values = self.temporary(format, len);
        self.assign(values.clone(), source)?;
        Ok(values)
    }

    /// A product's smaller operand as plain f32, and its axes. What is broadcast is evaluated once.
    fn factor(&mut self, expr: &Expr) -> Result<(Operand, View)> {
        if let [Term::Load(view)] = &expr.terms[..]
            && self.operand(view).is_plain()
        {
            return Ok((self.operand(view), view.clone()));
        }
        let mut distinct = expr.clone();
        for axis in 0..expr.shape.len() {
            if expr.views().all(|view| view.dims[axis].stride == 0) {
                distinct.shape[axis] = 1;
                distinct.views_mut().for_each(|view| view.dims[axis].size = 1);
            }
        }
        let values = self.evaluated(self.formula(&distinct), Format::F32, distinct.len())?;
        let layout = tensor::layout(&distinct.shape).broadcast(&expr.shape)?;
        Ok((values.seen_as(&layout.dims), layout))
    }
}

fn last_axis(view: &View) -> usize {
    view.dims.last().map_or(1, |dim| dim.size)
}

fn transposed(expr: &Expr) -> Expr {
    let mut expr = expr.clone();
    expr.transpose();
    expr
}
