//! Makes arguments of a wanted shape, as views that often overlap earlier ones.

use crate::host::tensors::{self, axis_count, axis_size, dtype_of};
use crate::host::types::Term;
use crate::policy::Gradient;
use crate::tape::Tape;

pub const DTYPES: u64 = 9;
/// A larger source is always a broadcast, which takes no memory.
const LARGEST_SOURCE: u64 = 1 << 16;

pub struct Tensors<'a> {
    pub tape: &'a mut Tape,
    inputs: Vec<u64>,
    writable: Vec<u64>,
}

pub fn shape_of(tensor: u64) -> Vec<u64> {
    (0..axis_count(tensor)).map(|axis| axis_size(tensor, axis)).collect()
}

pub fn count(shape: &[u64]) -> u64 {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

pub fn with_axes(shape: &[u64], more: &[u64]) -> Vec<u64> {
    [shape, more].concat()
}

impl<'a> Tensors<'a> {
    pub fn new(tape: &'a mut Tape, bucket: &[Gradient]) -> Self {
        let each = |part: fn(&Gradient) -> u64| bucket.iter().map(part).collect();
        Self { tape, inputs: each(|it| it.input), writable: each(|it| it.output) }
    }

    pub fn target(&mut self, shape: &[u64], dtype: Option<u32>) -> u64 {
        self.view(self.writable.clone(), shape, dtype)
    }

    pub fn source(&mut self, shape: &[u64], dtype: Option<u32>) -> u64 {
        let wholes = [&self.inputs[..], &self.writable].concat();
        if count(shape) <= LARGEST_SOURCE && !self.tape.one_in(6) {
            return self.view(wholes, shape, dtype);
        }
        let shrink = |&size: &u64| if size > 64 || self.tape.one_in(2) { 1 } else { size };
        let smaller: Vec<u64> = shape.iter().map(shrink).collect();
        tensors::broadcast(self.view(wholes, &smaller, dtype), shape)
    }

    pub fn expression(&mut self, shape: &[u64], depth: u32) -> Vec<Term> {
        let term = |op, operand| vec![Term { op, operand }];
        let deeper = |own: &mut Self, shape: &[u64]| own.expression(shape, depth - 1);
        let parts = match (if depth == 0 { 0 } else { self.tape.below(10) }, shape) {
            (2, _) => vec![deeper(self, shape), term(16 + self.tape.code(9), 0)],
            (3, _) => {
                let constant = term(1, self.tape.number().to_bits());
                vec![deeper(self, shape), constant, term(32 + self.tape.code(10), 0)]
            }
            (4, _) => {
                vec![deeper(self, shape), deeper(self, shape), term(32 + self.tape.code(10), 0)]
            }
            (5, _) => {
                vec![deeper(self, shape), deeper(self, &[]), deeper(self, shape), term(48, 0)]
            }
            (6 | 7, _) if shape.is_empty() || shape.contains(&1) => {
                let (mut longer, length) = (shape.to_vec(), self.tape.size());
                let axis = shape.iter().position(|&size| size == 1);
                match axis {
                    Some(axis) => longer[axis] = length,
                    None => longer.push(length),
                }
                let operand = self.tape.or_wild(axis.map_or(0, |axis| axis as u64 + 1));
                vec![deeper(self, &longer), term(64 + self.tape.code(4), operand)]
            }
            (8 | 9, &[ref batch @ .., rows, columns]) => {
                let inner = self.tape.size();
                let left = deeper(self, &with_axes(batch, &[rows, inner]));
                vec![left, deeper(self, &with_axes(batch, &[inner, columns])), term(80, 0)]
            }
            _ => vec![term(0, self.source(shape, None))],
        };
        let mut terms = parts.concat();
        terms.truncate(self.tape.or_wild(u64::MAX) as usize);
        terms
    }

    fn view(&mut self, mut wholes: Vec<u64>, shape: &[u64], dtype: Option<u32>) -> u64 {
        if self.tape.one_in(256) {
            return self.inputs[0] + self.tape.below(64);
        }
        let needed = count(shape);
        wholes.retain(|&whole| {
            count(&shape_of(whole)) >= needed && dtype.is_none_or(|dtype| dtype == dtype_of(whole))
        });
        if wholes.is_empty() || self.tape.one_in(4) {
            return self.allocate(shape, dtype);
        }
        let whole = self.tape.pick(&wholes);
        let length = count(&shape_of(whole));
        let step = if 2 * needed <= length && self.tape.one_in(4) { 2 } else { 1 };
        let start = self.tape.below(length - needed * step + 1);
        let (start, step) = (self.tape.or_wild(start), self.tape.or_wild(step));
        let flat = tensors::slice(tensors::reshape(whole, &[length]), 0, start, needed, step);
        if !self.tape.one_in(4) {
            return tensors::reshape(flat, shape);
        }
        let reversed = tensors::reshape(flat, &Vec::from_iter(shape.iter().rev().copied()));
        let axes = (0..shape.len() as u64).rev().map(|axis| self.tape.or_wild(axis) as u32);
        tensors::permute(reversed, &axes.collect::<Vec<_>>())
    }

    fn allocate(&mut self, shape: &[u64], dtype: Option<u32>) -> u64 {
        let dtype = dtype.unwrap_or_else(|| self.tape.code(DTYPES));
        let tensor = if self.tape.one_in(4) {
            // The next step claims the same names again, mostly in another form.
            let name = format!("slot{}", self.writable.len());
            let (scope, parameter, role) =
                (self.tape.code(3), self.tape.code(2), self.tape.code(2));
            tensors::state(scope, parameter, &name, role.wrapping_add(1), dtype, shape).tensor
        } else {
            tensors::scratch(dtype, shape)
        };
        self.writable.push(tensor);
        tensor
    }
}
