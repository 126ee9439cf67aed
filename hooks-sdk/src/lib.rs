//! Write a gradient compression policy for gradhook.
//!
//! A hook is a `cdylib` crate with one [`Hook`] and one [`hook!`], built with
//! `cargo build --release --target wasm32-unknown-unknown`. It holds no gradient data:
//! a [`Tensor`] is a handle to host memory, and each call on it is recorded for the host
//! to run. A call that the host rejects, such as one with a wrong shape, does not return,
//! and fails the hook on every rank.
//!
//! ```no_run
//! use gradhook_sdk::*;
//!
//! hook! {
//!     Clipped,
//!     struct Options {
//!         /// The largest magnitude that a rank may send.
//!         limit: f64 = 1.0 => above(0.0, ..),
//!     }
//! }
//!
//! struct Clipped(Options);
//!
//! impl Hook for Clipped {
//!     type Options = Options;
//!
//!     fn new(options: Options) -> Result<Self, OptionError> {
//!         Ok(Self(options))
//!     }
//!
//!     fn reduce(&mut self, bucket: &Bucket) {
//!         for gradient in bucket {
//!             let clipped = gradient.input.clamp(-self.0.limit, self.0.limit);
//!             gradient.output.assign_mean(clipped);
//!         }
//!     }
//! }
//! # fn main() {}
//! ```

#![deny(missing_docs)]

mod blocks;
mod bucket;
mod collectives;
mod context;
mod export;
mod expr;
mod hook;
mod options;
mod quantize;
mod quantized_mean;
mod random;
mod ranges;
mod selection;
mod shards;
mod state;
mod tensor;
mod timings;
mod transfer;

pub use bucket::{Bucket, Gradient, Parameter, parameters};
pub use context::{
    Level, add_metric, calls_change, epoch, fail, log, loss_scale, rank, set_metric, step,
    trainer_value, world_size,
};
pub use expr::{Expr, sum_scale};
pub use hook::{Claims, Hook};
pub use options::{NumberOrList, OptionError, OptionType, Value, ensure};
pub use quantize::{Format, Quantized};
pub use quantized_mean::QuantizedMean;
pub use random::Key;
pub use ranges::above;
pub use selection::Selection;
pub use state::{Scope, Slot};
pub use tensor::{DType, Tensor};
pub use timings::{Optimizer, StepTimings, Timings, optimizer, timings};
pub use transfer::read;

/// What [`hook!`] expands to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::bindings;
    pub use crate::export::{Exported, Registration};
    pub use crate::options::{Options, spec, take};
    pub use crate::ranges::check_range;
}

#[doc(hidden)]
#[allow(missing_docs, unused_qualifications, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod bindings {
    wit_bindgen::generate!({
        world: "hook",
        pub_export_macro: true,
        export_macro_name: "export_policy",
        additional_derives: [PartialEq],
    });
}

use bindings::gradhook::hook as host;
