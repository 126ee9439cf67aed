//! Averages gradients across data-parallel ranks through a compression policy, a *hook*, that
//! is a WebAssembly file. The host owns memory and collectives; the hook only decides.
//!
//! Each rank makes a [`Reducer`], and gives it each step's gradients a [`Bucket`] at a time:
//!
//! ```
//! use std::time::Duration;
//! use gradhook::{Bucket, Config, DType, LocalTransport, Parameter, Reducer, Settings, Transport};
//!
//! let config = Config::new("powersgd")?.option("start_powerSGD_iter", 0);
//! let parameters = [Parameter::new("fc.weight", &[10, 64], DType::F32)];
//! let ranks = LocalTransport::group(2, Duration::from_secs(60))?;
//!
//! std::thread::scope(|scope| {
//!     for transport in ranks {
//!         scope.spawn(|| {
//!             let mut gradient = vec![transport.rank() as f32; 640];
//!             let mut reducer = Reducer::new(&config, &parameters, transport, Settings::default()).unwrap();
//!             reducer.reduce(Bucket::new(&[0], &mut gradient)).unwrap();
//!             assert!((gradient[0] - 0.5).abs() < 1e-6);
//!             assert_eq!(reducer.stats().sent_bytes, 4 * (10 + 64));
//!         });
//!     }
//! });
//! # Ok::<(), gradhook::Error>(())
//! ```

#![deny(missing_docs)]

mod backend;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod comm;
#[doc(hidden)]
pub mod compare;
mod config;
#[doc(hidden)]
pub mod deviation;
mod dtype;
#[doc(hidden)]
pub mod engine;
mod error;
mod executor;
mod files;
mod float_mode;
mod guards;
mod hub;
mod inspection;
mod interpreter;
mod job;
mod layer;
mod limits;
mod log;
mod message;
mod nccl;
mod nvidia;
mod parameter;
mod plan;
mod random;
mod route;
mod runtime;
mod sandbox;
mod stats;
mod step;
mod text;
mod topology;
mod trace;
mod transport;

#[cfg(test)]
mod conformance;
#[cfg(test)]
mod growth;
#[cfg(test)]
#[path = "../../tests/cuda-standin/support.rs"]
mod standin;

pub use backend::Device;
pub use checkpoint::Snapshot;
pub use config::{Between, Config, OnFailure, Rule, Value};
pub use dtype::{DType, Float};
pub use engine::{Reducer, Rejoined, Settings};
pub use error::{Error, Result};
pub use half;
#[doc(hidden)]
pub use interpreter::set_python_interpreter;
pub use job::bucket::{Bucket, bucket_ranges};
pub use layer::Layer;
pub use log::Level;
pub use message::Operator;
pub use nccl::NcclTransport;
pub use parameter::Parameter;
pub use sandbox::Claims;
pub use stats::{Kernels, Seconds, Stats};
pub use transport::{LocalTransport, Transport};
