//! The CPU backend.
//!
//! Every `unsafe fn` in here has the contract of [`Backend`]: the plan's views lie inside live
//! buffers, and raw pointers are valid for the counts that come with them.

// Kernels are unsafe from end to end, so a block around each load would mark nothing.
#![allow(unsafe_op_in_unsafe_fn)]
// Counted loops over fixed arrays unroll into registers, where iterators have spilled to the stack.
#![allow(clippy::needless_range_loop)]

mod bits;
mod convert;
mod elementwise;
mod fused;
mod gemm;
mod indexing;
mod linear;
mod matmul;
mod memory;
mod orthonormalize;
mod pass;
mod random;
mod reduce;
mod scalar;
mod selection;
mod simd;
mod tensor;
mod threads;
mod top_k;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use simd::Level;

use std::time::{Duration, Instant};

use super::{Backend, Executable, Kernels, LossScale, Memory};
use crate::Result;
use crate::plan::{Bindings, Flag, Operands, Overwrite, Pass, Plan, Stage, View, waves};
use crate::transport::Transport;
use memory::{HostMemory, Workspace};
use pass::Task;
use tensor::Binder;
use threads::Threads;

/// Waking other threads costs about as much as this many multiply-adds.
const WORTH_THREADS: f64 = 200_000.0;

/// For each stage of a plan, whether its work is shared between threads.
struct Code(Vec<bool>);

pub struct Cpu {
    threads: Threads,
    parts: Workspace,
    /// The status words, then the loss scale.
    control: HostMemory,
}

impl Cpu {
    pub fn new(threads: usize, level: Level) -> Result<Self> {
        let control = HostMemory::zeroed((Flag::COUNT + 1) * size_of::<f32>())?;
        Ok(Self { threads: Threads::new(threads, level), parts: Workspace::default(), control })
    }

    fn control(&mut self) -> &mut [f32; Flag::COUNT + 1] {
        // SAFETY: it was allocated with this size, and no pass runs while `self` is borrowed.
        unsafe { &mut *(self.control.address() as *mut _) }
    }

    fn binder<'a>(&mut self, operands: &'a Operands, bindings: &'a Bindings) -> Binder<'a> {
        Binder { operands, bindings, loss_scale: self.control()[Flag::COUNT] }
    }

    fn collect_flags(&mut self) {
        let raised = self.threads.take_raised();
        for (flag, word) in self.control()[..Flag::COUNT].iter_mut().enumerate() {
            if raised & 1 << flag != 0 {
                *word = 1.0;
            }
        }
    }

    unsafe fn run_alone(&mut self, task: &Task) {
        let (parts, worker) = (self.parts.reserve(task.parts_len()), self.threads.own());
        (0..task.chunks()).for_each(|chunk| task.run_chunk(worker, chunk, parts));
        task.finish(worker, parts);
    }

    unsafe fn run_together(&mut self, tasks: &[Task]) {
        let mut next = self.parts.reserve::<f32>(tasks.iter().map(Task::parts_len).sum());
        let (mut chunks, mut merges) = (Vec::new(), Vec::new());
        for task in tasks {
            chunks.extend((0..task.chunks()).map(|chunk| (task, chunk, next as usize)));
            merges.extend(task.needs_finish().then_some((task, next as usize)));
            next = next.add(task.parts_len());
        }
        self.threads.for_each(&chunks, |worker, &(task, chunk, parts)| {
            task.run_chunk(worker, chunk, parts as *mut f32)
        });
        self.threads
            .for_each(&merges, |worker, &(task, parts)| task.finish(worker, parts as *mut f32));
    }

    unsafe fn compute(&mut self, plan: &Plan, passes: &[Pass], binder: Binder, is_shared: bool) {
        let task = |pass| Task::new(pass, &plan.ops, binder);
        if is_shared {
            for wave in waves(passes) {
                self.run_together(&wave.into_iter().map(task).collect::<Vec<_>>());
            }
        } else {
            // Program order keeps each tensor's passes together, and so the tensor in the cache.
            passes.iter().for_each(|pass| self.run_alone(&task(pass)));
        }
        self.collect_flags();
    }

    unsafe fn overwrite(&mut self, overwrites: &[Overwrite], bindings: &Bindings) {
        let words = self.control()[..Flag::COUNT].iter().enumerate();
        let raised: u8 = words.map(|(flag, &word)| u8::from(word != 0.0) << flag).sum();
        for overwrite in overwrites.iter().filter(|overwrite| overwrite.flags & raised != 0) {
            let start = bindings.address(overwrite.slot) as *mut u8;
            start.write_bytes(overwrite.byte, overwrite.bytes);
        }
    }
}

impl Backend for Cpu {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::zeroed(bytes)?))
    }

    unsafe fn begin(&mut self, loss_scale: LossScale) -> Result<usize> {
        let loss_scale = match loss_scale {
            LossScale::Value(value) => value,
            LossScale::At(address) => *(address as *const f32),
        };
        let control = self.control();
        let bad_index = control[Flag::BadIndex as usize];
        control.fill(0.0);
        (control[Flag::BadIndex as usize], control[Flag::COUNT]) = (bad_index, loss_scale);
        Ok(self.control.address())
    }

    fn compile(&mut self, plan: Plan) -> Result<Executable> {
        let is_shared = |stage: &Stage| match stage {
            Stage::Compute(passes) if self.threads.count() > 1 => {
                let ops = passes.iter().flat_map(|pass| &pass.ops);
                ops.map(|&index| plan.ops[index].work()).sum::<f64>() >= WORTH_THREADS
            }
            _ => false,
        };
        Ok(Executable { code: Box::new(Code(plan.stages.iter().map(is_shared).collect())), plan })
    }

    unsafe fn run(
        &mut self,
        executable: &Executable,
        bindings: &Bindings,
        transport: &mut dyn Transport,
    ) -> Result<Duration> {
        let (plan, Code(are_shared)) = (&executable.plan, executable.code()?);
        let (binder, mut in_collectives) = (self.binder(&plan.operands, bindings), Duration::ZERO);
        for (stage, &is_shared) in plan.stages.iter().zip(are_shared) {
            match stage {
                Stage::Compute(passes) => self.compute(plan, passes, binder, is_shared),
                Stage::Exchange(exchange) => {
                    let (message, started) =
                        (exchange.map(|slot| bindings.address(slot)), Instant::now());
                    super::exchange_in_main_memory(&message, transport)?;
                    in_collectives += started.elapsed();
                }
            }
        }
        self.overwrite(&plan.overwrites, bindings);
        Ok(in_collectives)
    }

    unsafe fn read(
        &mut self,
        sources: &[View],
        operands: &Operands,
        bindings: &Bindings,
    ) -> Result<Vec<f64>> {
        let (binder, mut values) = (self.binder(operands, bindings), Vec::new());
        let core = &self.threads.own().evaluator.core;
        for source in sources.iter().map(|source| binder.tensor(source)) {
            values.extend((0..source.len).map(|index| source.get(core, index)));
        }
        self.collect_flags();
        Ok(values)
    }

    fn kernels(&self) -> Kernels {
        Kernels::Cpu
    }

    unsafe fn checksum(&mut self, regions: &[std::ops::Range<usize>]) -> Result<u64> {
        let mut digest = xxhash_rust::xxh3::Xxh3Default::new();
        for region in regions.iter().filter(|region| !region.is_empty()) {
            digest.update(std::slice::from_raw_parts(region.start as *const u8, region.len()));
        }
        Ok(digest.digest())
    }

    fn take_bad_index(&mut self) -> bool {
        std::mem::take(&mut self.control()[Flag::BadIndex as usize]) != 0.0
    }

    unsafe fn copy_in(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        (address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok(())
    }

    unsafe fn copy_out(&mut self, address: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.as_mut_ptr().copy_from_nonoverlapping(address as *const u8, bytes.len());
        Ok(())
    }
}
