//! Random numbers.

use bytemuck::NoUninit;

use super::Lowering;
use super::tensor::Tensor;
use crate::backend::cuda::kernel::{Kernel, TILE};
use crate::plan::{Distribution, View};

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(u8)]
enum Law {
    #[default]
    Uniform,
    Normal,
    Integers,
}

#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
struct RandomJob {
    target: Tensor,
    len: usize,
    stream: u64,
    offset: f64,
    factor: f64,
    low: i64,
    count: u64,
    law: Law,
    padding: [u8; 7],
}
const _: () = assert!(size_of::<RandomJob>() == 104);

impl Lowering<'_> {
    pub(super) fn random(&mut self, target: &View, distribution: Distribution, stream: u64) {
        let (len, target) = (target.len(), self.operand(target).describe(self.tables));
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
        self.tables.add(Kernel::Random, &job, len.div_ceil(TILE));
    }
}
