//! Runs a pass: in chunks, which threads share out, and within a chunk in strips, on which
//! the pass's ops take turns while the strip is in the cache.
//!
//! Chunks depend only on the pass, so the number of threads never changes a result.

use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use super::bits::GROUP;
use super::elementwise::{Evaluator, Program};
use super::indexing::Indexing;
use super::kernels::{Kernel, last_axis};
use super::lookahead::Streams;
use super::matmul::Panels;
use super::memory::Workspace;
use super::orthonormalize::orthonormalize;
use super::selection::Selector;
use super::simd::{Level, fence};
use super::tensor::{Binder, Core};
use super::top_k::TopK;
use crate::plan::{Each, Op, Pass, Walk};

/// Elements in a chunk: enough that setting one up and merging its part cost next to nothing.
pub const CHUNK: usize = 1 << 19;
/// Elements in a strip, at least. That is a few pages for each of a kernel's streams, and several
/// tensors' strips still fit in L2.
const STRIP: usize = 16384;
/// Elements in a strip of a pass that looks ahead, and so needs no long streams. Two tensors'
/// strips fit in L1.
pub const SHORT_STRIP: usize = 4096;
/// Elements in a strip of a pass that only adds tensors. Those are streams enough, and all stay busy
/// if the ops take short turns.
const STRIP_OF_SUMS: usize = 2048;

/// What a strip must be a multiple of.
pub fn granule(Walk { row, height, .. }: Walk, has_fields: bool) -> usize {
    let has_whole_groups = height > 1 && (height * row).is_multiple_of(GROUP);
    height * row * if has_fields && !has_whole_groups { GROUP } else { 1 }
}

/// One thread's state.
pub struct Worker {
    pub evaluator: Evaluator,
    panels: Vec<Panels>,
    /// The task whose operands the panels hold.
    last_task: Option<u64>,
    selector: Selector,
    top_k: TopK,
    columns: Workspace,
}

impl Worker {
    pub fn new(level: Level) -> Self {
        Self {
            evaluator: Evaluator::new(Core::new(level)),
            panels: Vec::new(),
            last_task: None,
            selector: Selector::default(),
            top_k: TopK::default(),
            columns: Workspace::default(),
        }
    }
}

/// One kernel's part in a pass.
struct Turn {
    kernel: Kernel,
    /// The offset of its part within a chunk's parts.
    part: usize,
    /// How many of the walk's elements there are for each of its own.
    span: usize,
}

/// A pass bound to memory.
pub struct Task<'a> {
    serial: u64,
    binder: Binder<'a>,
    turns: SmallVec<[Turn; 2]>,
    /// An op that can't go strip by strip, and so runs after the others.
    whole: Option<&'a Op>,
    /// What to ask for a strip ahead, and how many loops share the asking.
    lookahead: Option<(Streams, usize)>,
    len: usize,
    strip: usize,
    chunk: usize,
    parts_per_chunk: usize,
}

impl<'a> Task<'a> {
    pub fn new(pass: &Pass, ops: &'a [Op], binder: Binder<'a>) -> Self {
        static TASKS: AtomicU64 = AtomicU64::new(0);
        let mut task = Self {
            serial: TASKS.fetch_add(1, Ordering::Relaxed),
            binder,
            turns: SmallVec::new(),
            whole: None,
            lookahead: None,
            len: 0,
            strip: 1,
            chunk: 1,
            parts_per_chunk: 0,
        };
        let walk = pass.walk.unwrap_or(Walk { len: 0, row: 1, height: 1 });
        let (len, mut rows, mut has_fields) = (walk.len, 1, false);
        for (position, op) in pass.ops.iter().map(|&index| &ops[index]).enumerate() {
            let is_last = position + 1 == pass.ops.len();
            let Some(kernel) = Kernel::new(op, binder, is_last) else {
                task.whole = Some(op);
                continue;
            };
            match &kernel {
                Kernel::Matmul(matmul) => rows = rows.max(matmul.strip_rows()),
                Kernel::Pack(..) | Kernel::Unpack(..) => has_fields = true,
                _ => {}
            }
            let (kernel, span) = match walk.each(op) {
                Each::Element => (task.join(kernel, is_last), 1),
                Each::Row => (kernel, walk.row),
                Each::Column => (kernel, walk.height),
            };
            let part = task.parts_per_chunk;
            task.parts_per_chunk += kernel.part_len();
            task.turns.push(Turn { kernel, part, span });
        }
        let granule = rows * granule(walk, has_fields);
        // What comes before such an assignment reads little memory, and leaves none of its target cached.
        let only_unpacks = task.whole.is_none()
            && task
                .turns
                .iter()
                .rev()
                .skip(1)
                .all(|turn| matches!(turn.kernel, Kernel::Unpack(..)));
        if let [.., Turn { kernel: Kernel::Assign(target, source), .. }] = &mut task.turns[..]
            && only_unpacks
        {
            source.bypass_cache_for(target);
        } else if len > SHORT_STRIP && granule <= STRIP {
            task.look_ahead(pass, ops, walk);
        }
        task.fuse_dither(pass, ops);
        task.fuse_first_copy();
        task.strip = match &task.turns[..] {
            [] => return task,
            _ if let Some(window) = binder.window => window.strip,
            _ if task.lookahead.is_some() => SHORT_STRIP.next_multiple_of(granule),
            [_, _, ..]
                if task.turns.iter().all(|turn| matches!(turn.kernel, Kernel::Linear(_))) =>
            {
                STRIP_OF_SUMS
            }
            [only] => match only.kernel {
                Kernel::Assign(..) | Kernel::Linear(_) | Kernel::Zero(_) => CHUNK,
                Kernel::ProductThenSum(_) => CHUNK.next_multiple_of(granule),
                _ => STRIP.next_multiple_of(granule),
            },
            _ => STRIP.next_multiple_of(granule),
        };
        task.len = len;
        task.chunk = CHUNK.max(32 * task.parts_per_chunk).next_multiple_of(task.strip);
        task
    }

    /// For several ops with a formula or a reduction among them. Products, sums and lone ops have
    /// loops that keep memory busy by themselves.
    fn look_ahead(&mut self, pass: &Pass, ops: &[Op], Walk { len, row, height }: Walk) {
        let count_loops = |turns: &[Turn]| -> Option<usize> {
            turns.iter().map(|turn| Some(turn.kernel.loops()? / turn.span)).sum()
        };
        let is_alone = self.turns.iter().filter(|turn| turn.span == 1).count() < 2;
        if is_alone || matches!(count_loops(&self.turns), None | Some(0)) {
            return;
        }
        let (mut streams, binder) = (Streams::default(), self.binder);
        // Every op has a turn but the last, which may run whole.
        for (op, turn) in pass.ops.iter().map(|&index| &ops[index]).zip(&mut self.turns) {
            // A sum's own loop is made for long streams from memory, and asks for nothing ahead.
            if let (Kernel::Linear(_), Op::Assign { target, source }) = (&turn.kernel, op) {
                turn.kernel = Kernel::assign(binder.tensor(target), source, binder, false);
            }
            if !matches!(turn.kernel, Kernel::Zero(_)) {
                op.visit(|view, access| {
                    let is_in_memory = binder.operands[view].transient.is_none();
                    if access.streamed && view.len() == len && is_in_memory {
                        streams.add(&binder.tensor(view), (height > 1).then_some(row));
                    }
                });
            }
        }
        self.lookahead = count_loops(&self.turns).map(|loops| (streams, loops));
    }

    /// A dither that only the next op loads is drawn in that op's loop.
    fn fuse_dither(&mut self, pass: &Pass, ops: &[Op]) {
        let members = || pass.ops.iter().map(|&index| &ops[index]);
        let is_drawn = |(at, op): (usize, &Op)| match op {
            Op::Random { target, .. } => Some((at, self.binder.operands[target].transient?)),
            _ => None,
        };
        let Some((at, number)) = members().enumerate().find_map(is_drawn) else { return };
        let mut uses = 0;
        members().for_each(|op| {
            op.visit(|view, _| {
                uses += usize::from(self.binder.operands[view].transient == Some(number))
            })
        });
        // In a pass with transient tensors, every op has a turn.
        if let [Turn { kernel: Kernel::Random(random), .. }, next, ..] = &mut self.turns[at..]
            && uses == 2
            && next.kernel.take_dither(random)
        {
            self.turns.remove(at);
        }
    }

    fn fuse_first_copy(&mut self) {
        let [
            Turn { kernel: Kernel::Assign(copy, program), .. },
            Turn { kernel: Kernel::Reduce(reduce), .. },
            ..,
        ] = &self.turns[..]
        else {
            return;
        };
        let fits = |source| copy.is_transient() && reduce.can_follow_copy(copy, source);
        if program.as_tensor().is_some_and(fits)
            && let (
                Kernel::Assign(copy, program),
                Turn { kernel: Kernel::Reduce(reduce), part, span },
            ) = (self.turns.remove(0).kernel, self.turns.remove(0))
        {
            let kernel = Kernel::CopyThenSums(Box::new((copy, program, reduce)));
            self.turns.insert(0, Turn { kernel, part, span });
        }
    }

    /// Makes one kernel of `next` and the one before it, where there is a loop for both.
    fn join(&mut self, next: Kernel, is_last: bool) -> Kernel {
        let sum = match (self.turns.last().map(|turn| &turn.kernel), &next) {
            (Some(Kernel::Linear(linear)), Kernel::Matmul(matmul)) => {
                linear.as_plain_sum().filter(|sum| matmul.can_follow(sum))
            }
            // The product goes around the cache, which would cost an op that reads it next.
            (Some(Kernel::Matmul(matmul)), Kernel::Linear(linear)) if is_last => {
                linear.as_plain_sum().filter(|sum| matmul.can_precede(sum))
            }
            _ => None,
        };
        let Some(sum) = sum else { return next };
        match (self.turns.pop().map(|turn| turn.kernel), next) {
            (_, Kernel::Matmul(matmul)) => Kernel::SumThenProduct(Box::new((sum, matmul))),
            (Some(Kernel::Matmul(matmul)), _) => Kernel::ProductThenSum(Box::new((matmul, sum))),
            _ => unreachable!("a sum is only found beside a product"),
        }
    }

    pub fn chunks(&self) -> usize {
        self.len.div_ceil(self.chunk)
    }

    /// How many f32 of working space its chunks' parts need in all.
    pub fn parts_len(&self) -> usize {
        self.chunks() * self.parts_per_chunk
    }

    pub unsafe fn run_chunk(&self, worker: &mut Worker, chunk: usize, parts: *mut f32) {
        if worker.panels.len() < self.turns.len() {
            worker.panels.resize_with(self.turns.len(), Panels::default);
        }
        if worker.last_task.replace(self.serial) != Some(self.serial) {
            worker.panels.iter_mut().for_each(Panels::forget);
        }
        let (start, end) = (chunk * self.chunk, self.len.min((chunk + 1) * self.chunk));
        for strip in (start..end).step_by(self.strip) {
            let strip_end = end.min(strip + self.strip);
            if let Some((streams, loops)) = &self.lookahead {
                let next = strip_end..self.len.min(strip_end + self.strip);
                worker.evaluator.lookahead.aim(streams, next, *loops);
            }
            for (Turn { kernel, part, span }, panels) in self.turns.iter().zip(&mut worker.panels) {
                let part = parts.add(chunk * self.parts_per_chunk + part);
                let own =
                    if *span == 1 { strip..strip_end } else { strip / span..strip_end / span };
                kernel.strip(&mut worker.evaluator, panels, own, part, strip == start);
            }
        }
        worker.evaluator.lookahead.stop();
        fence();
    }

    pub fn needs_finish(&self) -> bool {
        self.parts_per_chunk > 0 || self.whole.is_some()
    }

    /// Does what is left once every chunk has run.
    pub unsafe fn finish(&self, worker: &mut Worker, parts: *mut f32) {
        for Turn { kernel, part, .. } in self.turns.iter().filter(|turn| turn.kernel.part_len() > 0)
        {
            let parts =
                (0..self.chunks()).map(|chunk| parts.add(chunk * self.parts_per_chunk + part));
            match kernel {
                Kernel::Reduce(reduce) => {
                    reduce.finish(&worker.evaluator, parts.map(|part| *part.cast()))
                }
                Kernel::Matmul(matmul) => matmul.finish(&mut worker.evaluator, parts),
                _ => {}
            }
        }
        if let Some(op) = self.whole {
            run_whole(op, self.binder, worker);
        }
    }
}

unsafe fn run_whole(op: &Op, binder: Binder, worker: &mut Worker) {
    let Worker { evaluator, selector, top_k, columns, .. } = worker;
    let tensor = |view| binder.tensor(view);
    let program = |expr| Program::new(expr, binder);
    let indexing = |indices, of| Indexing {
        indices: tensor(indices),
        per_row: last_axis(indices),
        row_length: last_axis(of),
    };
    match op {
        Op::Orthonormalize { target, epsilon } => {
            let mut transposed = target.clone();
            transposed.transpose();
            let shape = [last_axis(&transposed), last_axis(target)];
            let views = [&tensor(target), &tensor(&transposed)];
            orthonormalize(&evaluator.core, columns, views, shape, binder.number(*epsilon));
        }
        Op::Compact { indices, count, source, threshold } => {
            selector.compact(
                evaluator,
                [&tensor(indices), &tensor(count)],
                &program(source),
                &program(threshold),
            );
        }
        Op::TopK { values, indices, source } => {
            top_k.run(
                evaluator,
                [&tensor(values), &tensor(indices)],
                &program(source),
                last_axis(indices),
            );
        }
        Op::Gather { target, source, indices } => {
            indexing(indices, source).gather(evaluator, &tensor(target), &tensor(source));
        }
        Op::Scatter { target, indices, values, add } => {
            let bound = tensor(target);
            indexing(indices, target).scatter(
                evaluator,
                &bound,
                &program(values).for_target(&bound),
                *add,
            );
        }
        Op::Upload { target, values } => {
            let (target, values) = (tensor(target), values.clone());
            for (index, &value) in binder.bindings.arguments.numbers[values].iter().enumerate() {
                target.set(&evaluator.core, index, value);
            }
        }
        _ => {}
    }
}
