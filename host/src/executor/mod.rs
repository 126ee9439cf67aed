//! Turns recordings into tasks, and runs those that ranks have agreed on.

mod agree;
mod batch;
mod chores;
mod kept;
mod lane;
mod lanes;
mod sketch;

pub use batch::{Batch, Entry};
pub use kept::Compiled;
pub use lane::{Lane, Task};
pub use lanes::{LaneThread, Lanes};
pub use sketch::sketch_len;
