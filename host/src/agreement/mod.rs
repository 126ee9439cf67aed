//! Makes ranks take the same decision, and then runs what they agreed on.

mod exchange;
mod gather;
mod header;
mod lane;
mod meetings;
mod verify;

pub use gather::share;
pub use lane::{Bound, Lane, Place};
pub use verify::{Manifest, verify};
