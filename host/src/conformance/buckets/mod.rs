//! Ops together: program order, messages, the loss scale and failures.

mod executables;
mod fusion;
mod loss_scale;
mod non_finite;
mod packing;
mod programs;
mod rejections;
mod streaming;
mod tiles;
