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
pub use location::{Cluster, Location};
pub use verify::{Manifest, verify};
