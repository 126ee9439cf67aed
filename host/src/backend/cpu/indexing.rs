//! Moves elements by index.

use super::elementwise::{Evaluator, Program};
use super::scalar::magnitude;
use super::selection::NONE;
use super::simd::prefetch;
use super::tensor::Tensor;
use crate::DType;
use crate::plan::Flag;
use crate::plan::overflow_bits;

/// Indices that are resolved, and their elements fetched, before any is used.
const BATCH: usize = 256;
/// Stands for no element.
const SKIP: usize = usize::MAX;

/// Rows of indices into rows of a tensor.
pub struct Indexing {
    pub indices: Tensor,
    pub per_row: usize,
    pub row_length: usize,
}

impl Indexing {
    /// Calls `visit(evaluator, first position, elements)` for batches of indices. An index out
    /// of range gives no element, like -1, and also raises a flag.
    unsafe fn batches(
        &self,
        evaluator: &mut Evaluator,
        tensor: &Tensor,
        mut visit: impl FnMut(&mut Evaluator, usize, &[usize]),
    ) {
        let (mut indices, mut elements) = ([0; BATCH], [SKIP; BATCH]);
        let (mut row_start, mut column) = (0, 0);
        let first = tensor.is_contiguous().then(|| tensor.pointer(0));
        for start in (0..self.indices.len).step_by(BATCH) {
            let count = BATCH.min(self.indices.len - start);
            self.indices.get_indices(start, &mut indices[..count]);
            for (element, &index) in elements.iter_mut().zip(&indices[..count]) {
                *element = SKIP;
                if (index as u64) < self.row_length as u64 {
                    *element = row_start + index as usize;
                    if let Some(first) = first {
                        prefetch(first, *element * tensor.dtype.size());
                    }
                } else if index != NONE {
                    evaluator.core.raise(Flag::BadIndex);
                }
                column += 1;
                if column == self.per_row {
                    (row_start, column) = (row_start + self.row_length, 0);
                }
            }
            visit(evaluator, start, &elements[..count]);
        }
    }

    pub unsafe fn gather(&self, evaluator: &mut Evaluator, target: &Tensor, source: &Tensor) {
        // No float holds every i64.
        let is_raw = target.dtype == source.dtype && source.dtype.is_index();
        let mut values = [0.0; BATCH];
        self.batches(evaluator, source, |Evaluator { core, .. }, start, elements| {
            if let Some(source) = source.plain() {
                for (value, &element) in values.iter_mut().zip(elements) {
                    *value = if element == SKIP { 0.0 } else { *source.add(element) };
                }
                return target.store(core, start, elements.len(), values.as_ptr());
            }
            for (&element, position) in elements.iter().zip(start..) {
                match element {
                    SKIP => target.set(core, position, 0.0),
                    _ if is_raw => target.set_index(position, source.index(element)),
                    _ => target.set(core, position, source.get(core, element)),
                }
            }
        });
    }

    pub unsafe fn scatter(
        &self,
        evaluator: &mut Evaluator,
        target: &Tensor,
        values: &Program,
        add: bool,
    ) {
        let mut spare = [0.0; BATCH];
        self.batches(evaluator, target, |evaluator, start, elements| {
            let Some(first) = target.plain().filter(|_| !values.is_wide) else {
                return evaluator.for_each(values, start, elements.len(), |core, at, value| {
                    match elements[at - start] {
                        SKIP => {}
                        element if add => {
                            target.set(core, element, target.get(core, element) + value)
                        }
                        element => target.set(core, element, value),
                    }
                });
            };
            let values = evaluator.values(values, start, elements.len(), spare.as_mut_ptr());
            let mut peak = 0;
            for (at, &element) in elements.iter().enumerate().filter(|pair| *pair.1 != SKIP) {
                let (place, value) = (first.add(element), *values.add(at));
                *place = if add { *place + value } else { value };
                peak = peak.max(magnitude(*place));
            }
            if let Some(flag) = target.on_overflow.filter(|_| peak >= overflow_bits(DType::F32)) {
                evaluator.core.raise(flag);
            }
        });
    }
}
