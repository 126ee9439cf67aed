//! Strided views. Every view that these methods return stays inside the one it came from.

use std::ops::Range;

use smallvec::SmallVec;

use super::BufferId;
use crate::error::require;
use crate::{Error, Result};

const MAX_AXES: usize = 16;
/// Far above any memory, and low enough that offsets in bytes can't overflow.
const MAX_ELEMENTS: usize = 1 << 48;

pub type Shape = SmallVec<[usize; 4]>;
pub type Dims = SmallVec<[Dim; 4]>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dim {
    pub size: usize,
    pub stride: usize,
}

/// Offsets and strides count elements.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub buffer: BufferId,
    pub offset: usize,
    pub dims: Dims,
}

/// The derived one pushes each axis in turn, and views are cloned for every call of a hook.
impl Clone for View {
    #[inline]
    fn clone(&self) -> Self {
        Self { dims: mapped(&self.dims, |dim| dim), ..*self }
    }
}

/// Much quicker than `collect` for the few axes that most tensors have.
#[inline]
fn mapped<T: Copy, U: Copy + Default>(items: &[T], map: impl Fn(T) -> U) -> SmallVec<[U; 4]> {
    if items.len() > 4 {
        return items.iter().copied().map(map).collect();
    }
    let item = |index| items.get(index).map_or_else(U::default, |&item| map(item));
    SmallVec::from_buf_and_len(std::array::from_fn(item), items.len())
}

pub fn shape_from(sizes: &[usize]) -> Shape {
    mapped(sizes, |size| size)
}

/// Checks a shape that a hook or a user gave.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    require!(shape.len() <= MAX_AXES, "{} axes are more than the {MAX_AXES} allowed", shape.len());
    let bound = shape.iter().fold(1usize, |bound, &size| bound.saturating_mul(size.max(1)));
    require!(bound <= MAX_ELEMENTS, "the shape {shape:?} has too many elements");
    Ok(shape.iter().product())
}

/// The shape that both broadcast to.
pub fn common_shape(a: &[usize], b: &[usize]) -> Result<Shape> {
    let (longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut common = shape_from(longer);
    for (size, &other) in common.iter_mut().rev().zip(shorter.iter().rev()) {
        require!(
            *size == other || *size == 1 || other == 1,
            "the shapes {a:?} and {b:?} don't broadcast"
        );
        if *size == 1 {
            *size = other;
        }
    }
    element_count(&common)?;
    Ok(common)
}

pub fn broadcasts_to(from: &[usize], to: &[usize]) -> bool {
    let mut pairs = from.iter().rev().zip(to.iter().rev());
    from.len() <= to.len() && pairs.all(|(from, to)| from == to || *from == 1)
}

/// The fewest axes that visit the same elements in the same order.
pub fn merged_dims(dims: &[Dim]) -> Dims {
    let mut merged = Dims::new();
    for &dim in dims.iter().filter(|dim| dim.size != 1) {
        match merged.last_mut() {
            Some(outer) if outer.stride == dim.stride * dim.size => {
                *outer = Dim { size: outer.size * dim.size, stride: dim.stride };
            }
            _ => merged.push(dim),
        }
    }
    merged
}

impl View {
    pub fn contiguous(buffer: BufferId, offset: usize, shape: &[usize]) -> Self {
        let mut dims = mapped(shape, |size| Dim { size, stride: 0 });
        let mut stride = 1;
        for dim in dims.iter_mut().rev() {
            dim.stride = stride;
            stride *= dim.size.max(1);
        }
        Self { buffer, offset, dims }
    }

    pub fn shape(&self) -> Shape {
        mapped(&self.dims, |dim| dim.size)
    }

    pub fn has_shape(&self, shape: &[usize]) -> bool {
        self.dims.len() == shape.len()
            && self.dims.iter().zip(shape).all(|(dim, &size)| dim.size == size)
    }

    pub fn len(&self) -> usize {
        self.dims.iter().map(|dim| dim.size).product()
    }

    /// From its first element in the buffer to just past its last.
    pub fn span(&self) -> Range<usize> {
        let mut last = self.offset;
        for dim in &self.dims {
            if dim.size == 0 {
                return self.offset..self.offset;
            }
            last += (dim.size - 1) * dim.stride;
        }
        self.offset..last + 1
    }

    /// How many different elements it shows.
    pub fn distinct_len(&self) -> usize {
        self.dims
            .iter()
            .map(|dim| if dim.stride == 0 { dim.size.min(1) } else { dim.size })
            .product()
    }

    /// Whether it shows every element of its span.
    pub fn is_dense(&self) -> bool {
        self.distinct_len() == self.span().len()
    }

    pub fn is_contiguous(&self) -> bool {
        matches!(self.merged_dims()[..], [] | [Dim { stride: 1, .. }])
    }

    pub fn merged_dims(&self) -> Dims {
        merged_dims(&self.dims)
    }

    /// Whether both visit the same offsets in the same order.
    pub fn same_walk(&self, other: &Self) -> bool {
        self.offset == other.offset
            && (self.dims == other.dims || self.merged_dims() == other.merged_dims())
    }

    pub fn slice(&self, axis: usize, start: usize, count: usize, step: usize) -> Result<Self> {
        let shape = self.shape();
        require!(axis < shape.len(), "the shape {shape:?} has no axis {axis}");
        require!(step > 0, "a slice's step must be at least 1");
        let end = match count {
            0 => start,
            _ => (count - 1).saturating_mul(step).saturating_add(start).saturating_add(1),
        };
        require!(
            end <= shape[axis],
            "{start}..{end} is outside axis {axis} of the shape {shape:?}"
        );
        let mut view = self.clone();
        let stride = self.dims[axis].stride;
        view.dims[axis] =
            Dim { size: count, stride: if count > 1 { stride * step } else { stride } };
        if view.len() > 0 {
            view.offset += start * stride;
        }
        Ok(view)
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let count = element_count(shape)?;
        require!(count == self.len(), "the shape {:?} can't become {shape:?}", self.shape());
        let mut view = Self::contiguous(self.buffer, self.offset, shape);
        if count == 0 {
            return Ok(view);
        }
        // From the inside out, each new axis must take a factor of one merged axis.
        let mut merged = self.merged_dims();
        for dim in view.dims.iter_mut().rev().filter(|dim| dim.size > 1) {
            let Some(source) = merged.pop().filter(|source| source.size % dim.size == 0) else {
                return Err(Error::Hook(format!(
                    "this strided view of shape {:?} can't become {shape:?}; copy it first",
                    self.shape()
                )));
            };
            dim.stride = source.stride;
            if source.size > dim.size {
                merged.push(Dim { size: source.size / dim.size, stride: source.stride * dim.size });
            }
        }
        Ok(view)
    }

    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let count = self.dims.len();
        require!(
            axes.len() == count && (0..count).all(|axis| axes.contains(&axis)),
            "{:?} is not an order of the axes of the shape {:?}",
            &axes[..axes.len().min(MAX_AXES + 1)],
            self.shape()
        );
        Ok(Self { dims: axes.iter().map(|&axis| self.dims[axis]).collect(), ..*self })
    }

    /// Swaps the last two axes.
    pub fn transpose(&mut self) {
        if let [.., rows, columns] = &mut self.dims[..] {
            std::mem::swap(rows, columns);
        }
    }

    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        element_count(shape)?;
        let own = self.shape();
        require!(broadcasts_to(&own, shape), "the shape {own:?} doesn't broadcast to {shape:?}");
        let mut dims = mapped(shape, |size| Dim { size, stride: 0 });
        for (dim, own) in dims.iter_mut().rev().zip(self.dims.iter().rev()) {
            if own.size == dim.size {
                dim.stride = own.stride;
            }
        }
        Ok(Self { dims, ..*self })
    }
}
