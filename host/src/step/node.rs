//! A step inside a node. Its ranks exchange a header at each bucket and at the end of the step, and
//! so hear of what has happened among each other's peers with no exchange between nodes.

use super::{move_to, node_traffic};
use crate::Bucket;
use crate::backend::LossScale;
use crate::comm::{Agreed, Among};
use crate::guards::layers::Measures;
use crate::job::splitter::StepBytes;
use crate::runtime::Runtime;
use crate::topology::Inside;

#[derive(Default)]
pub struct NodeLevel {
    /// How many of the step's buckets hold the node's mean.
    averaged: usize,
    /// In a step in which some of its ranks have run out of data, the others' loss scale.
    loss_scale: Option<f32>,
}

impl NodeLevel {
    /// Gives the buckets the node's mean, if they don't have it yet.
    pub fn average(&mut self, rt: &mut Runtime, buckets: &mut [Bucket]) -> Agreed<()> {
        let start = if rt.comm.has_node() { self.averaged } else { buckets.len() };
        for bucket in buckets.iter_mut().skip(start) {
            move_to(rt, bucket);
            let planned = node_traffic::plan_mean(rt, bucket);
            let mean = rt.comm.agree(Among::Node, planned)?;
            if bucket.used.is_some() {
                // A parameter counts as used if any rank of the node has used it.
                let mut used = vec![false; rt.job.parameters.len()];
                bucket.mark_used(&mut used);
                rt.comm.used_anywhere(Among::Node, &mut used)?;
                bucket.used = Some(bucket.parameters.iter().map(|&index| used[index]).collect());
            } else {
                rt.comm.barrier(Among::Node)?;
            }
            self.share_loss_scale(rt, bucket)?;
            mean.into_iter().try_for_each(|mean| mean.run(rt))?;
            self.averaged += 1;
        }
        Ok(())
    }

    /// A rank that has run out of data still compresses its share of the node's mean. Its own
    /// scaler has stood still since, so it takes the scale of a rank that goes on.
    fn share_loss_scale(&mut self, rt: &mut Runtime, bucket: &mut Bucket) -> Agreed<()> {
        let is_averaged = rt.job.topology.inside == Inside::Host;
        let Some(own) = bucket.loss_scale.filter(|_| is_averaged) else { return Ok(()) };
        // Reading a scale on the GPU waits for it, so only these steps do.
        if self.averaged == 0 && rt.comm.gather(Among::Node, bucket.has_joined)?.contains(&true) {
            let read = rt.lanes.lane().and_then(|lane| {
                lane.wait()?;
                // SAFETY: the bucket borrows its loss scale.
                Ok(unsafe { own.read(&mut *lane.backend) }?)
            });
            let own = rt.comm.agree(Among::Node, read)?;
            rt.comm.barrier(Among::Node)?;
            let scales = rt.comm.gather(Among::Node, (!bucket.has_joined).then_some(own))?;
            self.loss_scale = scales.into_iter().flatten().next();
        }
        if let Some(scale) = self.loss_scale.filter(|_| bucket.has_joined) {
            bucket.loss_scale = Some(LossScale::Value(scale));
        }
        Ok(())
    }
}

/// After the buckets have run, gives each rank the results and the figures of the others' shares.
pub fn gather_results(rt: &mut Runtime, buckets: &[Bucket], measures: &mut Measures) -> Agreed<()> {
    if !rt.comm.has_node() {
        return Ok(());
    }
    let lane = rt.lanes.lane_or_abort(&mut rt.comm)?;
    let gathers = rt.comm.agree_at_end(node_traffic::plan_gathers(&rt.job, lane, buckets))?;
    let own = (rt.job.last_step_bytes, rt.comm.is_stateless, std::mem::take(measures));
    let all = rt.comm.gather_in_node(own)?;
    let bytes = all.iter().map(|&(bytes, ..)| bytes);
    rt.job.last_step_bytes = bytes.reduce(StepBytes::combine).unwrap_or_default();
    rt.comm.is_stateless = all.iter().all(|&(_, is_stateless, _)| is_stateless);
    // On a lone node, every rank has measured the whole model.
    let parts = if rt.job.topology.is_exact() { 1 } else { all.len() };
    all.iter().take(parts).for_each(|(.., part)| measures.add(part));
    gathers.into_iter().try_for_each(|gather| gather.run(rt))
}
