//! Each op on its own, by family.

mod bits;
mod elementwise;
mod extents;
mod growth;
mod indexing;
mod matmul;
mod orthonormalize;
mod random;
mod reduce;
mod selection;
mod transfer;
mod transforms;
mod views;
