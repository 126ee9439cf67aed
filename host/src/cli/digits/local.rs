//! Lets rank 0 measure a step against the exact mean, with no extra collective.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Parameter;
use crate::cli::gauge::Gauge;

/// Every rank's gradient before it is reduced, for rank 0 to find the exact mean.
///
/// A rank leaves its gradient here before it reduces it, so all have done so when rank 0 ends the
/// step. The others may then start the next step, and so steps take turns on two copies.
pub struct LocalGradients {
    by_turn: [Vec<Mutex<Vec<f32>>>; 2],
    spans: Vec<Range<usize>>,
}

impl LocalGradients {
    pub fn new(parameters: &[Parameter], ranks: usize) -> Self {
        let mut length = 0;
        let span = |parameter: &Parameter| {
            length += parameter.numel();
            length - parameter.numel()..length
        };
        let spans = parameters.iter().map(span).collect();
        let copies = || (0..ranks).map(|_| Mutex::new(vec![0.0; length])).collect();
        Self { by_turn: [copies(), copies()], spans }
    }

    pub fn leave(&self, step: u64, rank: usize, gradient: &[f32]) {
        lock(&self.by_turn[step as usize % 2][rank]).copy_from_slice(gradient);
    }

    pub fn measure(&self, step: u64, reduced: &[f32], gauge: &mut Gauge) {
        let copies: Vec<_> = self.by_turn[step as usize % 2].iter().map(lock).collect();
        let part = |whole, index: usize| bytes(whole, &self.spans[index]);
        let outputs: Vec<_> = (0..self.spans.len()).map(|index| part(reduced, index)).collect();
        gauge.add_step(copies.len(), |rank, index| part(&copies[rank], index), &outputs);
    }
}

fn bytes<'a>(whole: &'a [f32], span: &Range<usize>) -> &'a [u8] {
    bytemuck::cast_slice(&whole[span.clone()])
}

fn lock(copy: &Mutex<Vec<f32>>) -> MutexGuard<'_, Vec<f32>> {
    copy.lock().unwrap_or_else(PoisonError::into_inner)
}
