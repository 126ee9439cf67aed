//! What every backend must compute, checked through the recorder and a lane, with no guest.
//!
//! Tests apply each op both to a backend and to a plain reference. The harness also holds all
//! CPU backends to the same bits, in everything that any test reads.

mod buckets;
mod bundle;
mod harness;
mod ops;
