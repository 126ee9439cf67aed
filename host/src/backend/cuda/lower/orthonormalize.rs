//! Cholesky QR, and Gram-Schmidt for a matrix that the device finds too close to dependent for it.

use super::tensor::{Format, Operand, Tensor, layout};
use super::{Lowering, last_axis};
use crate::Result;
use crate::backend::cuda::code::{Link, linked};
use crate::backend::cuda::kernel::{Kernel, THREADS, WARP};
use crate::plan::View;

/// These are as in kernels/cholesky.cu and kernels/orthonormalize.cu.
const THIN: usize = 4;
const THIN_THREADS: usize = 512;
const MOST_THREADS: usize = 1024;
const SQUARE: usize = 64;

/// Blocks share a Gram matrix in parts of at least this many rows.
const LEAST_SPAN: usize = 128;
/// One thread adds up the parts of each of its elements.
const MOST_PARTS: usize = 128;

linked! {
    struct OrthonormalizeJob {
        target: Tensor,
        rows: usize,
        columns: usize,
        epsilon: Link,
        wide: Link,
        grams: Link,
        parts: Link,
        zero_parts: Link,
        verdicts: Link,
        span: usize,
        part_count: usize,
    }
}
const _: () = assert!(size_of::<OrthonormalizeJob>() == 136);

impl Lowering<'_> {
    pub(super) fn orthonormalize(&mut self, target: &View, epsilon: usize) -> Result<()> {
        let operand = self.operand(target);
        if operand.is_plain() {
            self.orthonormalize_plain(&operand, target, epsilon);
            return Ok(());
        }
        let floats = self.evaluated(operand.clone().into(), Format::F32, target.len())?;
        self.orthonormalize_plain(&floats, &layout(&target.shape()), epsilon);
        self.assign(operand, floats.into())
    }

    fn orthonormalize_plain(&mut self, target: &Operand, axes: &View, epsilon: usize) {
        let [down, across] = [2, 1].map(|back| axes.dims[axes.dims.len() - back]);
        let (rows, columns) = (down.size, last_axis(axes));
        let matrices = axes.len() / (rows * columns);
        let mut job = OrthonormalizeJob {
            target: target.describe(&mut self.tables),
            rows,
            columns,
            epsilon: Link::number(epsilon),
            wide: self.temporary(Format::F64, axes.len()).address,
            ..OrthonormalizeJob::default()
        };
        (job.target.row_stride, job.target.column_stride) = (down.stride, across.stride);
        if columns <= THIN {
            let threads = rows.next_multiple_of(WARP).min(THIN_THREADS);
            return self.tables.add_with_threads(
                Kernel::OrthonormalizeThin,
                &[job],
                matrices,
                threads,
            );
        }

        // The parts take no more memory than the matrix does in f64.
        job.span = rows.div_ceil(MOST_PARTS).max(LEAST_SPAN).max(columns).next_multiple_of(16);
        job.part_count = rows.div_ceil(job.span);
        let (parts, tiles) = (matrices * job.part_count, columns.div_ceil(SQUARE));
        job.grams = self.temporary(Format::F64, matrices * (columns + 1) * columns).address;
        job.parts = self.temporary(Format::F64, parts * columns * columns).address;
        job.zero_parts = self.temporary(Format::I32, parts).address;
        job.verdicts = self.temporary(Format::I32, matrices).address;
        self.tables.add(Kernel::GramParts, &job, parts * tiles * tiles);
        self.tables.add(Kernel::GramSum, &job, matrices * (columns * columns).div_ceil(THREADS));
        self.tables.add_with_threads(Kernel::InvertGram, &[job], matrices, MOST_THREADS);
        self.tables.add(Kernel::ApplyInverse, &job, matrices * rows.div_ceil(SQUARE));
    }
}
