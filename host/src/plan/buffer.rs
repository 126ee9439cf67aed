//! The memory that a plan refers to.

use std::ops::{Index, IndexMut};

use super::placement::CONTROL;
use super::{Flag, View};
use crate::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Scratch,
    /// The host's own, which a hook can at most read.
    Constant,
    Input {
        output: BufferId,
    },
    Output {
        input: BufferId,
    },
    SharedState,
    PerRankState,
}

#[derive(Clone, Debug, Hash)]
pub struct Buffer {
    pub kind: Kind,
    pub dtype: DType,
    pub len: usize,
    /// Real or [virtual](super::Placement). None until its memory is reserved.
    pub address: Option<usize>,
    /// Memory holds the values times the loss scale, which loads and stores undo and redo.
    pub scaled: bool,
    /// Elements before this one hold defined values. The rest are zeroed when first needed.
    pub(super) defined: usize,
    /// Whether an op stores to it.
    pub written: bool,
    /// For an input: whether a pass has loaded all of it, and so seen any non-finite value.
    pub(super) inspected: bool,
    /// An earlier buffer whose memory it shares, wherever that comes to be.
    pub(super) alias_of: Option<BufferId>,
    /// Only one plan uses it, even if more ops follow.
    pub(super) is_temporary: bool,
    /// If it is [transient](super::Operand::transient), its number.
    pub(super) transient: Option<u8>,
}

impl Buffer {
    pub fn new(kind: Kind, dtype: DType, len: usize) -> Self {
        Self {
            kind,
            dtype,
            len,
            address: None,
            scaled: false,
            defined: 0,
            written: false,
            inspected: false,
            alias_of: None,
            is_temporary: false,
            transient: None,
        }
    }

    /// The same buffer over memory that already holds its values.
    pub fn at(self, address: usize) -> Self {
        Self { address: Some(address), defined: self.len, ..self }
    }

    pub fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn scaled(self, scaled: bool) -> Self {
        Self { scaled, ..self }
    }

    /// Consecutive parts of at most `len` elements. It must have its memory.
    pub fn pieces(self, len: usize) -> impl Iterator<Item = Self> {
        (0..self.len).step_by(len).map(move |start| {
            let address = self.address.unwrap_or(0) + start * self.dtype.size();
            Self::new(self.kind, self.dtype, len.min(self.len - start)).at(address)
        })
    }

    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }
}

#[derive(Clone, Debug, Hash)]
pub struct Buffers(pub(super) Vec<Buffer>);

impl Buffers {
    pub const STATUS: BufferId = BufferId(0);
    pub const LOSS_SCALE: BufferId = BufferId(1);

    pub(super) fn new(capacity: usize) -> Self {
        let constant = |len| Buffer::new(Kind::Constant, DType::F32, len);
        let mut buffers = Vec::with_capacity(capacity);
        buffers.push(constant(Flag::COUNT).at(CONTROL));
        buffers.push(constant(1).at(CONTROL + Flag::COUNT * size_of::<f32>()));
        Self(buffers)
    }

    pub(super) fn add(&mut self, buffer: Buffer) -> BufferId {
        self.0.push(buffer);
        BufferId(self.0.len() - 1)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = BufferId> + use<> {
        (0..self.0.len()).map(BufferId)
    }

    pub fn whole(&self, id: BufferId) -> View {
        View::contiguous(id, 0, &[self[id].len])
    }

    pub fn dtype(&self, view: &View) -> DType {
        self[view.buffer].dtype
    }

    /// The address of the view's first element, once its buffer has memory.
    pub fn address(&self, view: &View) -> Option<usize> {
        Some(self[view.buffer].address? + view.offset * self.dtype(view).size())
    }

    /// A number that is the same for buffers that may share memory, element for element.
    pub(super) fn memory(&self, id: BufferId) -> usize {
        match self[id].kind {
            Kind::Output { input } => input.0,
            _ => id.0,
        }
    }

    pub(super) fn may_overlap(&self, a: &View, b: &View) -> bool {
        self.memory(a.buffer) == self.memory(b.buffer) && {
            let (a, b) = (a.span(), b.span());
            a.start.max(b.start) < a.end.min(b.end)
        }
    }
}

impl Index<BufferId> for Buffers {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.0[id.0]
    }
}

impl IndexMut<BufferId> for Buffers {
    fn index_mut(&mut self, id: BufferId) -> &mut Buffer {
        &mut self.0[id.0]
    }
}
