//! Ops together: program order, messages, the loss scale and failures.

mod loss_scale;
mod non_finite;
mod packing;
mod programs;
mod rejections;
