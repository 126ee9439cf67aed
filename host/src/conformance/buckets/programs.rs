//! Random programs over overlapping views, against the reference in plain program order.
//!
//! Values are small integers, so that every op is exact in any order of its terms.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::conformance::harness::{Dice, FLOATS, INDEXES, Tensor, Tree, Twin, cases_on_ranks, of};
use crate::message::Pattern;
use crate::plan::{Binary, Kind, Reduction, Stage, TableUse};
use crate::{DType, Operator};

/// Formulas are clamped to this, and sums are skipped beyond it.
const LARGEST: f64 = 30.0;

struct Program<'a> {
    twin: &'a mut Twin,
    dice: &'a mut Dice,
    /// The gradients' shape, which most ops share so that they can fuse.
    shape: [usize; 2],
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    /// The outputs, the state and the scratch.
    writable: Vec<Tensor>,
}

impl<'a> Program<'a> {
    fn new(twin: &'a mut Twin, dice: &'a mut Dice, shape: [usize; 2]) -> Self {
        twin.begin(dice.pick(&[None, None, Some(4.0)]));
        let dtype = if dice.one_in(3) { dice.pick(&FLOATS) } else { DType::F32 };
        let shapes = vec![&shape[..]; dice.size(1..=3)];
        let gradients = twin.gradients(dtype, &shapes, |_| dice.integer(5));
        let (inputs, outputs): (Vec<_>, Vec<_>) = gradients.into_iter().map(Into::into).unzip();
        let mut writable = outputs.clone();
        let kind = dice.pick(&[Kind::PerRankState, Kind::SharedState]);
        writable.push(twin.state(kind, DType::F32, &shape, |_| dice.integer(5)));
        writable.push(twin.scratch(dtype, &[twin.ranks.max(2) * shape[0] * shape[1] + 3]));
        Self { twin, dice, shape, inputs, outputs, writable }
    }

    fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            match self.dice.size(0..=20) {
                0 => {
                    let shape = self.any_shape();
                    let view = self.source(&shape, None);
                    self.twin.check(&view);
                }
                1..=4 => self.collective(),
                5 | 6 => self.one_ranks_op(),
                7..=9 => self.row_op(),
                20 => {
                    let shape = self.any_shape();
                    let target = self.target(&shape, Some(DType::F32));
                    self.twin.signs(&target, 7, self.dice.size(0..=99) as u32);
                }
                _ => {
                    let (target, tree) = self.assignment();
                    self.twin.assign(&target, tree);
                }
            }
        }
        // What is left in scratch shows only if it reaches memory that lasts.
        for scratch in self.writable.split_off(self.outputs.len() + 1) {
            let copy = self.twin.state(Kind::PerRankState, DType::F32, &scratch.shape, |_| 0.0);
            self.twin.assign(&copy, &scratch);
        }
    }

    fn any_shape(&mut self) -> Vec<usize> {
        let [n, m] = self.shape;
        let others = [vec![m, n], vec![n * m], vec![n / 2, m], vec![n, 1], vec![m], vec![]];
        if self.dice.one_in(3) { self.dice.pick(&others) } else { vec![n, m] }
    }

    /// A view of one of `wholes`, or of new scratch.
    fn view(&mut self, mut wholes: Vec<Tensor>, shape: &[usize], dtype: Option<DType>) -> Tensor {
        let (dice, len) = (&mut *self.dice, shape.iter().product::<usize>());
        wholes.retain(|whole| whole.len() >= len && dtype.is_none_or(|dtype| dtype == whole.dtype));
        if wholes.is_empty() || dice.one_in(8) {
            let any = if dice.one_in(3) { dice.pick(&DType::ALL) } else { DType::F32 };
            let scratch = self.twin.scratch(dtype.unwrap_or(any), shape);
            self.writable.push(scratch.clone());
            return scratch;
        }
        let whole = dice.pick(&wholes);
        let step = if 2 * len <= whole.len() && dice.one_in(4) { 2 } else { 1 };
        let start = if dice.one_in(2) { dice.size(0..=whole.len() - len * step) } else { 0 };
        let flat = whole.reshape(&[whole.len()]).slice(0, start, len, step);
        match *shape {
            [rows, columns] if dice.one_in(6) => flat.reshape(&[columns, rows]).transpose(),
            _ => flat.reshape(shape),
        }
    }

    fn target(&mut self, shape: &[usize], dtype: Option<DType>) -> Tensor {
        self.view(self.writable.clone(), shape, dtype)
    }

    fn source(&mut self, shape: &[usize], dtype: Option<DType>) -> Tensor {
        self.view([&self.inputs[..], &self.writable].concat(), shape, dtype)
    }

    fn elementwise(&mut self, shape: &[usize]) -> Tree {
        let (first, smaller) = (of(&self.source(shape, None)), self.dice.smaller(shape));
        let op = self.dice.pick(&[Binary::Add, Binary::Subtract, Binary::Max]);
        match self.dice.size(0..=3) {
            0 => first,
            1 => first.binary(op, self.dice.integer(3)),
            _ => first.binary(op, &self.source(&smaller, None)),
        }
    }

    fn assignment(&mut self) -> (Tensor, Tree) {
        let ([n, m], thin) = (self.shape, self.dice.size(1..=3));
        let (shape, tree) = match self.dice.size(0..=11) {
            0 | 1 => {
                let choices = [(vec![], None), (vec![n, 1], Some(1)), (vec![1, m], Some(0))];
                let (shape, axis) = self.dice.pick(&choices);
                let reduction = self.dice.pick(&[Reduction::Sum, Reduction::Max]);
                (shape, self.elementwise(&[n, m]).reduce(reduction, axis))
            }
            2..=4 => {
                let [n, k, m] = self.dice.pick(&[[n, m, thin], [thin, n, m], [n, thin, m]]);
                let product = self.elementwise(&[n, k]).matmul(self.elementwise(&[k, m]));
                let has_epilogue = self.dice.one_in(2);
                (
                    vec![n, m],
                    if has_epilogue { self.elementwise(&[n, m]) - product } else { product },
                )
            }
            // Rows of 4 and 16 have a factor of a half and a quarter, so these values stay whole.
            5 if matches!(m, 4 | 16) => (vec![n, m], (self.elementwise(&[n, m]) * 4.0).hadamard()),
            6 => {
                let (shape, len) = (self.any_shape(), self.dice.pick(&[1, thin + 1, m.min(20)]));
                let table = self.source(&[len], None);
                (shape.clone(), self.elementwise(&shape).table(TableUse::LookUp, &table))
            }
            _ => {
                let shape = self.any_shape();
                let tree = self.elementwise(&shape);
                (shape, tree)
            }
        };
        (self.target(&shape, None), self.clamped(tree))
    }

    fn clamped(&self, tree: Tree) -> Tree {
        match self.twin.largest_magnitude(&tree) > LARGEST {
            true => tree.binary(Binary::Min, 5.0).binary(Binary::Max, -5.0),
            false => tree,
        }
    }

    /// Ranks then schedule the same collectives differently, and have to repack them.
    fn one_ranks_op(&mut self) {
        let (rank, (target, tree)) = (self.dice.size(0..=self.twin.ranks - 1), self.assignment());
        self.twin.only_on(rank, |twin| twin.assign(&target, tree));
    }

    fn row_op(&mut self) {
        let ([n, m], index_dtype) = (self.shape, self.dice.pick(&INDEXES));
        let k = self.dice.size(1..=m.min(3));
        let (indices, source) =
            (self.twin.scratch(index_dtype, &[n, k]), self.elementwise(&[n, m]));
        let source = self.clamped(source);
        match self.dice.size(0..=3) {
            0 => {
                let values = self.target(&[n, k], None);
                self.twin.top_k(&values, &indices, source);
            }
            1 => {
                let count = self.twin.scratch(index_dtype, &[n, 1]);
                self.twin.compact(&indices, &count, source, 3.0.into());
            }
            2 => {
                let bytes = self.twin.scratch(DType::U8, &[n, (3 * m).div_ceil(8)]);
                self.twin.pack(&bytes, source, 3);
                let fields = self.target(&[n, m], None);
                return self.twin.unpack(&fields, &bytes, 3);
            }
            _ => {
                let values = self.target(&[n, k], None);
                self.twin.upload(&values, |_| self.dice.integer(5));
                self.twin.upload(&indices, |_| self.dice.size(0..=m) as f64 - 1.0);
            }
        }
        if self.dice.one_in(2) {
            let (target, source) = (self.target(&[n, k], None), self.source(&[n, m], None));
            self.twin.gather(&target, &source, &indices);
        } else {
            let (target, values) = (self.target(&[n, m], None), self.elementwise(&[n, k]));
            let add = self.dice.one_in(2) && self.is_small(&target);
            self.twin.scatter(&target, &indices, self.clamped(values), add);
        }
    }

    fn is_small(&self, tensor: &Tensor) -> bool {
        self.twin.largest_magnitude(&of(tensor)) <= LARGEST
    }

    fn collective(&mut self) {
        let (shape, ranks) = (self.any_shape(), self.twin.ranks);
        let per_rank = [&[ranks], &shape[..]].concat();
        let root = self.dice.size(0..=ranks - 1);
        let patterns = [
            Pattern::AllReduce(Operator::Sum),
            Pattern::AllReduce(Operator::Max),
            Pattern::Broadcast { root },
            Pattern::AllGather,
            Pattern::AllToAll,
        ];
        if self.dice.one_in(5) && self.outputs.iter().all(|output| self.is_small(output)) {
            return self.outputs.iter().for_each(|output| self.twin.sum_over_ranks(output));
        }
        match self.dice.pick(&patterns) {
            pattern @ (Pattern::AllGather | Pattern::AllToAll) => {
                let sent = if pattern == Pattern::AllGather { &shape } else { &per_rank };
                let source = self.source(sent, None);
                let target = self.target(&per_rank, Some(source.dtype));
                self.twin.collective(pattern, &target, &source);
            }
            pattern => {
                let target = self.target(&shape, None);
                let is_refused = target.dtype.is_fp8() && matches!(pattern, Pattern::AllReduce(_));
                if self.is_small(&target) && !is_refused {
                    self.twin.collective(pattern, &target, &target);
                }
            }
        }
    }
}

fn run_programs(ranks: usize, count: u64, shapes: &[[usize; 2]]) {
    let (fused, repacked) = (AtomicUsize::new(0), AtomicUsize::new(0));
    cases_on_ranks(ranks, count, |twin, dice| {
        let (shape, steps) = (dice.in_turn(shapes), dice.size(1..=24));
        Program::new(twin, dice, shape).run(steps);
        twin.finish();
        for plan in twin.rig.plans.iter().map(|task| task.plan()) {
            let fuses = |stage: &Stage| matches!(stage, Stage::Compute(passes) if passes.iter().any(|pass| pass.ops.len() > 1));
            fused.fetch_add(plan.stages.iter().any(fuses).into(), Ordering::Relaxed);
            repacked.fetch_add(plan.packing.one_by_one.into(), Ordering::Relaxed);
        }
    });
    assert!(fused.into_inner() > 0, "no program fused");
    assert_eq!(repacked.into_inner() > 0, ranks > 1, "only ranks that differ should repack");
}

const SMALL: [[usize; 2]; 5] = [[1, 1], [4, 4], [3, 5], [2, 19], [9, 2]];

#[test]
fn small_programs_on_one_rank() {
    run_programs(1, 600, &SMALL);
}

#[test]
fn small_programs_on_two_ranks() {
    run_programs(2, 200, &SMALL);
}

#[test]
fn small_programs_on_three_ranks() {
    run_programs(3, 100, &SMALL);
}

#[test]
fn programs_on_one_row_or_one_column() {
    run_programs(1, 200, &[[7, 1], [1, 7], [8, 1], [1, 8]]);
}

/// These have many strips in each pass, and enough work to be shared between threads.
#[test]
fn large_programs() {
    run_programs(1, 40, &[[70, 131], [96, 96], [9, 1030], [600, 16]]);
}
