//! Matrix products. A job walks the largest operand, and the other two are its factors or its sums.

use super::elementwise::Given;
use super::grid::Grid;
use super::pass::{Axis, InterpretedStep, PassJob, Sink};
use crate::Result;
use crate::backend::cuda::code::{Reloc, relocatable};
use crate::backend::cuda::lower::formula::Formula;
use crate::backend::cuda::lower::tensor::{Format, Operand, Tensor};
use crate::backend::cuda::lower::{Lowering, Tables, transposed};
use crate::plan::{Expr, Matmul, Streamed};

relocatable! {
    /// A product whose result is the largest operand.
    pub struct Factors {
        for_rows: Tensor,
        for_columns: Tensor,
        depth: usize,
    }
}
const _: () = assert!(size_of::<Factors>() == 120);

/// A product that sums along the rows or the columns of the largest operand.
pub struct Product {
    pub axis: Axis,
    pub thin: usize,
    factor: Tensor,
    target: Operand,
    epilogue: Formula,
}

/// Partial products, one after another.
pub struct Parts {
    first: Operand,
    count: usize,
}

relocatable! {
    struct PartsOnDevice {
        first: Tensor,
        count: usize,
        len: usize,
    }
}
const _: () = assert!(size_of::<PartsOnDevice>() == 72);

impl Parts {
    pub fn put(&self, grid: Grid, tables: &mut Tables) -> Reloc {
        let first = self.first.describe_on(grid, tables);
        tables.put(&[PartsOnDevice { first, count: self.count, len: self.first.len() }])
    }
}

impl Lowering<'_> {
    /// `earlier` has the pass's steps so far, and may get one more.
    pub(super) fn matmul(
        &mut self,
        matmul: &Matmul,
        earlier: &mut Vec<InterpretedStep>,
    ) -> Result<InterpretedStep> {
        let Matmul { a, b, .. } = matmul;
        let (target, epilogue) = (self.operand(&matmul.target), self.formula(&matmul.epilogue));
        let [n, k, m] = matmul.sizes();
        let batch = target.len() / (n * m);
        let (walked, grid, axis, thin, factor) = match matmul.streamed {
            Streamed::A => (a, Grid::new(batch, n, k), Axis::Rows, m, self.matrices(b)?),
            Streamed::B => {
                (b, Grid::new(1, k, m), Axis::Columns, n, self.matrices(&transposed(a))?)
            }
            Streamed::Target => {
                let (for_rows, for_columns) = (self.matrices(a)?, self.matrices(&transposed(b))?);
                let given =
                    Some(Given::Product(Box::new(Factors { for_rows, for_columns, depth: k })));
                let grid = Some(Grid::new(batch, n, m));
                return Ok(InterpretedStep {
                    given,
                    grid,
                    ..InterpretedStep::store(target, epilogue)
                });
            }
        };
        let product = Product { axis, thin, factor, target, epilogue };
        let (mut source, len) = (self.formula(walked), walked.len());
        if source.is_wide() {
            // Only the f32 kernel sums products.
            let narrow = self.temporary(Format::F32, len);
            earlier.push(InterpretedStep::store(narrow.clone(), source));
            source = narrow.into();
        }
        Ok(InterpretedStep {
            source,
            given: None,
            sink: Sink::Product(Box::new(product)),
            len,
            grid: Some(grid),
        })
    }

    /// A tensor whose elements are a factor's matrices.
    fn matrices(&mut self, factor: &Expr) -> Result<Tensor> {
        let (operand, axes) = self.factor(factor)?;
        let (batch, matrix) = axes.dims.split_at(axes.dims.len() - 2);
        let mut tensor = operand.seen_as(batch).describe(&mut self.tables);
        (tensor.row_stride, tensor.column_stride) = (matrix[0].stride, matrix[1].stride);
        Ok(tensor)
    }

    /// Tells the job where its sums go, and returns what is then left to do.
    pub(super) fn direct_product(
        &mut self,
        job: &mut PassJob,
        Product { factor, target, epilogue, .. }: Product,
        count: usize,
    ) -> Option<InterpretedStep> {
        (job.is_product, job.factor, job.part_len) = (true, factor, target.len());
        if count == 1 && epilogue.is_just_given() {
            job.result = target.describe(&mut self.tables);
            return None;
        }
        let partial = self.temporary(Format::F32, count * target.len());
        job.result = partial.describe(&mut self.tables);
        let first = Operand::contiguous(partial.address, Format::F32, target.len());
        let given = Some(Given::Parts(Parts { first, count }));
        Some(InterpretedStep { given, ..InterpretedStep::store(target, epilogue) })
    }
}
