//! Works out which parameters a hook's messages are for, by following the data from the gradients.
//!
//! A result is taken to come from its op's largest source that has come from any gradient. Where
//! several parameters fill one tensor, they share its bytes by how much of it each has filled.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Gradient;
use crate::message::Pattern;
use crate::plan::{BufferId, Buffers, Collective, Op, View};
use crate::stats::Payload;

/// A weight for each of some parameters, by its index in the model.
type Mix = Arc<BTreeMap<usize, f64>>;

/// As in [`Stats`](crate::Stats), for each of a bucket's parameters.
pub type BytesByParameter = BTreeMap<usize, Bytes>;

#[derive(Clone, Copy, Default)]
pub struct Bytes {
    pub sent: f64,
    pub link: f64,
}

pub struct Attribution {
    rank: usize,
    world_size: usize,
    /// For each buffer, its parameters, and the elements that they have filled.
    mixes: BTreeMap<usize, (Mix, usize)>,
    /// Each gradient's elements. Messages that come from no gradient are shared by these.
    sizes: BTreeMap<usize, f64>,
    unclaimed: Bytes,
    bytes: BytesByParameter,
}

impl Attribution {
    pub fn new(rank: usize, world_size: usize) -> Self {
        let (mixes, sizes, unclaimed, bytes) = Default::default();
        Self { rank, world_size, mixes, sizes, unclaimed, bytes }
    }

    pub fn add_gradient(&mut self, parameter: usize, Gradient { input, .. }: &Gradient) {
        self.mixes.insert(input.buffer.0, (Arc::new([(parameter, 1.0)].into()), input.len()));
        self.sizes.insert(parameter, input.len() as f64);
    }

    pub fn finish(mut self) -> BytesByParameter {
        share(&mut self.bytes, self.unclaimed, &self.sizes);
        self.bytes
    }

    pub(super) fn follow(&mut self, op: &Op, buffers: &Buffers) {
        let mut largest: Option<(usize, BufferId)> = None;
        op.visit(|view, access| {
            let is_larger = largest.is_none_or(|(len, _)| view.distinct_len() > len);
            if !access.writes && is_larger && self.mixes.contains_key(&view.buffer.0) {
                largest = Some((view.distinct_len(), view.buffer));
            }
        });
        let source = largest.map(|(_, id)| (id, self.mixes[&id.0].0.clone()));
        if let Op::Collective(call) = op {
            self.count(call, buffers, source.as_ref().map(|(_, mix)| mix));
        }
        let Some((source, mix)) = source else { return };
        op.visit(|view, access| {
            if access.writes && view.buffer != source {
                self.fill(view, buffers, &mix);
            }
        });
    }

    fn fill(&mut self, target: &View, buffers: &Buffers, from: &Mix) {
        let len = target.len();
        match self.mixes.get_mut(&target.buffer.0) {
            Some((mix, filled)) if len < buffers[target.buffer].len => {
                if !Arc::ptr_eq(mix, from) {
                    let factor = len as f64 / (*filled).max(1) as f64 * total(mix) / total(from);
                    let mix = Arc::make_mut(mix);
                    for (&parameter, weight) in from.iter() {
                        *mix.entry(parameter).or_default() += weight * factor;
                    }
                }
                *filled += len;
            }
            _ => drop(self.mixes.insert(target.buffer.0, (from.clone(), len))),
        }
    }

    fn count(&mut self, call: &Collective, buffers: &Buffers, mix: Option<&Mix>) {
        let size = call.source.len() * buffers.dtype(&call.source).size();
        let mut payload = Payload::default();
        payload.add(call.pattern, size as u64);
        let only_receives =
            matches!(call.pattern, Pattern::Broadcast { root } if root != self.rank);
        let sent = if only_receives { 0.0 } else { size as f64 };
        let bytes = Bytes { sent, link: payload.link_bytes(self.world_size) };
        match mix {
            Some(mix) => share(&mut self.bytes, bytes, mix),
            None => self.unclaimed.add(bytes, 1.0),
        }
    }
}

impl Bytes {
    fn add(&mut self, other: Self, fraction: f64) {
        self.sent += other.sent * fraction;
        self.link += other.link * fraction;
    }
}

fn total(weights: &BTreeMap<usize, f64>) -> f64 {
    weights.values().sum::<f64>().max(f64::MIN_POSITIVE)
}

fn share(totals: &mut BytesByParameter, bytes: Bytes, weights: &BTreeMap<usize, f64>) {
    let whole = total(weights);
    for (&parameter, weight) in weights {
        totals.entry(parameter).or_default().add(bytes, weight / whole);
    }
}
