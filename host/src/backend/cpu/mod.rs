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

use super::{Backend, LossScale, Memory};
use crate::Result;
use crate::plan::{Buffers, Flag, Kind, Message, Op, Pass, View};
use crate::transport::Transport;
use memory::{HostMemory, Workspace};
use pass::Task;
use tensor::Binder;
use threads::Threads;

/// Waking other threads costs about as much as this many multiply-adds.
const WORTH_THREADS: f64 = 200_000.0;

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

    fn binder<'a>(&mut self, buffers: &'a Buffers) -> Binder<'a> {
        Binder { buffers, loss_scale: self.control()[Flag::COUNT] }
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
            merges.extend((task.parts_len() > 0).then_some((task, next as usize)));
            next = next.add(task.parts_len());
        }
        self.threads.for_each(&chunks, |worker, &(task, chunk, parts)| {
            task.run_chunk(worker, chunk, parts as *mut f32)
        });
        self.threads
            .for_each(&merges, |worker, &(task, parts)| task.finish(worker, parts as *mut f32));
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

    unsafe fn compute(&mut self, ops: &[Op], passes: &[Pass], buffers: &Buffers) -> Result<()> {
        let binder = self.binder(buffers);
        let work = || {
            passes.iter().flat_map(|pass| &pass.ops).map(|&index| ops[index].work()).sum::<f64>()
        };
        if self.threads.count() == 1 || work() < WORTH_THREADS {
            // Program order keeps each tensor's passes together, and so the tensor in the cache.
            passes.iter().for_each(|pass| self.run_alone(&Task::new(pass, ops, binder)));
        } else {
            let mut passes: Vec<&Pass> = passes.iter().collect();
            passes.sort_by_key(|pass| pass.wave);
            for wave in passes.chunk_by(|a, b| a.wave == b.wave) {
                self.run_together(
                    &wave.iter().map(|pass| Task::new(pass, ops, binder)).collect::<Vec<_>>(),
                );
            }
        }
        self.collect_flags();
        Ok(())
    }

    unsafe fn exchange(&mut self, message: &Message, transport: &mut dyn Transport) -> Result<()> {
        super::exchange_in_main_memory(message, transport)
    }

    unsafe fn read(
        &mut self,
        sources: &[View],
        buffers: &Buffers,
        values: &mut Vec<f64>,
    ) -> Result<()> {
        let binder = self.binder(buffers);
        let core = &self.threads.own().evaluator.core;
        for source in sources.iter().map(|source| binder.tensor(source)) {
            values.extend((0..source.len).map(|index| source.get(core, index)));
        }
        self.collect_flags();
        Ok(())
    }

    unsafe fn settle(&mut self, buffers: &Buffers) -> Result<()> {
        let control = *self.control();
        let raised = |flag: Flag| control[flag as usize] != 0.0;
        let overflowed = raised(Flag::Overflow) || raised(Flag::AnyOverflow);
        let is_void = overflowed || raised(Flag::BadInput) || raised(Flag::AnyBadInput);
        for buffer in buffers.ids().map(|id| &buffers[id]).filter(|buffer| buffer.dtype.is_float())
        {
            // All bits set is a NaN in each float dtype.
            let byte = match buffer.kind {
                Kind::Output { .. } if is_void => 0xff,
                Kind::SharedState if buffer.written && overflowed => 0,
                Kind::PerRankState
                    if buffer.written && (overflowed || raised(Flag::LocalOverflow)) =>
                {
                    0
                }
                _ => continue,
            };
            if let Some(address) = buffer.address {
                (address as *mut u8).write_bytes(byte, buffer.bytes());
            }
        }
        Ok(())
    }

    unsafe fn checksum(&mut self, regions: &[std::ops::Range<usize>], _: &Buffers) -> Result<u64> {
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
