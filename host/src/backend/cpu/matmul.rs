//! Runs a matmul a strip of rows at a time, with its prologues and epilogue.

use std::ops::Range;

use super::elementwise::{Evaluator, Program};
use super::gemm::{self, Ahead, Operands};
use super::memory::Workspace;
use super::simd::{LANES, PREFETCH_BYTES};
use super::tensor::{Binder, Tensor};
use crate::plan::{self, Streamed};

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
    /// Every matrix of the batch has the same b.
    shares_b: bool,
}

/// One thread's working space for one matmul in a pass.
#[derive(Default)]
pub struct Panels {
    a: Workspace,
    b: Workspace,
    c: Workspace,
    /// Which of the batch's b matrices is loaded, and its address.
    loaded_b: Option<(usize, usize)>,
}

impl Panels {
    pub fn forget(&mut self) {
        self.loaded_b = None;
    }
}

impl Matmul {
    pub fn new(op: &plan::Matmul, binder: Binder) -> Self {
        let sizes @ [_, k, m] = op.sizes();
        let is_narrow = op.streamed != Streamed::B && m < LANES && k > m;
        let mut b = op.b.clone();
        if is_narrow {
            b.transpose();
        }
        let shares_b =
            b.views().all(|view| view.dims.iter().rev().skip(2).all(|dim| dim.stride == 0));
        let target = binder.tensor(&op.target);
        Self {
            a: Program::new(&op.a, binder),
            b: Program::new(&b, binder),
            epilogue: Program::new(&op.epilogue, binder).for_target(&target),
            target,
            streamed: op.streamed,
            sizes,
            is_narrow,
            shares_b,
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
            _ if thinnest > 8 => 8,
            _ => 4,
        }
    }

    /// Computes the rows of the result that `range` of the stream covers.
    pub unsafe fn rows(&self, evaluator: &mut Evaluator, panels: &mut Panels, range: Range<usize>) {
        let [n, k, m] = self.sizes;
        let row_length = if self.streamed == Streamed::A { k } else { m };
        let (mut row, end) = (range.start / row_length, range.end / row_length);
        let ahead = (range.len() * size_of::<f32>()).max(PREFETCH_BYTES);
        while row < end {
            let matrix = if self.shares_b { 0 } else { row / n };
            let rows = if self.shares_b { end - row } else { (end - row).min(n - row % n) };
            let b = match panels.loaded_b {
                Some((loaded, address)) if loaded == matrix => address as *const f32,
                _ => evaluator.values(&self.b, matrix * k * m, k * m, panels.b.reserve(k * m)),
            };
            panels.loaded_b = Some((matrix, b as usize));
            let a = evaluator.values(&self.a, row * k, rows * k, panels.a.reserve(rows * k));
            let direct = self.target.direct(row * m).filter(|_| self.epilogue.is_product());
            let c = direct.unwrap_or_else(|| panels.c.reserve(rows * m));

            let (level, operands) =
                (evaluator.core.level, Operands { a, a_stride: k, b, c, n: rows, k, m });
            if self.is_narrow {
                gemm::multiply_by_transposed(level, operands, ahead);
            } else {
                gemm::multiply(
                    level,
                    operands,
                    false,
                    Ahead { b: 0, c: if direct.is_some() { ahead } else { 0 } },
                );
            }
            evaluator.assign(&self.target, &self.epilogue, row * m, rows * m, c);
            row += rows;
        }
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
        let ahead = Ahead { b: (range.len() * size_of::<f32>()).max(PREFETCH_BYTES), c: 0 };
        gemm::multiply(
            evaluator.core.level,
            Operands { a, a_stride: depth, b, c: part, n, k: depth, m },
            add,
            ahead,
        );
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
