//! A compiled segment: commands, and tables with gaps for what its bindings and working memory give.

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::NoUninit;

use super::kernel::Kernel;
use super::lower::Matrices;
use super::owners::Owners;
use crate::plan::{AddressIndex, Bindings};

/// A relocation: a word of a table that gets its value when the table is bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit)]
#[repr(transparent)]
pub struct Reloc(u64);

impl Reloc {
    const KIND_BITS: u32 = 3;
    const PLAIN: u64 = 0;
    const CONSTANT: u64 = 1;
    const NUMBER: u64 = 2;
    const RANDOM_STREAM: u64 = 3;
    const OPERAND: u64 = 4;
    const TABLE: u64 = 5;
    const WORKSPACE: u64 = 6;
    const ZEROS: u64 = 7;

    fn new(kind: u64, value: usize) -> Self {
        Self((value as u64) << Self::KIND_BITS | kind)
    }

    pub fn plain(value: usize) -> Self {
        Self::new(Self::PLAIN, value)
    }

    /// The host's constants are small whole numbers or not finite, so their last bits are free.
    pub fn constant(value: f64) -> Self {
        debug_assert!(value.to_bits().trailing_zeros() >= Self::KIND_BITS);
        Self(value.to_bits() | Self::CONSTANT)
    }

    pub fn number(position: usize) -> Self {
        Self::new(Self::NUMBER, position)
    }

    pub fn random_stream(position: usize) -> Self {
        Self::new(Self::RANDOM_STREAM, position)
    }

    pub fn operand(slot: AddressIndex) -> Self {
        Self::new(Self::OPERAND, slot.0)
    }

    pub fn table(offset: usize) -> Self {
        Self::new(Self::TABLE, offset)
    }

    pub fn workspace(offset: usize) -> Self {
        Self::new(Self::WORKSPACE, offset)
    }

    pub fn zeros(offset: usize) -> Self {
        Self::new(Self::ZEROS, offset)
    }

    fn split(self) -> (u64, usize) {
        (self.0 % (1 << Self::KIND_BITS), (self.0 >> Self::KIND_BITS) as usize)
    }

    pub fn resolve(self, bases: Bases, bindings: &Bindings) -> u64 {
        match self.split() {
            (Self::CONSTANT, _) => self.0 - Self::CONSTANT,
            (Self::NUMBER, position) => bindings.arguments.numbers[position].to_bits(),
            (Self::RANDOM_STREAM, position) => bindings.arguments.random_streams[position],
            (Self::OPERAND, slot) => bindings.address(AddressIndex(slot)) as u64,
            (Self::TABLE, offset) => (bases.tables + offset) as u64,
            (Self::WORKSPACE, offset) => (bases.workspace + offset) as u64,
            (Self::ZEROS, offset) => (bases.zeros + offset) as u64,
            (_, value) => value as u64,
        }
    }
}

/// Where the backend's own memory is on the device.
#[derive(Clone, Copy, Default)]
pub struct Bases {
    pub tables: usize,
    pub workspace: usize,
    pub zeros: usize,
}

/// Something that can go in a table.
pub trait Relocatable: NoUninit {
    /// Appends the offsets of its relocs, if it lies at `at`.
    fn find_relocs(_at: usize, _relocs: &mut Vec<usize>) {}
}

impl Relocatable for Reloc {
    fn find_relocs(at: usize, relocs: &mut Vec<usize>) {
        relocs.push(at);
    }
}

impl<T: Relocatable + bytemuck::Pod, const N: usize> Relocatable for [T; N] where [T; N]: NoUninit {}

macro_rules! without_relocs {
    ($($type:ty),*) => { $(impl $crate::backend::cuda::code::Relocatable for $type {})* };
}
without_relocs!(bool, u8, u32, u64, i64, usize, f64);

/// Defines the twin of a kernel's struct.
macro_rules! relocatable {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$doc:meta])* $field_visibility:vis $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Default, bytemuck::NoUninit)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$doc])* $field_visibility $field: $type,)*
        }

        impl $crate::backend::cuda::code::Relocatable for $name {
            fn find_relocs(at: usize, relocs: &mut Vec<usize>) {
                $(<$type>::find_relocs(at + std::mem::offset_of!(Self, $field), relocs);)*
            }
        }
    };
}
pub(super) use {relocatable, without_relocs};

/// Each kernel takes a table of jobs, and gives each job a run of blocks.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    /// Offsets in the tables: of the jobs, and of each job's first block.
    pub jobs: usize,
    pub firsts: usize,
    /// The offset of each block's job in the segment's owners.
    pub owners: usize,
    pub blocks: u32,
    pub threads: u32,
}

pub enum Command {
    /// Clears this many bytes of the memory for zeros.
    Clear(usize),
    Launch(Launch),
}

#[derive(Default)]
pub struct Code {
    pub commands: Vec<Command>,
    /// After this many commands it stops, for these to be orthonormalised with other buckets' matrices.
    /// It keeps nothing in the working memory across that.
    pub stops: Vec<(usize, Vec<Matrices>)>,
    pub tables: Vec<u8>,
    /// The offsets of the tables' relocs.
    pub relocs: Vec<usize>,
    /// Where in the tables each run of the arguments' numbers goes.
    pub uploads: Vec<(usize, Range<usize>)>,
    pub owners: Owners,
    /// Where the device keeps the owners, once that is decided.
    pub placement: OnceLock<Option<usize>>,
    pub workspace_bytes: usize,
    pub zeros_bytes: usize,
}

impl Code {
    /// The commands since the stop before, and what then waits. The end is a last stop, with nothing.
    pub fn up_to_stop(&self, stop: usize) -> Option<(Range<usize>, &[Matrices])> {
        let start = stop.checked_sub(1).map_or(Some(0), |last| Some(self.stops.get(last)?.0))?;
        Some(match self.stops.get(stop) {
            Some((end, matrices)) => (start..*end, matrices),
            None => (start..self.commands.len(), &[]),
        })
    }

    /// Whether it may come upon a bad index.
    pub fn has_indices(&self) -> bool {
        self.commands.iter().any(|command| {
            matches!(
                command,
                Command::Launch(Launch { kernel: Kernel::Gather | Kernel::Scatter, .. })
            )
        })
    }

    /// None if the owners are sent, after all the tables of a run.
    pub fn owners_address(&self) -> Option<usize> {
        self.placement.get().copied().flatten()
    }

    /// How much of the owners a run sends.
    pub fn sent_owner_bytes(&self) -> usize {
        self.owners_address().map_or(self.owners.bytes(), |_| 0)
    }

    /// Fills `bound`, which is as long as the tables, with what goes to the device.
    pub fn bind(&self, bases: Bases, bindings: &Bindings, bound: &mut [u8]) {
        bound.copy_from_slice(&self.tables);
        for &at in &self.relocs {
            let reloc =
                Reloc(bytemuck::pod_read_unaligned(&self.tables[at..][..size_of::<Reloc>()]));
            let value = reloc.resolve(bases, bindings).to_ne_bytes();
            bound[at..][..value.len()].copy_from_slice(&value);
        }
        for (at, positions) in &self.uploads {
            let bytes = bytemuck::cast_slice(&bindings.arguments.numbers[positions.clone()]);
            bound[*at..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}
