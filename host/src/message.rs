//! What goes over the links. Plans, backends and transports all speak of it.

use crate::DType;

/// How an all-reduce combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operator {
    /// Their sum. Integers wrap.
    Sum,
    /// The largest.
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(hidden)]
pub enum Pattern {
    AllReduce(Operator),
    AllGather,
    AllToAll,
    Broadcast { root: usize },
}

/// One call to the transport. For all-reduce and broadcast, `send` is `receive`.
#[derive(Clone, Debug, Hash)]
#[doc(hidden)]
pub struct Message<Address = usize> {
    pub pattern: Pattern,
    pub dtype: DType,
    pub send: Address,
    pub send_bytes: usize,
    pub receive: Address,
    pub receive_bytes: usize,
    /// The parts of those two that are the host's flags and padding.
    pub control_bytes: [usize; 2],
}

impl<Address: Copy> Message<Address> {
    pub(crate) fn map<T>(&self, mut convert: impl FnMut(Address) -> T) -> Message<T> {
        let &Self { pattern, dtype, send, send_bytes, receive, receive_bytes, control_bytes } =
            self;
        let (send, receive) = (convert(send), convert(receive));
        Message { pattern, dtype, send, send_bytes, receive, receive_bytes, control_bytes }
    }
}
