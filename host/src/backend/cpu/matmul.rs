//! Runs a matmul a strip of rows at a time, with its prologues and epilogue.

use std::ops::Range;

use super::elementwise::{Evaluator, Program};
use super::gemm::{self, Operands};
use super::memory::Workspace;
use super::simd::LANES;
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

    /// The target, if the stream runs through it and it gets the product as it is.
    pub fn plain_target(&self) -> Option<&Tensor> {
        (self.streamed == Streamed::Target && self.epilogue.is_product()).then_some(&self.target)
    }

    /// Computes and stores the rows of the result that `range` of the stream covers.
    pub unsafe fn rows(&self, evaluator: &mut Evaluator, panels: &mut Panels, range: Range<usize>) {
        let direct = |start| self.target.direct(start).filter(|_| self.epilogue.is_product());
        self.products(evaluator, panels, range, direct, |evaluator, start, count, values| {
            evaluator.assign(&self.target, &self.epilogue, start, count, values);
        });
    }

    /// Computes those rows, and hands them to `consume(evaluator, start, count, values)`.
    /// They go to working space, unless `direct(start)` gives a place for them.
    pub unsafe fn products(
        &self,
        evaluator: &mut Evaluator,
        panels: &mut Panels,
        range: Range<usize>,
        direct: impl Fn(usize) -> Option<*mut f32>,
        consume: impl Fn(&mut Evaluator, usize, usize, *const f32),
    ) {
        let [n, k, m] = self.sizes;
        let row_length = if self.streamed == Streamed::A { k } else { m };
        let (mut row, end) = (range.start / row_length, range.end / row_length);
        while row < end {
            let matrix = if self.shares_b { 0 } else { row / n };
            let rows = if self.shares_b { end - row } else { (end - row).min(n - row % n) };
            let b = match panels.loaded_b {
                Some((loaded, address)) if loaded == matrix => address as *const f32,
                _ => evaluator.values(&self.b, matrix * k * m, k * m, panels.b.reserve(k * m)),
            };
            panels.loaded_b = Some((matrix, b as usize));
            let a = evaluator.values(&self.a, row * k, rows * k, panels.a.reserve(rows * k));
            let c = direct(row * m).unwrap_or_else(|| panels.c.reserve(rows * m));

            let (level, operands) =
                (evaluator.core.level, Operands { a, a_stride: k, step: 1, b, c, n: rows, k, m });
            if self.is_narrow {
                gemm::multiply_by_transposed(level, operands);
            } else {
                gemm::multiply(level, operands, false);
            }
            consume(evaluator, row * m, rows * m, c);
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
        // Each call takes rows from far apart, and the next call the rows after those. Memory
        // then arrives in several streams at once, however short the rows are.
        let (level, streams) = (evaluator.core.level, self.strip_rows());
        let step = depth / streams;
        let operands = |first: usize, step, k| Operands {
            a: a.add(first),
            a_stride: depth,
            step,
            b: b.add(first * m),
            c: part,
            n,
            k,
            m,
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
