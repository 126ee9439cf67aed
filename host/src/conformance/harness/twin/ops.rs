//! Each op, recorded for the backend and applied to the reference.

use super::Twin;
use crate::conformance::harness::{Tensor, Tree, reference};
use crate::message::Pattern;
use crate::plan::{Distribution, Recorder, Reduction};
use crate::{DType, Operator, Result, random};

impl Twin {
    pub fn upload(&mut self, target: &Tensor, value: impl FnMut(usize) -> f64) {
        let values = self.for_each_rank(target.len(), value);
        let own = values[self.rank].clone();
        self.record(|recorder| recorder.upload(target.view.clone(), own));
        self.model(|reference, rank| reference.store(target, &values[rank]));
    }

    /// New scratch with the same values on all ranks.
    pub fn constant(&mut self, dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
        let (tensor, mut values) = (self.scratch(dtype, shape), values.iter().cycle());
        self.upload(&tensor, |_| *values.next().unwrap());
        tensor
    }

    pub fn assign(&mut self, target: &Tensor, source: impl Into<Tree>) {
        let source = source.into();
        self.record(|recorder| recorder.assign(target.view.clone(), source.formula()));
        self.model(|reference, _| {
            let values = reference.evaluate(&source, target.dtype).broadcast(&target.shape);
            reference.store(target, &values);
        });
    }

    pub fn evaluate(&mut self, source: Tree) -> Tensor {
        let view = self.rig.recorder.evaluate(source.formula()).unwrap();
        let arrays: Vec<_> =
            self.references.iter().map(|all| all.evaluate(&source, DType::F32)).collect();
        assert_eq!(view.shape()[..], arrays[0].shape);
        let target = self.add(view, &arrays[0].shape, 1.0, None);
        self.model(|reference, rank| reference.store(&target, &arrays[rank].values));
        target
    }

    pub fn dither(&mut self, target: &Tensor, stream: u64, position: u32) {
        let value = |at| random::dither(stream, position.wrapping_add(at));
        self.draw(target, Distribution::Dither { position }, stream, value);
    }

    pub fn signs(&mut self, target: &Tensor, stream: u64, position: u32) {
        let value = |at| random::sign(stream, position.wrapping_add(at));
        self.draw(target, Distribution::Signs { position }, stream, value);
    }

    fn draw(
        &mut self,
        target: &Tensor,
        distribution: Distribution,
        stream: u64,
        value: impl Fn(u32) -> f32,
    ) {
        self.record(|recorder| recorder.random(target.view.clone(), distribution, stream));
        let values = Vec::from_iter((0..target.len()).map(|at| value(at as u32).into()));
        self.model(|reference, _| reference.store(target, &values));
    }

    pub fn compact(&mut self, indices: &Tensor, count: &Tensor, source: Tree, threshold: Tree) {
        let views = (indices.view.clone(), count.view.clone());
        self.record(|recorder| {
            recorder.compact(views.0, views.1, source.formula(), threshold.formula())
        });
        self.model(|reference, _| {
            let source = reference.evaluate(&source, DType::F32);
            let thresholds = reference.evaluate(&threshold, DType::F32).broadcast(&count.shape);
            let (mut kept, mut counts) = (Vec::new(), Vec::new());
            for (row, threshold) in rows(&source.values, &source.shape).zip(thresholds) {
                let found = reference::at_least(row, threshold);
                counts.push(found.len() as f64);
                let padded = found.into_iter().map(|at| at as f64).chain(std::iter::repeat(-1.0));
                kept.extend(padded.take(row_length(&indices.shape)));
            }
            reference.store(indices, &kept);
            reference.store(count, &counts);
        });
    }

    pub fn top_k(&mut self, values: &Tensor, indices: &Tensor, source: Tree) {
        let views = (values.view.clone(), indices.view.clone());
        self.record(|recorder| recorder.top_k(views.0, views.1, source.formula()));
        self.model(|reference, _| {
            let source = reference.evaluate(&source, DType::F32);
            let (largest, places): (Vec<_>, Vec<_>) = rows(&source.values, &source.shape)
                .flat_map(|row| {
                    let places = reference::top_k(row, row_length(&indices.shape));
                    places.into_iter().map(|at| (row[at], at as f64))
                })
                .unzip();
            reference.store(values, &largest);
            reference.store(indices, &places);
        });
    }

    pub fn gather(&mut self, target: &Tensor, source: &Tensor, indices: &Tensor) {
        self.record(|recorder| {
            recorder.gather(target.view.clone(), source.view.clone(), indices.view.clone())
        });
        self.model(|reference, _| {
            let values = reference.load(source);
            let elements = elements(&reference.load(indices), indices, source);
            let gathered = elements.into_iter().map(|at| at.map_or(0.0, |at| values[at]));
            reference.store(target, &gathered.collect::<Vec<_>>());
        });
    }

    pub fn scatter(&mut self, target: &Tensor, indices: &Tensor, values: Tree, add: bool) {
        let views = (target.view.clone(), indices.view.clone());
        self.record(|recorder| recorder.scatter(views.0, views.1, values.formula(), add));
        let sum_dtype = if target.dtype.is_index() { target.dtype } else { DType::F32 };
        self.model(|reference, _| {
            let values = reference.evaluate(&values, target.dtype).broadcast(&indices.shape);
            let mut result = reference.load(target);
            let elements = elements(&reference.load(indices), indices, target);
            for (at, value) in elements.into_iter().zip(values) {
                let Some(at) = at else { continue };
                result[at] =
                    if add { reference::narrow(sum_dtype, result[at] + value) } else { value };
            }
            reference.store(target, &result);
        });
    }

    pub fn pack(&mut self, target: &Tensor, source: Tree, bits: usize) {
        self.record(|recorder| recorder.pack(target.view.clone(), source.formula(), bits as u32));
        self.model(|reference, _| {
            let source = reference.evaluate(&source, DType::F32);
            let bytes =
                rows(&source.values, &source.shape).flat_map(|row| reference::pack(row, bits));
            reference.store(target, &bytes.collect::<Vec<_>>());
        });
    }

    pub fn unpack(&mut self, target: &Tensor, source: &Tensor, bits: usize) {
        let views = (target.view.clone(), source.view.clone());
        self.record(|recorder| recorder.unpack(views.0, views.1, bits as u32));
        self.model(|reference, _| {
            let (bytes, count) = (reference.load(source), row_length(&target.shape));
            let fields =
                rows(&bytes, &source.shape).flat_map(|row| reference::unpack(row, count, bits));
            reference.store(target, &fields.collect::<Vec<_>>());
        });
    }

    pub fn sum_over_ranks(&mut self, target: &Tensor) {
        self.collective(Pattern::AllReduce(Operator::Sum), target, target);
    }

    pub fn collective(&mut self, pattern: Pattern, target: &Tensor, source: &Tensor) {
        let (views, ranks) = ((target.view.clone(), source.view.clone()), self.ranks);
        self.record(|recorder| recorder.collective(pattern, views.0, views.1, ranks));
        let sent: Vec<_> = self.references.iter().map(|all| all.load(source)).collect();
        let combine = |operator, at: usize| {
            let terms = sent.iter().map(|values| values[at]);
            match (operator, target.dtype) {
                (Operator::Max, _) => reference::fold(Reduction::Max, terms),
                (_, DType::I8) => (terms.sum::<f64>() as i64 as i8).into(),
                (_, DType::U8) => (terms.sum::<f64>() as i64 as u8).into(),
                (_, DType::I32 | DType::I64) => terms.sum(),
                _ => terms.map(|term| term as f32).sum::<f32>().into(),
            }
        };
        let part = source.len() / ranks;
        self.model(|reference, rank| {
            let received = match pattern {
                Pattern::AllReduce(operator) => {
                    (0..source.len()).map(|at| combine(operator, at)).collect()
                }
                Pattern::AllGather => sent.concat(),
                Pattern::AllToAll => {
                    sent.iter().flat_map(|values| &values[rank * part..][..part]).copied().collect()
                }
                Pattern::Broadcast { root } => sent[root].clone(),
            };
            reference.store(target, &received);
        });
    }

    fn record(&mut self, op: impl FnOnce(&mut Recorder) -> Result<()>) {
        if self.only_rank.is_none_or(|only| only == self.rank) {
            op(&mut self.rig.recorder).unwrap();
        }
    }
}

fn row_length(shape: &[usize]) -> usize {
    shape[shape.len() - 1]
}

/// Unlike `chunks`, this copes with rows of no elements.
fn rows<'a>(values: &'a [f64], shape: &[usize]) -> impl Iterator<Item = &'a [f64]> + use<'a> {
    let (length, count) = (row_length(shape), shape[..shape.len() - 1].iter().product());
    (0..count).map(move |row| &values[row * length..][..length])
}

/// The element of `tensor` that each index names, if it is in range.
fn elements(values: &[f64], indices: &Tensor, tensor: &Tensor) -> Vec<Option<usize>> {
    let (per_row, length) = (row_length(&indices.shape), row_length(&tensor.shape));
    let element = |(at, &index): (usize, &f64)| {
        (0.0..length as f64).contains(&index).then(|| at / per_row * length + index as usize)
    };
    values.iter().enumerate().map(element).collect()
}
