//! End-to-end tests through the public API and real `.wasm` files, filed by topic.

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
mod frozen;
mod groups;
mod limits;
mod loading;
mod lockstep;
mod non_finite;
mod powersgd;
mod replays;
mod sdk;
mod structure;
mod support;
mod swap;
mod traffic;
mod usage;
mod verification;
