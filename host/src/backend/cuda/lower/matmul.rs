//! Matrix products. A job walks the largest operand, and the other two are its factors or its sums.

use bytemuck::NoUninit;

use super::elementwise::{Formula, Leaf};
use super::pass::{Axis, PassJob, Sink, Step};
use super::tensor::{Format, Grid, Operand, Tensor};
use super::{Lowering, Tables};
use crate::Result;
use crate::plan::{Buffers, Expr, Matmul, Streamed, Term, View};

/// A product whose result is the largest operand.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Factors {
    for_rows: Tensor,
    for_columns: Tensor,
    depth: usize,
}
const _: () = assert!(size_of::<Factors>() == 104);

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

impl Parts {
    pub fn put(&self, grid: Grid, tables: &mut Tables) -> usize {
        #[derive(Clone, Copy, NoUninit)]
        #[repr(C)]
        struct OnDevice(Tensor, usize, usize);
        const _: () = assert!(size_of::<OnDevice>() == 64);

        let first = self.first.describe_on(grid, tables);
        tables.put(&[OnDevice(first, self.count, self.first.len())])
    }
}

fn transposed(expr: &Expr) -> Expr {
    let mut expr = expr.clone();
    expr.transpose();
    expr
}

impl Lowering<'_> {
    /// `earlier` has the pass's steps so far, and may get one more.
    pub(super) fn matmul(&mut self, matmul: &Matmul, earlier: &mut Vec<Step>) -> Result<Step> {
        let Matmul { a, b, .. } = matmul;
        let (target, epilogue) = (self.operand(&matmul.target), self.formula(&matmul.epilogue));
        let [n, k, m] = matmul.sizes();
        let batch = target.len() / (n * m);
        let (walked, grid, axis, thin, factor) = match matmul.streamed {
            Streamed::A => (a, Grid::new(batch, n, k), Axis::Rows, m, self.factor(b)?),
            Streamed::B => (b, Grid::new(1, k, m), Axis::Columns, n, self.factor(&transposed(a))?),
            Streamed::Target => {
                let (for_rows, for_columns) = (self.factor(a)?, self.factor(&transposed(b))?);
                let product = Leaf::Product(Box::new(Factors { for_rows, for_columns, depth: k }));
                let step = Step::store(target, epilogue.with_product(product));
                return Ok(Step { grid: Some(Grid::new(batch, n, m)), ..step });
            }
        };
        let product = Product { axis, thin, factor, target, epilogue };
        let (mut source, len) = (self.formula(walked), walked.len());
        if source.is_wide() {
            // Only the f32 kernel sums products.
            let narrow = self.temporary(Format::F32, len);
            earlier.push(Step::store(narrow.clone(), source));
            source = Leaf::Tensor(narrow).into();
        }
        Ok(Step { source, sink: Sink::Product(Box::new(product)), len, grid: Some(grid) })
    }

    /// Plain f32 matrices. Those that the batch shares are evaluated once.
    fn factor(&mut self, expr: &Expr) -> Result<Tensor> {
        if let [Term::Load(view)] = &expr.terms[..]
            && self.operand(view).is_plain()
        {
            return Ok(self.matrices(view, None));
        }
        let mut distinct = expr.clone();
        for axis in 0..expr.shape.len() {
            if expr.views().all(|view| view.dims[axis].stride == 0) {
                distinct.shape[axis] = 1;
                distinct.views_mut().for_each(|view| view.dims[axis].size = 1);
            }
        }
        let values = self.evaluated(self.formula(&distinct), Format::F32, distinct.len())?;
        // Only this view's axes matter.
        let layout =
            View::contiguous(Buffers::STATUS, 0, &distinct.shape).broadcast(&expr.shape)?;
        Ok(self.matrices(&layout, Some(values.address)))
    }

    /// A tensor whose elements are the view's matrices, which may be at another address.
    fn matrices(&mut self, view: &View, address: Option<usize>) -> Tensor {
        let (batch, matrix) = view.dims.split_at(view.dims.len() - 2);
        let mut corners = self.operand(&View { dims: batch.into(), ..*view });
        corners.address = address.unwrap_or(corners.address);
        let mut tensor = corners.describe(self.tables);
        (tensor.row_stride, tensor.column_stride) = (matrix[0].stride, matrix[1].stride);
        tensor
    }

    /// Tells the job where its sums go, and returns what is then left to do.
    pub(super) fn direct_product(
        &mut self,
        job: &mut PassJob,
        Product { factor, target, epilogue, .. }: Product,
        count: usize,
    ) -> Option<Step> {
        (job.is_product, job.factor, job.part_len) = (true, factor, target.len());
        if count == 1 && epilogue.is_just_product() {
            job.result = target.describe(self.tables);
            return None;
        }
        let partial = self.temporary(Format::F32, count * target.len());
        job.result = partial.describe(self.tables);
        let first = Operand::contiguous(partial.address, Format::F32, target.len());
        Some(Step::store(target, epilogue.with_product(Leaf::Parts(Parts { first, count }))))
    }
}
