//! Cholesky QR, and Gram-Schmidt for a matrix that the device finds too close to dependent for it.

use super::tensor::{Format, Operand, Tensor, layout};
use super::{Lowering, Tables};
use crate::Result;
use crate::backend::cuda::code::{Bases, Code, Reloc, relocatable};
use crate::backend::cuda::kernel::{Kernel, THREADS, WARP};
use crate::plan::{AddressIndex, Bindings, Dim, View};

/// These are as in kernels/cholesky.cu and kernels/orthonormalize.cu.
const THIN: usize = 4;
const THIN_THREADS: usize = 512;
const MOST_THREADS: usize = 1024;
const SQUARE: usize = 64;
const WIDEST_IN_REGISTERS: usize = 4 * WARP;

/// Blocks share a Gram matrix in parts of at least this many rows.
const LEAST_SPAN: usize = 128;
/// One thread adds up the parts of each of its elements.
const MOST_PARTS: usize = 128;

relocatable! {
    struct OrthonormalizeJob {
        target: Tensor,
        rows: usize,
        columns: usize,
        epsilon: Reloc,
        wide: Reloc,
        grams: Reloc,
        parts: Reloc,
        zero_parts: Reloc,
        verdicts: Reloc,
        span: usize,
        part_count: usize,
        panel: usize,
        control: Reloc,
    }
}
const _: () = assert!(size_of::<OrthonormalizeJob>() == 152);

/// A stack of plain f32 matrices, with the relocs of its own plan.
#[derive(Clone)]
pub struct Matrices {
    target: Operand,
    down: Dim,
    across: Dim,
    epsilon: usize,
}

/// Code for the matrices of several plans. [`Matrices::bind`] makes its bindings, in the same order.
pub fn orthonormalize<'a>(all: impl Iterator<Item = &'a Matrices>) -> Result<Code> {
    let mut tables = Tables::default();
    for (position, matrices) in all.enumerate() {
        let [address, control] =
            [0, 1].map(|word| Reloc::operand(AddressIndex(2 * position + word)));
        let target = Operand { address, ..matrices.target.clone() };
        tables.begin_pass()?;
        Matrices { target, epsilon: position, ..*matrices }.add_jobs(&mut tables, control);
    }
    tables.end_segment()
}

impl Lowering<'_> {
    pub(super) fn orthonormalize(&mut self, target: &View, epsilon: usize) -> Result<()> {
        let operand = self.operand(target);
        if operand.is_plain() {
            self.matrices.push(Matrices::new(operand, target, epsilon));
            return Ok(());
        }
        // Its copy is in the working memory, and so can't wait for other buckets' matrices.
        let floats = self.evaluated(operand.clone().into(), Format::F32, target.len())?;
        let copy = Matrices::new(floats.clone(), &layout(&target.shape()), epsilon);
        copy.add_jobs(&mut self.tables, Reloc::default());
        self.assign(operand, floats.into())
    }
}

impl Matrices {
    fn new(target: Operand, axes: &View, epsilon: usize) -> Self {
        let [down, across] = [2, 1].map(|back| axes.dims[axes.dims.len() - back]);
        Self { target, down, across, epsilon }
    }

    /// Whether they take one short launch.
    pub fn are_thin(&self) -> bool {
        self.across.size <= THIN
    }

    /// Adds what they need of their plan's bindings to those of the code that they share.
    pub fn bind(&self, own: &Bindings, shared: &mut Bindings) {
        let address = self.target.address.resolve(Bases::default(), own) as usize;
        shared.addresses.extend([address, own.control]);
        shared.arguments.numbers.push(own.arguments.numbers[self.epsilon]);
    }

    /// Only a target whose stores are watched needs `control`.
    fn add_jobs(&self, tables: &mut Tables, control: Reloc) {
        let (rows, columns, len) = (self.down.size, self.across.size, self.target.len());
        let matrices = len / (rows * columns);
        let mut job = OrthonormalizeJob {
            target: self.target.describe(tables),
            rows,
            columns,
            epsilon: Reloc::number(self.epsilon),
            control,
            ..OrthonormalizeJob::default()
        };
        (job.target.row_stride, job.target.column_stride) = (self.down.stride, self.across.stride);
        let mut memory = |format: Format, len: usize| tables.workspace(len * format.size());
        if self.are_thin() {
            job.wide = memory(Format::F64, len);
            let threads = rows.next_multiple_of(WARP).min(THIN_THREADS);
            return tables.add_with_threads(Kernel::OrthonormalizeThin, &[job], matrices, threads);
        }

        // The parts take about as much memory as the matrix does in f64, or less.
        job.span = rows.div_ceil(MOST_PARTS).max(LEAST_SPAN).max(columns).next_multiple_of(16);
        job.part_count = rows.div_ceil(job.span);
        let (parts, tiles) = (matrices * job.part_count, columns.div_ceil(SQUARE));
        job.grams = memory(Format::F64, matrices * (columns + 1) * columns);
        job.parts = memory(Format::F64, len.max(parts * columns * columns));
        job.wide = job.parts;
        job.zero_parts = memory(Format::I32, parts);
        job.verdicts = memory(Format::I32, matrices);
        tables.add(Kernel::GramParts, &job, parts * tiles * tiles);
        tables.add(Kernel::GramSum, &job, matrices * (columns * columns).div_ceil(THREADS));
        for panel in (0..tiles).filter(|_| columns > WIDEST_IN_REGISTERS) {
            let (job, below) = (OrthonormalizeJob { panel, ..job }, tiles - 1 - panel);
            tables.add_with_threads(Kernel::EliminatePanel, &[job], matrices, MOST_THREADS);
            tables.add(Kernel::SolvePanel, &job, matrices * (tiles - 1));
            tables.add(Kernel::UpdateBelowPanel, &job, matrices * below * tiles);
        }
        tables.add_with_threads(Kernel::InvertGram, &[job], matrices, MOST_THREADS);
        tables.add(Kernel::ApplyInverse, &job, matrices * rows.div_ceil(SQUARE));
    }
}
