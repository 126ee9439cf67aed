//! Views as the kernels see them.

use bytemuck::NoUninit;

use super::Tables;
use crate::DType;
use crate::backend::cuda::code::{Reloc, relocatable, without_relocs};
use crate::plan::{
    Buffers, Dim, Dims, Operands, VECTOR_BYTES, View, Watch, merged_dims, overflow_bits,
};

/// The dtypes, then two that only working memory has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit)]
#[repr(u8)]
pub enum Format {
    #[default]
    F32,
    F16,
    BF16,
    I32,
    I64,
    I8,
    U8,
    F8E4M3,
    F8E5M2,
    U16,
    F64,
}

impl From<DType> for Format {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::BF16 => Self::BF16,
            DType::I32 => Self::I32,
            DType::I64 => Self::I64,
            DType::I8 => Self::I8,
            DType::U8 => Self::U8,
            DType::F8E4M3 => Self::F8E4M3,
            DType::F8E5M2 => Self::F8E5M2,
        }
    }
}

impl Format {
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::BF16 | Self::U16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether it has values that an f32 can't hold.
    pub fn is_wide(self) -> bool {
        matches!(self, Self::I32 | Self::I64 | Self::F64)
    }
}

/// A view, or working memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub address: Reloc,
    /// A power of two that divides the address.
    pub alignment: usize,
    pub format: Format,
    /// Merged, and never none.
    pub dims: Dims,
    /// The stride of an axis apart from those, which a generated kernel loops over.
    pub turn: usize,
    /// It has no memory: one job makes and uses it, and its address only tells it from others.
    pub is_in_registers: bool,
    pub is_scaled: bool,
    pub watch: Watch,
    /// Where stores are watched, the magnitude bits that raise the flag.
    pub overflow_bits: u32,
}

relocatable! {
    pub struct Tensor {
        address: Reloc,
        stride: usize,
        inner: Reloc,
        pub row_stride: usize,
        pub column_stride: usize,
        overflow_bits: u32,
        on_overflow: u8,
        inner_count: u8,
        format: Format,
        pub is_tiled: bool,
        is_scaled: bool,
        is_input: bool,
        padding: [u8; 6],
    }
}
const _: () = assert!(size_of::<Tensor>() == 56);
without_relocs!(Format);

/// A contiguous view of which only the axes matter.
pub fn layout(shape: &[usize]) -> View {
    View::contiguous(Buffers::STATUS, 0, shape)
}

fn merged(dims: &[Dim]) -> Dims {
    let mut dims = merged_dims(dims);
    if dims.is_empty() {
        dims.push(Dim { size: 1, stride: 1 });
    }
    dims
}

impl Operand {
    /// `transients` has the memory of the pass's transient tensors, if they need any.
    pub fn new(view: &View, operands: &Operands, transients: &[Reloc]) -> Self {
        let operand = operands[view];
        let transient = operand.transient.map(usize::from);
        Self {
            address: transient.map_or(Reloc::operand(operand.slot), |number| {
                transients.get(number).copied().unwrap_or(Reloc::workspace(number))
            }),
            is_in_registers: transient.is_some() && transients.is_empty(),
            alignment: operand.alignment.into(),
            format: operand.dtype.into(),
            dims: merged(&view.dims),
            turn: 0,
            is_scaled: operand.scaled,
            watch: operand.watch,
            overflow_bits: operand.watch.on_overflow().map_or(0, |_| overflow_bits(operand.dtype)),
        }
    }

    pub fn contiguous(address: Reloc, format: Format, len: usize) -> Self {
        Self {
            address,
            alignment: VECTOR_BYTES,
            format,
            dims: merged(&[Dim { size: len, stride: 1 }]),
            turn: 0,
            is_in_registers: false,
            is_scaled: false,
            watch: Watch::Nothing,
            overflow_bits: 0,
        }
    }

    /// The same memory with other axes.
    pub fn seen_as(&self, dims: &[Dim]) -> Self {
        Self { dims: merged(dims), ..*self }
    }

    pub fn len(&self) -> usize {
        self.dims.iter().map(|dim| dim.size).product()
    }

    /// Whether a load gives the very f32 that is in memory.
    pub fn is_plain(&self) -> bool {
        self.format == Format::F32 && !self.is_scaled && self.watch != Watch::Loads
    }

    /// Its strides in another shape of the same length, if it has any. An axis of size 1 gets 0.
    pub fn strides_on<const N: usize>(&self, shape: [usize; N]) -> Option<[usize; N]> {
        let (mut strides, mut dims) = ([0; N], self.dims.clone());
        for (stride, size) in strides.iter_mut().zip(shape).rev().filter(|&(_, size)| size > 1) {
            let dim = dims.pop().filter(|dim| dim.size.is_multiple_of(size))?;
            *stride = dim.stride;
            if dim.size > size {
                dims.push(Dim { size: dim.size / size, stride: dim.stride * size });
            }
        }
        Some(strides)
    }

    /// Its axes after the first `skipped`, as sizes and strides, innermost first.
    pub fn put_axes(&self, skipped: usize, tables: &mut Tables) -> Reloc {
        let axes = self.dims[skipped..].iter().rev().map(|dim| [dim.size, dim.stride]);
        let axes: smallvec::SmallVec<[[usize; 2]; 4]> = axes.collect();
        if axes.is_empty() { Reloc::default() } else { tables.put(&axes) }
    }

    /// For kernels that take an element at a time.
    pub fn describe(&self, tables: &mut Tables) -> Tensor {
        Tensor {
            address: self.address,
            stride: self.dims[0].stride,
            inner: self.put_axes(1, tables),
            inner_count: (self.dims.len() - 1) as u8,
            format: self.format,
            is_scaled: self.is_scaled,
            is_input: self.watch == Watch::Loads,
            overflow_bits: self.overflow_bits,
            on_overflow: self.watch.on_overflow().map_or(0, |flag| flag as u8),
            ..Tensor::default()
        }
    }
}
