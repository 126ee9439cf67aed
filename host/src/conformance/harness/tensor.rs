//! A view, beside a plain list of the elements that it should show.

use std::rc::Rc;

use crate::DType;
use crate::plan::View;

#[derive(Clone, Debug)]
pub struct Tensor {
    pub view: View,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Where each element is in its store, in row-major order.
    pub offsets: Rc<[usize]>,
    /// Which of the reference's stores it is in.
    pub(super) store: usize,
}

impl Tensor {
    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    pub fn slice(&self, axis: usize, start: usize, count: usize, step: usize) -> Self {
        let mut axes = axes(&self.shape);
        let first = start * axes[axis].1;
        axes[axis] = (count, axes[axis].1 * step);
        self.rearranged(self.view.slice(axis, start, count, step).unwrap(), first, &axes)
    }

    pub fn reshape(&self, shape: &[usize]) -> Self {
        Self { view: self.view.reshape(shape).unwrap(), shape: shape.into(), ..self.clone() }
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        let own = axes(&self.shape);
        let axes: Vec<_> = order.iter().map(|&axis| own[axis]).collect();
        self.rearranged(self.view.permute(order).unwrap(), 0, &axes)
    }

    /// Swaps the last two axes.
    pub fn transpose(&self) -> Self {
        let mut order: Vec<usize> = (0..self.shape.len()).collect();
        order[self.shape.len() - 2..].reverse();
        self.permute(&order)
    }

    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let axes = broadcast_axes(&self.shape, shape);
        self.rearranged(self.view.broadcast(shape).unwrap(), 0, &axes)
    }

    fn rearranged(&self, view: View, first: usize, axes: &[(usize, usize)]) -> Self {
        Self {
            view,
            shape: axes.iter().map(|&(size, _)| size).collect(),
            offsets: walk(axes).into_iter().map(|at| self.offsets[first + at]).collect(),
            ..*self
        }
    }
}

/// The size and stride of each axis of a row-major array.
fn axes(shape: &[usize]) -> Vec<(usize, usize)> {
    (0..shape.len()).map(|axis| (shape[axis], shape[axis + 1..].iter().product())).collect()
}

pub(super) fn broadcast_axes(own: &[usize], shape: &[usize]) -> Vec<(usize, usize)> {
    let padded = [&vec![1; shape.len() - own.len()], own].concat();
    let pairs = axes(&padded).into_iter().zip(shape);
    pairs.map(|((own, stride), &size)| (size, if own == size { stride } else { 0 })).collect()
}

/// Every position that the axes reach, in row-major order.
pub(super) fn walk(axes: &[(usize, usize)]) -> Vec<usize> {
    axes.iter().fold(vec![0], |starts, &(size, stride)| {
        let mut positions = Vec::with_capacity(starts.len() * size);
        for start in starts {
            positions.extend((0..size).map(|index| start + index * stride));
        }
        positions
    })
}
