//! Every op and collective of the interface.

use crate::host::tensors::dtype_of;
use crate::host::types::Term;
use crate::host::{collectives, context, ops};
use crate::tensors::{Tensors, count, shape_of, with_axes};

const DEPTH: u32 = 2;
const INDEX_DTYPES: [u32; 2] = [3, 4];
const U8: u32 = 6;

impl Tensors<'_> {
    pub fn call(&mut self) {
        let shape = self.tape.shape();
        match self.tape.below(16) {
            0..=3 => ops::assign(self.target(&shape, None), &self.expression(&shape, DEPTH)),
            4 => self.fill(&shape),
            5 => {
                let (columns, spare, dtype) =
                    (self.tape.size(), self.tape.size(), self.tape.code(3));
                let matrices = with_axes(&shape, &[columns.saturating_add(spare), columns]);
                ops::orthonormalize(self.target(&matrices, Some(dtype)), self.tape.number().abs());
            }
            6..=10 => self.on_rows(&shape),
            11 => _ = ops::read(&[self.source(&shape, None)]),
            12 => {
                // Ranks may differ in their local work.
                let terms = self.expression(&shape, DEPTH);
                if context::rank() == 0 {
                    ops::evaluate(&terms);
                }
            }
            _ => self.collective(&shape),
        }
    }

    pub fn add_to(&mut self, output: u64) {
        let mut terms = self.expression(&shape_of(output), 1);
        terms.extend([Term { op: 0, operand: output }, Term { op: 32, operand: 0 }]);
        ops::assign(output, &terms);
    }

    fn fill(&mut self, shape: &[u64]) {
        let target = self.target(shape, None);
        if self.tape.one_in(2) {
            ops::upload(target, &vec![self.tape.number(); count(shape).min(1 << 16) as usize]);
        } else {
            let (low, width) = (self.tape.number(), self.tape.number().abs() + 1.0);
            ops::random(target, self.tape.code(4), low, low + width, 0, self.tape.one_in(2));
        }
    }

    fn on_rows(&mut self, rows: &[u64]) {
        let (length, taken) = (self.tape.size(), self.tape.size());
        let row = |length| with_axes(rows, &[length]);
        let index = Some(self.tape.pick(&INDEX_DTYPES));
        match self.tape.below(6) {
            0 => {
                let taken = row(self.tape.or_wild(taken.min(length)));
                let (values, indices) = (self.target(&taken, None), self.target(&taken, index));
                ops::top_k(values, indices, &self.expression(&row(length), DEPTH));
            }
            1 => {
                let (indices, count) =
                    (self.target(&row(taken), index), self.target(&row(1), index));
                let source = self.expression(&row(length), DEPTH);
                ops::compact(indices, count, &source, &self.expression(&row(1), 1));
            }
            2 => {
                let (target, source) =
                    (self.target(&row(taken), None), self.source(&row(length), None));
                ops::gather(target, source, self.source(&row(taken), index));
            }
            3 => {
                let (target, indices) =
                    (self.target(&row(length), None), self.source(&row(taken), index));
                ops::scatter(
                    target,
                    indices,
                    &self.expression(&row(taken), DEPTH),
                    self.tape.code(2),
                );
            }
            choice => {
                let bits = self.tape.code(16).wrapping_add(1);
                let packed = row(length.saturating_mul(bits.into()).div_ceil(8));
                if choice == 4 {
                    ops::pack(
                        self.target(&packed, Some(U8)),
                        &self.expression(&row(length), DEPTH),
                        bits,
                    );
                } else {
                    ops::unpack(
                        self.target(&row(length), None),
                        self.source(&packed, Some(U8)),
                        bits,
                    );
                }
            }
        }
    }

    fn collective(&mut self, shape: &[u64]) {
        let ranks = u64::from(context::world_size());
        let per_rank = with_axes(&[ranks], shape);
        let choice = self.tape.below(4);
        // Now and then, the last rank has other ideas.
        let strays = self.tape.one_in(64) && u64::from(context::rank()) == ranks - 1;
        match choice ^ u64::from(strays) {
            0 => collectives::all_reduce(self.target(shape, None), self.tape.code(2)),
            1 => collectives::broadcast(self.target(shape, None), self.tape.code(ranks)),
            2 => {
                let source = self.source(shape, None);
                collectives::all_gather(self.target(&per_rank, Some(dtype_of(source))), source);
            }
            _ => {
                let source = self.source(&per_rank, None);
                collectives::all_to_all(self.target(&per_rank, Some(dtype_of(source))), source);
            }
        }
    }
}
