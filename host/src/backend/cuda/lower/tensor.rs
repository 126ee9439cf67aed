//! Views as the kernels see them.

use bytemuck::NoUninit;

use super::Tables;
use crate::DType;
use crate::plan::{Buffers, Dim, Dims, Flag, Kind, View};

/// The dtypes, then two that only working memory has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit)]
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
        }
    }
}

impl Format {
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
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

/// A job's elements, as a stack of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub matrices: usize,
    /// Of one matrix, whose last row may be short.
    pub len: usize,
    pub columns: usize,
}

impl Grid {
    pub fn new(matrices: usize, rows: usize, columns: usize) -> Self {
        Self { matrices, len: rows * columns, columns }
    }

    pub fn rows(self) -> usize {
        self.len.div_ceil(self.columns)
    }
}

/// A view with its memory, or working memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub address: usize,
    pub format: Format,
    /// Merged, and never none.
    pub dims: Dims,
    is_scaled: bool,
    is_input: bool,
    on_overflow: Option<Flag>,
}

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
pub struct Tensor {
    address: usize,
    stride: usize,
    inner: usize,
    pub row_stride: usize,
    pub column_stride: usize,
    inner_count: u8,
    format: Format,
    is_tiled: bool,
    is_scaled: bool,
    is_input: bool,
    is_watched: bool,
    on_overflow: u8,
    padding: u8,
}
const _: () = assert!(size_of::<Tensor>() == 48);

impl Operand {
    pub fn new(view: &View, buffers: &Buffers) -> Self {
        let buffer = &buffers[view.buffer];
        let mut dims = view.merged_dims();
        if dims.is_empty() {
            dims.push(Dim { size: 1, stride: 1 });
        }
        Self {
            // Only a view with no elements can lack memory.
            address: buffers.address(view).unwrap_or(0),
            format: buffer.dtype.into(),
            dims,
            is_scaled: buffer.scaled,
            is_input: matches!(buffer.kind, Kind::Input { .. }),
            on_overflow: match buffer.kind {
                _ if !buffer.dtype.is_float() => None,
                Kind::Output { .. } | Kind::SharedState => Some(Flag::Overflow),
                Kind::PerRankState => Some(Flag::LocalOverflow),
                _ => None,
            },
        }
    }

    pub fn contiguous(address: usize, format: Format, len: usize) -> Self {
        let dims = [Dim { size: len, stride: 1 }].into_iter().collect();
        Self { address, format, dims, is_scaled: false, is_input: false, on_overflow: None }
    }

    pub fn len(&self) -> usize {
        self.dims.iter().map(|dim| dim.size).product()
    }

    /// Whether a load gives the very f32 that is in memory.
    pub fn is_plain(&self) -> bool {
        self.format == Format::F32 && !self.is_scaled && !self.is_input
    }

    /// For kernels that take an element at a time.
    pub fn describe(&self, tables: &mut Tables) -> Tensor {
        let inner: smallvec::SmallVec<[[usize; 2]; 4]> =
            self.dims[1..].iter().rev().map(|dim| [dim.size, dim.stride]).collect();
        Tensor {
            address: self.address,
            stride: self.dims[0].stride,
            inner: if inner.is_empty() { 0 } else { tables.put(&inner) },
            inner_count: inner.len() as u8,
            format: self.format,
            is_scaled: self.is_scaled,
            is_input: self.is_input,
            is_watched: self.on_overflow.is_some(),
            on_overflow: self.on_overflow.map_or(0, |flag| flag as u8),
            ..Tensor::default()
        }
    }

    /// For kernels that take a patch of `grid` at a time.
    pub fn describe_on(&self, grid: Grid, tables: &mut Tables) -> Tensor {
        let tensor = self.describe(tables);
        match self.strides_on(grid) {
            Some([row_stride, column_stride]) => {
                Tensor { row_stride, column_stride, is_tiled: true, ..tensor }
            }
            None => tensor,
        }
    }

    /// The strides down and across each of the grid's matrices, if two will do.
    fn strides_on(&self, grid: Grid) -> Option<[usize; 2]> {
        let Grid { len, columns, .. } = grid;
        match self.dims[..] {
            [.., last] if last.size.is_multiple_of(len) => {
                Some([columns * last.stride, last.stride])
            }
            [.., outer, last] if last.size == columns && len.is_multiple_of(columns) => {
                outer.size.is_multiple_of(len / columns).then_some([outer.stride, last.stride])
            }
            _ => None,
        }
    }
}
