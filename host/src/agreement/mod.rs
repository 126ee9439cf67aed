//! Makes all ranks take the same decision.

mod barrier;
mod control;
mod difference;
mod gather;
mod header;
mod location;
mod verify;

pub use control::{Control, Decision, Position, Proposal};
pub use difference::calls_digest;
pub use gather::{contrast, gather, share};
pub use location::{Location, agree_on_topology};
pub use verify::{Manifest, verify};
