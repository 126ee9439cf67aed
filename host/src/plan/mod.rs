//! A bucket's work as data: recorded and checked, then scheduled into fused passes, then
//! packed into messages. Nothing here touches tensor memory.

mod buffer;
mod expr;
mod flags;
mod hazards;
mod op;
mod pack;
mod record;
mod schedule;
mod view;

pub use buffer::{Buffer, BufferId, Buffers, Flag, Kind};
pub use expr::{Binary, Expr, Term, Unary};
pub use op::{Collective, Distribution, Matmul, Op, Pattern, Reduction, Stream, Streamed};
pub use pack::{Allocate, Message, Packing, Plan, Stage};
pub use record::{Formula, Gradient, Recorder, Token};
pub use schedule::Pass;
pub use view::{Dim, Dims, Shape, View, element_count};
