//! Random numbers.

use super::Lowering;
use super::tensor::Tensor;
use crate::backend::cuda::code::{Reloc, relocatable, without_relocs};
use crate::backend::cuda::kernel::{Kernel, THREADS};
use crate::plan::{Law, View};

/// Elements to a block, as in kernels/random.cu.
const SPAN: usize = 16 * THREADS;

without_relocs!(Law);

relocatable! {
    struct RandomJob {
        target: Tensor,
        len: usize,
        stream: Reloc,
        offset: Reloc,
        factor: Reloc,
        low: Reloc,
        count: Reloc,
        law: Law,
        padding: [u8; 7],
    }
}
const _: () = assert!(size_of::<RandomJob>() == 112);

impl Lowering<'_> {
    pub(super) fn random(
        &mut self,
        target: &View,
        law: Law,
        parameters: [usize; 2],
        stream: usize,
    ) {
        let stream = Reloc::random_stream(stream);
        let (len, target) = (target.len(), self.operand(target).describe(&mut self.tables));
        // The kernel reads the pair as floats or as integers.
        let [offset @ low, factor @ count] = parameters.map(Reloc::number);
        let job =
            RandomJob { target, len, stream, offset, factor, low, count, law, padding: [0; 7] };
        self.tables.add(Kernel::Random, &job, len.div_ceil(SPAN));
    }
}
