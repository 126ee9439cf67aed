//! Turns recordings into tasks, and runs those that ranks have agreed on.

mod batch;
mod host_ops;
mod kept;
mod lane;
mod lanes;
mod negotiate;
mod pending;
mod signature;
mod sketch;

pub use batch::Batch;
pub use kept::Compiled;
pub use lane::{Lane, Task};
pub use lanes::{Gate, LaneThread, Lanes};
pub use pending::PendingTasks;
pub use signature::{Lookahead, StepSignature};
pub use sketch::sketch_len;
