//! The rule for non-finite values: what raises a flag, how the flags reach all ranks on the back
//! of the bucket's last message, and what they then do to memory.

use super::{
    AddressIndex, Binary, Binder, Buffer, Buffers, Expr, Kind, Op, Reduction, Shape, Unary, View,
};
use crate::message::Pattern;
use crate::{DType, Result};

/// The f32 words of the status buffer. Any value but 0 means raised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Flag {
    BadInput,
    Overflow,
    /// Unlike `Overflow`, peers may not see this for themselves.
    LocalOverflow,
    BadIndex,
    /// What came back with the bucket's last message.
    AnyBadInput,
    AnyOverflow,
}

impl Flag {
    pub const COUNT: usize = 6;

    pub const fn bit(self) -> u8 {
        1 << self as u8
    }

    fn view(self) -> View {
        View::contiguous(Buffers::STATUS, self as usize, &[])
    }
}

/// What has gone wrong in some buckets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// A result came back non-finite.
    pub is_non_finite: bool,
    /// The hook overflowed before its last message, which zeroed the state on all ranks.
    pub has_overflowed: bool,
    /// This rank's own state overflowed after the last message, so no peer knows.
    pub has_lost_state: bool,
}

impl Faults {
    /// Takes a finished bucket's status words.
    pub fn note(&mut self, words: &[f32]) {
        let is_raised = |flag: Flag| words[flag as usize] != 0.0;
        let is_known = is_raised(Flag::AnyOverflow);
        self.is_non_finite |= is_known || is_raised(Flag::AnyBadInput) || is_raised(Flag::Overflow);
        self.has_overflowed |= is_known;
        self.has_lost_state |= is_raised(Flag::LocalOverflow) && !is_known;
    }
}

/// What a backend looks out for in an operand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Watch {
    #[default]
    Nothing,
    /// A non-finite element is loaded as 0, and raises [`Flag::BadInput`].
    Loads,
    /// Storing an element that reaches [`overflow_bits`] raises this.
    Stores(Flag),
}

impl Watch {
    pub(super) fn over(buffer: &Buffer) -> Self {
        match buffer.kind {
            _ if !buffer.dtype.is_float() => Self::Nothing,
            Kind::Input { .. } => Self::Loads,
            Kind::Output { .. } | Kind::SharedState => Self::Stores(Flag::Overflow),
            Kind::PerRankState => Self::Stores(Flag::LocalOverflow),
            Kind::Scratch | Kind::Constant => Self::Nothing,
        }
    }

    pub fn on_overflow(self) -> Option<Flag> {
        if let Self::Stores(flag) = self { Some(flag) } else { None }
    }
}

/// The magnitude bits of the smallest f32 that `dtype` stores as non-finite.
pub fn overflow_bits(dtype: DType) -> u32 {
    match dtype {
        DType::F16 => 65520f32.to_bits(),
        DType::BF16 => 0x7f7f_8000,
        _ => f32::INFINITY.to_bits(),
    }
}

/// Floats to fill with a byte at the end of a bucket, if any of some flags is raised.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Overwrite {
    pub slot: AddressIndex,
    pub bytes: usize,
    /// A bit for each flag.
    pub flags: u8,
    pub byte: u8,
}

/// If any rank saw a non-finite value, every output becomes NaN, and state that an overflow may
/// have reached becomes zeros.
pub(super) fn overwrites(buffers: &Buffers, binder: &mut Binder) -> Vec<Overwrite> {
    const OVERFLOW: u8 = Flag::Overflow.bit() | Flag::AnyOverflow.bit();
    const BAD_INPUT: u8 = Flag::BadInput.bit() | Flag::AnyBadInput.bit();
    // All bits set is a NaN in each float dtype.
    const NAN: u8 = 0xff;
    let mut all: Vec<Overwrite> = Vec::new();
    for buffer in buffers.ids().map(|id| &buffers[id]) {
        let (flags, byte) = match buffer.kind {
            _ if !buffer.dtype.is_float() || buffer.len == 0 => continue,
            Kind::Output { .. } => (OVERFLOW | BAD_INPUT, NAN),
            Kind::SharedState if buffer.written => (OVERFLOW, 0),
            Kind::PerRankState if buffer.written => {
                (Flag::LocalOverflow.bit() | Flag::AnyOverflow.bit(), 0)
            }
            _ => continue,
        };
        let (Some(address), bytes) = (buffer.address, buffer.bytes()) else { continue };
        let continues = |last: &&mut Overwrite| {
            [last.byte, byte] == [NAN; 2]
                && binder.bindings.address(last.slot) + last.bytes == address
        };
        match all.last_mut().filter(continues) {
            Some(last) => last.bytes += bytes,
            None => all.push(Overwrite { slot: binder.slot(address), bytes, flags, byte }),
        }
    }
    all
}

/// One for a bad input, and one for an overflow.
pub const COUNT: usize = 2;

/// A broadcast hears from one rank only, and a sum of bytes could wrap to 0.
pub fn can_ride(pattern: Pattern, dtype: DType) -> bool {
    match pattern {
        Pattern::AllReduce(_) => dtype.size() > 1,
        Pattern::AllGather | Pattern::AllToAll => true,
        Pattern::Broadcast { .. } => false,
    }
}

fn overflowed() -> Expr {
    Expr::from(Flag::Overflow.view()).binary(Binary::Max, Flag::LocalOverflow.view().into())
}

fn scalar(value: f64) -> Expr {
    Expr::constant(value, Shape::new())
}

/// `tail` has a row of flags for each block of the message.
pub fn write_to(tail: &View) -> Result<[Op; COUNT]> {
    let column = |index, flag: Expr| -> Result<Op> {
        let target = tail.slice(1, index, 1, 1)?;
        Ok(Op::Assign { source: flag.broadcast(&target.shape())?, target })
    };
    Ok([column(0, Flag::BadInput.view().into())?, column(1, overflowed())?])
}

pub fn read_from(tail: View) -> Op {
    let target = View::contiguous(Buffers::STATUS, Flag::AnyBadInput as usize, &[COUNT]);
    let length = tail.dims[0].size;
    Op::Reduce { target, source: tail.into(), reduction: Reduction::Max, length, inner: COUNT }
}

/// A sum that runs in the bucket has no room for a tail. Its first element carries the
/// flags instead, as infinity or NaN, since the whole result is void if either is raised.
pub fn hide_in(first: &View) -> Op {
    let unless_overflowed =
        Expr::from(Flag::BadInput.view()).select(scalar(f64::INFINITY), first.clone().into());
    Op::Assign {
        target: first.clone(),
        source: overflowed().select(scalar(f64::NAN), unless_overflowed),
    }
}

/// Two lists of ops, to run one after the other.
pub fn recover_from(first: &View) -> [Vec<Op>; 2] {
    let value = || Expr::from(first.clone());
    let is_finite = || value().unary(Unary::IsFinite);
    let raise = vec![
        Op::Assign {
            target: Flag::AnyBadInput.view(),
            source: is_finite().binary(Binary::Equal, scalar(0.0)),
        },
        Op::Assign {
            target: Flag::AnyOverflow.view(),
            source: value().binary(Binary::NotEqual, value()),
        },
    ];
    [
        raise,
        vec![Op::Assign {
            target: first.clone(),
            source: is_finite().select(value(), scalar(0.0)),
        }],
    ]
}
