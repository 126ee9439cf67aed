//! A bucket's work as data: recorded and checked, then scheduled into fused passes, then
//! packed into messages. Nothing here touches tensor memory.

mod bindings;
mod buffer;
mod coverage;
mod elementwise;
mod explain;
mod expr;
mod flags;
mod fusion;
mod hazards;
mod op;
mod pack;
mod placement;
mod record;
mod replicas;
mod schedule;
mod spread;
mod stages;
mod subset;
pub mod terms;
#[cfg(test)]
mod tests;
mod transient;
mod view;

pub use bindings::{AddressIndex, Arguments, Binder, Bindings, Operands, VECTOR_BYTES};
pub use buffer::{Buffer, BufferId, Buffers, Kind};
pub use elementwise::{Binary, Unary};
pub(crate) use elementwise::{each_binary, each_unary};
pub use explain::Unfused;
pub use expr::{Expr, Term};
pub use flags::{Faults, Flag, Overwrite, Watch, overflow_bits};
pub use fusion::Each;
pub use op::{
    Collective, Distribution, LONGEST_FUSED_ROW, LONGEST_TABLE, LONGEST_TILE_SIDE, Law, Matmul, Op,
    Reduction, Streamed, TableUse, Walk, hadamard_factor,
};
pub use placement::{CONTROL_BYTES, Placement, SCRATCH_ALIGNMENT, virtual_bucket};
pub use record::{Attribution, BytesByParameter, Formula, Gradient, Recorded, Recorder, Token};
pub use schedule::{Pass, waves};
pub use stages::{Packing, Plan, Stage};
pub use subset::Subset;
pub use view::{Dim, Dims, Shape, View, element_count, merged_dims};
