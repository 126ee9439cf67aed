//! End-to-end tests through the public API and real `.wasm` files, filed by topic.

mod advice;
mod allocation;
mod averaging;
mod builtins;
mod checkpoints;
mod compressors;
mod conservation;
mod damage;
mod determinism;
mod dgc;
mod drift;
mod faults;
#[cfg(target_arch = "x86_64")]
mod float_mode;
mod frozen;
mod groups;
mod histories;
mod limits;
mod loading;
mod lockstep;
mod nodes;
mod non_finite;
mod powersgd;
mod replays;
mod residuals;
mod savers;
mod sdk;
mod signals;
mod skipped_steps;
mod structure;
mod support;
mod swap;
mod traces;
mod traffic;
mod usage;
mod verification;
