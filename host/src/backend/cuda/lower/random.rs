//! Random numbers.

use bytemuck::NoUninit;

use super::Lowering;
use super::tensor::Tensor;
use crate::backend::cuda::code::{Link, linked, without_links};
use crate::backend::cuda::kernel::{Kernel, THREADS};
use crate::plan::{Distribution, View};

/// Elements to a block, as in kernels/random.cu.
const SPAN: usize = 16 * THREADS;

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(u8)]
enum Law {
    #[default]
    Uniform,
    Normal,
    Integers,
}
without_links!(Law);

linked! {
    struct RandomJob {
        target: Tensor,
        len: usize,
        stream: Link,
        offset: f64,
        factor: f64,
        low: i64,
        count: u64,
        law: Law,
        padding: [u8; 7],
    }
}
const _: () = assert!(size_of::<RandomJob>() == 112);

impl Lowering<'_> {
    pub(super) fn random(&mut self, target: &View, distribution: Distribution, stream: usize) {
        let stream = Link::random_stream(stream);
        let (len, target) = (target.len(), self.operand(target).describe(&mut self.tables));
        let job = RandomJob { target, len, stream, ..RandomJob::default() };
        let job = match distribution {
            Distribution::Uniform { low, high } => {
                RandomJob { law: Law::Uniform, offset: low, factor: high - low, ..job }
            }
            Distribution::Normal { mean, deviation } => {
                RandomJob { law: Law::Normal, offset: mean, factor: deviation, ..job }
            }
            Distribution::Integers { low, count } => {
                RandomJob { law: Law::Integers, low, count, ..job }
            }
        };
        self.tables.add(Kernel::Random, &job, len.div_ceil(SPAN));
    }
}
