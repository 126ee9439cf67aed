//! The CPU backend.
//!
//! Every `unsafe fn` in here has the contract of [`Backend`]: the plan's views lie inside live
//! buffers, and raw pointers are valid for the counts that come with them.

// Kernels are unsafe from end to end, so a block around each load would mark nothing.
#![allow(unsafe_op_in_unsafe_fn)]
// Counted loops over fixed arrays unroll into registers, where iterators have spilled to the stack.
#![allow(clippy::needless_range_loop)]

mod bits;
mod cholesky;
mod convert;
mod decoding;
mod elementwise;
mod encoding;
mod fused;
mod gemm;
mod hadamard;
mod indexing;
mod kernels;
mod linear;
mod lookahead;
mod matmul;
mod memory;
mod orthonormalize;
mod pass;
mod powers;
mod profile;
mod random;
mod reduce;
mod registers;
mod scalar;
mod scales;
mod selection;
mod simd;
mod steps;
mod table;
mod tensor;
mod threads;
mod top_k;
mod update;
mod window;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::Arc;

pub use profile::{Profiler, thread_seconds};
pub use simd::Level;

use super::{Backend, Executable, Kernels, LossScale, Memory};
use crate::Result;
use crate::message::Message;
use crate::plan::{Bindings, Faults, Flag, Operands, Overwrite, Pass, Plan, Stage, View, waves};
use crate::transport::Transport;
use memory::{HostMemory, Workspace};
use pass::Task;
use tensor::Binder;
use threads::Threads;
use window::Window;

/// Waking other threads costs about as much as this many multiply-adds.
const WORTH_THREADS: f64 = 200_000.0;

/// For each stage of a plan, whether its work is shared between threads.
struct Code(Vec<bool>);

pub struct Cpu {
    threads: Threads,
    parts: Workspace,
    windows: Workspace,
    has_bad_index: bool,
    faults: Faults,
    profiler: Option<Arc<Profiler>>,
}

/// A bucket's status words, then its loss scale. No pass may run while they are borrowed.
unsafe fn control<'a>(address: usize) -> &'a mut [f32; Flag::COUNT + 1] {
    &mut *(address as *mut _)
}

unsafe fn binder<'a>(operands: &'a Operands, bindings: &'a Bindings) -> Binder<'a> {
    Binder { operands, bindings, loss_scale: control(bindings.control)[Flag::COUNT], window: None }
}

impl Cpu {
    pub fn new(threads: usize, level: Level) -> Result<Self> {
        let threads = Threads::new(threads, level);
        Ok(Self {
            threads,
            parts: Workspace::default(),
            windows: Workspace::default(),
            has_bad_index: false,
            faults: Faults::default(),
            profiler: None,
        })
    }

    pub fn with_profiler(self, profiler: Option<Arc<Profiler>>) -> Self {
        Self { profiler, ..self }
    }

    unsafe fn collect_flags(&mut self, bindings: &Bindings) {
        let raised = self.threads.take_raised();
        self.has_bad_index |= raised & Flag::BadIndex.bit() != 0;
        for (flag, word) in control(bindings.control)[..Flag::COUNT].iter_mut().enumerate() {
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
        let window = |pass| Window::of(pass, &plan.ops, &plan.operands);
        let task = |pass, window| Task::new(pass, &plan.ops, Binder { window, ..binder });
        if is_shared {
            for wave in waves(passes) {
                let windows = wave.iter().filter_map(|pass| window(pass));
                let mut next = self.windows.reserve::<f32>(windows.map(Window::space).sum());
                let mut place = |window: Window| {
                    let start = next;
                    next = next.add(window.space());
                    window.at(start)
                };
                let tasks = wave.into_iter().map(|pass| task(pass, window(pass).map(&mut place)));
                self.run_together(&tasks.collect::<Vec<_>>());
            }
        } else {
            // Program order keeps each tensor's passes together, and so the tensor in the cache.
            for pass in passes {
                let place = |window: Window| window.at(self.windows.reserve(window.space()));
                let task = task(pass, window(pass).map(place));
                self.run_alone(&task);
            }
        }
        self.collect_flags(binder.bindings);
    }

    unsafe fn overwrite(&mut self, overwrites: &[Overwrite], bindings: &Bindings) {
        let words = control(bindings.control)[..Flag::COUNT].iter().enumerate();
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

    unsafe fn begin(&mut self, address: usize, loss_scale: LossScale) -> Result<()> {
        let control = control(address);
        control.fill(0.0);
        control[Flag::COUNT] = match loss_scale {
            LossScale::Value(value) => value,
            LossScale::At(address) => *(address as *const f32),
        };
        Ok(())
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
        segment: usize,
    ) -> Result<()> {
        let (plan, Code(are_shared)) = (&executable.plan, executable.code()?);
        for stage in plan.segment(segment) {
            let Stage::Compute(passes) = &plan.stages[stage] else { continue };
            let binder = binder(&plan.operands, bindings);
            match self.profiler.clone() {
                None => self.compute(plan, passes, binder, are_shared[stage]),
                Some(profiler) => passes.iter().for_each(|pass| {
                    let run = || self.compute(plan, std::slice::from_ref(pass), binder, false);
                    profiler.time(plan, segment, pass, run);
                }),
            }
        }
        if plan.packing.is_final && segment == plan.exchange_count() {
            self.faults.note(control(bindings.control));
            self.overwrite(&plan.overwrites, bindings);
        }
        Ok(())
    }

    unsafe fn exchange(&mut self, message: &Message, transport: &mut dyn Transport) -> Result<()> {
        super::exchange_in_main_memory(message, transport)
    }

    unsafe fn read(
        &mut self,
        sources: &[View],
        operands: &Operands,
        bindings: &Bindings,
    ) -> Result<Vec<f64>> {
        let (binder, mut values) = (binder(operands, bindings), Vec::new());
        let core = &self.threads.own().evaluator.core;
        for source in sources.iter().map(|source| binder.tensor(source)) {
            values.extend((0..source.len).map(|index| source.get(core, index)));
        }
        self.collect_flags(bindings);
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

    fn take_bad_index(&mut self, _waits: bool) -> bool {
        std::mem::take(&mut self.has_bad_index)
    }

    fn take_faults(&mut self, _waits: bool) -> Faults {
        std::mem::take(&mut self.faults)
    }

    unsafe fn copy(&mut self, to: usize, from: usize, bytes: usize) -> Result<()> {
        (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes);
        Ok(())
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
