//! One rank of a backend, beside the reference for all ranks.

mod ops;

use super::reference::{Reference, Store, narrow};
use super::rig::Rig;
use super::{Tensor, Tree};
use crate::DType;
use crate::executor::Task;
use crate::plan::{Buffer, Kind, View};

pub struct Twin {
    pub rig: Rig,
    pub rank: usize,
    pub ranks: usize,
    /// This case may have a pass that is too long for a generated kernel, and so is interpreted.
    pub may_be_too_long: bool,
    references: Vec<Reference>,
    /// Each store as a whole, with its address if it outlives the bucket.
    wholes: Vec<(Tensor, Option<usize>)>,
    loss_scale: Option<f32>,
    only_rank: Option<usize>,
}

impl Twin {
    pub(super) fn new(rig: Rig) -> Self {
        let (rank, ranks) = (rig.lane.transport.rank, rig.lane.transport.world_size);
        let (references, wholes) = (Vec::new(), Vec::new());
        Self {
            rig,
            rank,
            ranks,
            may_be_too_long: false,
            references,
            wholes,
            loss_scale: None,
            only_rank: None,
        }
    }

    /// Starts a new bucket. The reference is exact for a scale that is a power of two.
    pub fn begin(&mut self, loss_scale: Option<f32>) {
        self.rig.begin(loss_scale.unwrap_or(1.0));
        self.references = vec![Reference::default(); self.ranks];
        self.wholes.clear();
        self.loss_scale = loss_scale;
    }

    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        let view = self.rig.recorder.scratch(dtype, shape).unwrap();
        self.add(view, shape, 1.0, None)
    }

    /// `value(rank)` gives the elements, here and in the other methods that take it.
    pub fn state(
        &mut self,
        kind: Kind,
        dtype: DType,
        shape: &[usize],
        value: impl FnMut(usize) -> f64,
    ) -> Tensor {
        let len = shape.iter().product();
        let values = self.for_each_rank(len, value);
        let address = self.rig.allocate(dtype, values[self.rank].clone());
        let id = self.rig.recorder.attach(Buffer::new(kind, dtype, len).at(address));
        let state = self.add(View::contiguous(id, 0, shape), shape, 1.0, Some(address));
        self.model(|reference, rank| reference.store(&state, &values[rank]));
        state
    }

    /// A bucket's inputs and outputs. The values are in true units, and get the loss scale.
    pub fn gradients(
        &mut self,
        dtype: DType,
        shapes: &[&[usize]],
        value: impl FnMut(usize) -> f64,
    ) -> Vec<[Tensor; 2]> {
        let scale = f64::from(self.loss_scale.unwrap_or(1.0));
        let total = shapes.iter().map(|shape| shape.iter().product::<usize>()).sum();
        let values = self.for_each_rank(total, value);
        let scaled = values[self.rank].iter().map(|value| value * scale).collect();
        let (bucket, mut start) = (self.rig.allocate(dtype, scaled), 0);
        let gradient = |shape: &&[usize]| {
            let address = bucket + start * dtype.size();
            let views =
                self.rig.recorder.gradient(address, dtype, shape, self.loss_scale.is_some());
            let input = self.add(views.input, shape, scale, None);
            let output = self.add(views.output, shape, scale, Some(address));
            let seen = |&x: &f64| if narrow(dtype, x * scale).is_finite() { x } else { 0.0 };
            self.model(|reference, rank| {
                let values = &values[rank][start..][..input.len()];
                reference.store(&input, &values.iter().map(seen).collect::<Vec<_>>());
            });
            start += input.len();
            [input, output]
        };
        shapes.iter().map(gradient).collect()
    }

    /// The ops in `record` are one rank's alone.
    pub fn only_on(&mut self, rank: usize, record: impl FnOnce(&mut Self)) {
        self.only_rank = Some(rank);
        record(self);
        self.only_rank = None;
    }

    /// What the reference makes of a formula on this rank.
    pub fn expected(&self, tree: impl Into<Tree>) -> Vec<f64> {
        self.references[self.rank].evaluate(&tree.into(), DType::F32).values
    }

    /// Over all ranks, so that they all take the same decisions from it.
    pub fn largest_magnitude(&self, tree: &Tree) -> f64 {
        let values = self.references.iter().flat_map(|all| all.evaluate(tree, DType::F32).values);
        values.fold(0.0, |largest, value| value.abs().max(largest))
    }

    pub fn read(&mut self, source: &Tensor) -> Vec<f64> {
        self.rig.read(&source.view).unwrap()
    }

    /// The memory under a whole output or state.
    pub fn contents(&mut self, whole: &Tensor) -> Vec<f64> {
        self.rig.contents(self.wholes[whole.store].1.unwrap(), whole.dtype, whole.len())
    }

    #[track_caller]
    pub fn check(&mut self, tensor: &Tensor) {
        let found = self.read(tensor);
        compare(tensor, &found, &self.expected(tensor), |_| 0.0);
    }

    /// Element i may be off by `bounds[i]`. The reference goes on from what was found.
    #[track_caller]
    pub fn check_within(&mut self, tensor: &Tensor, bounds: &[f64]) {
        let expected = self.expected(tensor);
        compare(tensor, &self.adopt(tensor), &expected, |at| bounds[at]);
    }

    /// Reads a result that the reference doesn't model, and makes it the reference's.
    pub fn adopt(&mut self, tensor: &Tensor) -> Vec<f64> {
        let found = self.read(tensor);
        self.references[self.rank].store(tensor, &found);
        found
    }

    /// Checks every store from end to end, which also finds writes outside a view.
    #[track_caller]
    pub fn check_all(&mut self) {
        for (whole, _) in self.wholes.clone() {
            self.check(&whole);
        }
    }

    /// Ends the bucket, and checks its memory and the state.
    #[track_caller]
    pub fn finish(&mut self) -> &Task {
        self.rig.run(true).unwrap();
        for (whole, _) in self.wholes.clone().iter().filter(|(_, address)| address.is_some()) {
            let Store { values, scale } = &self.references[self.rank].0[whole.store];
            let expected: Vec<f64> = values.iter().map(|value| value * scale).collect();
            compare(whole, &self.contents(whole), &expected, |_| 0.0);
        }
        self.rig.plans.last().unwrap()
    }

    fn add(&mut self, view: View, shape: &[usize], scale: f64, address: Option<usize>) -> Tensor {
        let (len, store) = (shape.iter().product(), self.wholes.len());
        for reference in &mut self.references {
            reference.0.push(Store { values: vec![0.0; len], scale });
        }
        let dtype = self.rig.recorder.buffers.dtype(&view);
        let whole = Tensor { view, dtype, shape: shape.into(), offsets: (0..len).collect(), store };
        self.wholes.push((whole.clone(), address));
        whole
    }

    fn for_each_rank(&self, len: usize, mut value: impl FnMut(usize) -> f64) -> Vec<Vec<f64>> {
        (0..self.ranks).map(|rank| (0..len).map(|_| value(rank)).collect()).collect()
    }

    fn model(&mut self, mut apply: impl FnMut(&mut Reference, usize)) {
        for (rank, reference) in self.references.iter_mut().enumerate() {
            if self.only_rank.is_none_or(|only| only == rank) {
                apply(reference, rank);
            }
        }
    }
}

#[track_caller]
fn compare(tensor: &Tensor, found: &[f64], expected: &[f64], bound: impl Fn(usize) -> f64) {
    assert_eq!(found.len(), expected.len());
    for (at, (&found, &expected)) in found.iter().zip(expected).enumerate() {
        let is_same = found == expected || (found.is_nan() && expected.is_nan());
        assert!(
            is_same || (found - expected).abs() <= bound(at),
            "element {at} of {} {:?} is {found:e}, not within {:e} of {expected:e}",
            tensor.dtype,
            tensor.view,
            bound(at),
        );
    }
}
