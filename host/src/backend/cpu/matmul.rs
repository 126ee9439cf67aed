//! Runs a matmul a strip of rows at a time, with its prologues and epilogue.

use std::ops::Range;

use super::elementwise::{Evaluator, Program};
use super::gemm::{self, Operands};
use super::linear::PlainSum;
use super::memory::Workspace;
use super::simd::LANES;
use super::tensor::{Binder, Core, Tensor};
use super::update::update;
use crate::plan::{self, Expr, Streamed};

/// A matrix with this many elements can stay in L1 or L2 while a batch goes by.
const SMALL: usize = 1 << 16;

pub struct Matmul {
    target: Tensor,
    a: Program,
    /// Transposed if `is_narrow`.
    b: Program,
    epilogue: Program,
    streamed: Streamed,
    sizes: [usize; 3],
    /// The result's rows are shorter than a vector, so the kernel takes dot products.
    is_narrow: bool,
    /// Every matrix of the batch has the same a, which is small.
    shares_a: bool,
    /// Every matrix of the batch has the same b.
    shares_b: bool,
    /// b's rows are many and long, and it is used often enough to be worth rearranging.
    packs_b: bool,
    /// The target is large and plain, and gets the product itself, or else loses it.
    is_update: bool,
}

/// One thread's working space for one matmul in a pass.
#[derive(Default)]
pub struct Panels {
    a: Workspace,
    b: Workspace,
    packed_b: Workspace,
    c: Workspace,
    /// The address of a shared a, once it is loaded.
    loaded_a: Option<usize>,
    /// Which of the batch's b matrices is loaded, and its address.
    loaded_b: Option<(usize, usize)>,
}

impl Panels {
    pub fn forget(&mut self) {
        (self.loaded_a, self.loaded_b) = (None, None);
    }
}

fn is_shared(factor: &Expr) -> bool {
    factor.views().all(|view| view.dims.iter().rev().skip(2).all(|dim| dim.stride == 0))
}

impl Matmul {
    pub fn new(op: &plan::Matmul, binder: Binder) -> Self {
        let sizes @ [n, k, m] = op.sizes();
        let is_narrow = op.streamed != Streamed::B && m < LANES && k > m;
        let mut b = op.b.clone();
        if is_narrow {
            b.transpose();
        }
        let target = binder.tensor(&op.target);
        let epilogue = Program::new(&op.epilogue, binder).for_target(&target);
        Self {
            is_update: op.streamed == Streamed::Target
                && !is_narrow
                && n * m > SMALL
                && target.direct(0).is_some()
                && (epilogue.is_product() || epilogue.subtracts_product_from(&target)),
            a: Program::new(&op.a, binder),
            b: Program::new(&b, binder),
            epilogue,
            target,
            streamed: op.streamed,
            sizes,
            is_narrow,
            shares_a: op.streamed == Streamed::Target
                && n * k <= SMALL
                && op.a.len() > n * k
                && is_shared(&op.a),
            shares_b: is_shared(&b),
            packs_b: !is_narrow && k > 8 && m > 4 * LANES && n >= 32,
        }
    }

    /// How many f32 each chunk sums into. It is 0 unless the stream runs along k.
    pub fn part_len(&self) -> usize {
        if self.streamed == Streamed::B { self.target.len } else { 0 }
    }

    /// How many rows a strip should have, to make good use of each load of the other operand.
    pub fn strip_rows(&self) -> usize {
        let [n, k, m] = self.sizes;
        let thinnest = n.min(k).min(m);
        match self.streamed {
            Streamed::B if thinnest > 8 => 32,
            Streamed::B => 8,
            _ if thinnest > 8 => 12,
            _ => 4,
        }
    }

    /// Whether [`Self::rows_of_sum`] applies: the sum's target is a, and each result a dot product.
    pub fn can_follow(&self, sum: &PlainSum) -> bool {
        let is_target = |a: &Tensor| a.coincides_with(&sum.target) && a.plain().is_some();
        self.streamed == Streamed::A && self.is_narrow && self.a.as_tensor().is_some_and(is_target)
    }

    /// Whether [`Self::rows_into_sum`] applies: the product is the sum's x, and nothing else in it.
    pub fn can_precede(&self, sum: &PlainSum) -> bool {
        let is_stored_as_it_is = self.streamed == Streamed::Target
            && self.epilogue.is_product()
            && self.target.direct(0).is_some();
        let is_x = sum.x.coincides_with(&self.target)
            && !sum.x.is_input
            && sum.x.on_overflow == self.target.on_overflow;
        let is_only_x =
            !sum.y.coincides_with(&self.target) && !sum.target.coincides_with(&self.target);
        is_stored_as_it_is && !self.is_narrow && is_x && is_only_x
    }

    /// Computes and stores the rows of the result that `range` of the stream covers.
    pub unsafe fn rows(&self, evaluator: &mut Evaluator, panels: &mut Panels, range: Range<usize>) {
        if self.is_update {
            return self.rows_by(evaluator, panels, range, false, |core, operands| {
                let has_overflowed = update(core.level, operands, !self.epilogue.is_product());
                self.target.note_overflow(core, has_overflowed);
            });
        }
        self.rows_by(evaluator, panels, range, true, |core, operands| match self.is_narrow {
            true => gemm::multiply_by_transposed(core.level, operands),
            false => gemm::multiply(core.level, operands, false),
        });
    }

    /// The same, and it computes those rows of a on the way.
    pub unsafe fn rows_of_sum(
        &self,
        sum: &PlainSum,
        evaluator: &mut Evaluator,
        panels: &mut Panels,
        range: Range<usize>,
    ) {
        self.rows_by(evaluator, panels, range, true, |core, operands| {
            sum.then_multiply(core, operands)
        });
    }

    /// The same, and it computes those rows of the sum on the way.
    pub unsafe fn rows_into_sum(
        &self,
        sum: &PlainSum,
        evaluator: &mut Evaluator,
        panels: &mut Panels,
        range: Range<usize>,
    ) {
        self.rows_by(evaluator, panels, range, false, |core, operands| {
            sum.after_multiplying(core, operands)
        });
    }

    /// Without `stores`, `multiply` must itself check what it leaves in the target.
    unsafe fn rows_by(
        &self,
        evaluator: &mut Evaluator,
        panels: &mut Panels,
        range: Range<usize>,
        stores: bool,
        multiply: impl Fn(&Core, Operands),
    ) {
        let [n, k, m] = self.sizes;
        let row_length = if self.streamed == Streamed::A { k } else { m };
        let (mut row, end) = (range.start / row_length, range.end / row_length);
        while row < end {
            let spans_matrices = self.shares_b && !self.shares_a;
            let rows = if spans_matrices { end - row } else { (end - row).min(n - row % n) };
            let a = self.load_a(evaluator, panels, row, rows);
            let b = self.load_b(evaluator, panels, if self.shares_b { 0 } else { row / n });
            let direct =
                self.target.direct(row * m).filter(|_| self.epilogue.is_product() || !stores);
            let c = direct.unwrap_or_else(|| panels.c.reserve(rows * m));
            let operands = Operands::row_major(a, b, c, [rows, k, m]);
            multiply(
                &evaluator.core,
                if self.packs_b { operands.with_packed_b() } else { operands },
            );
            if stores {
                evaluator.assign(&self.target, &self.epilogue, row * m, rows * m, c);
            }
            row += rows;
        }
    }

    unsafe fn load_a(
        &self,
        evaluator: &mut Evaluator,
        panels: &mut Panels,
        row: usize,
        rows: usize,
    ) -> *const f32 {
        let [n, k, _] = self.sizes;
        if let Some(a) = self.a.as_tensor().and_then(Tensor::plain) {
            return a.add(row * k);
        }
        if !self.shares_a {
            return evaluator.values(&self.a, row * k, rows * k, panels.a.reserve(rows * k));
        }
        let load = || evaluator.values(&self.a, 0, n * k, panels.a.reserve(n * k)) as usize;
        (*panels.loaded_a.get_or_insert_with(load) as *const f32).add(row % n * k)
    }

    unsafe fn load_b(
        &self,
        evaluator: &mut Evaluator,
        panels: &mut Panels,
        matrix: usize,
    ) -> *const f32 {
        if let Some((_, address)) = panels.loaded_b.filter(|&(loaded, _)| loaded == matrix) {
            return address as *const f32;
        }
        let [_, k, m] = self.sizes;
        let mut b = evaluator.values(&self.b, matrix * k * m, k * m, panels.b.reserve(k * m));
        if self.packs_b {
            let packed = panels.packed_b.reserve(k * m.next_multiple_of(LANES));
            gemm::pack(evaluator.core.level, b, k, m, packed);
            b = packed;
        }
        panels.loaded_b = Some((matrix, b as usize));
        b
    }

    /// Adds the terms for some rows of b to `part`, or starts it with them.
    pub unsafe fn accumulate(
        &self,
        evaluator: &mut Evaluator,
        panels: &mut Panels,
        range: Range<usize>,
        part: *mut f32,
        add: bool,
    ) {
        let [n, k, m] = self.sizes;
        let (first, depth) = (range.start / m, range.len() / m);
        let a = panels.a.reserve::<f32>(n * depth);
        for row in 0..n {
            let spare = a.add(row * depth);
            evaluator.values(&self.a, row * k + first, depth, spare).copy_to(spare, depth);
        }
        let b = evaluator.values(&self.b, range.start, range.len(), panels.b.reserve(range.len()));
        // Each call takes rows from far apart, and the next call the rows after those. Memory
        // then arrives in several streams at once, however short the rows are.
        let (level, streams) = (evaluator.core.level, self.strip_rows());
        let step = depth / streams;
        let operands = |first: usize, step, k| Operands {
            a_stride: depth,
            a_step: step,
            b_stride: step * m,
            ..Operands::row_major(a.add(first), b.add(first * m), part, [n, k, m])
        };
        for first in 0..step {
            gemm::multiply(level, operands(first, step, streams), add || first > 0);
        }
        if depth > step * streams {
            gemm::multiply(level, operands(step * streams, 1, depth % streams), add || step > 0);
        }
    }

    /// Sums the chunks' parts in order, and stores the result.
    pub unsafe fn finish(
        &self,
        evaluator: &mut Evaluator,
        mut parts: impl Iterator<Item = *mut f32>,
    ) {
        let Some(first) = parts.next() else { return };
        let total = std::slice::from_raw_parts_mut(first, self.target.len);
        for part in parts {
            let part = std::slice::from_raw_parts(part, self.target.len);
            total.iter_mut().zip(part).for_each(|(total, part)| *total += part);
        }
        evaluator.assign(&self.target, &self.epilogue, 0, self.target.len, first);
    }
}
