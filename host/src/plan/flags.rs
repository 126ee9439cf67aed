//! Ops that tell all ranks about non-finite values, on the back of the bucket's last message.

use super::{Binary, Buffers, Expr, Flag, Op, Pattern, Reduction, Shape, Unary, View};
use crate::{DType, Result};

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
