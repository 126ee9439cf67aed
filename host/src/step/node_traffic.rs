//! Gradients inside a node: the exact mean before the hook, and each owner's results after it.
//!
//! Shares are whole parameters, so in one bucket they differ in size. An all-reduce and a broadcast
//! from each owner need no padding, and the mean needs no copy. Where nodes differ in size, that mean is
//! weighted by the node's size.

use crate::backend::LossScale;
use crate::comm::{Agreed, Among, Local, LocalError};
use crate::executor::{Lane, Task};
use crate::job::Job;
use crate::limits::Meter;
use crate::message::{Message, Operator, Pattern};
use crate::plan::terms::{apply, attach, constant, load};
use crate::plan::{Binary, Buffer, Kind, Recorder, View, virtual_bucket};
use crate::runtime::Runtime;
use crate::stats::timed;
use crate::topology::Inside;
use crate::{Bucket, DType, Result};

/// Owners' parts start at multiples of this, which suits any kernel and collective.
const PART_ALIGNMENT: usize = 256;

/// Messages in the node, and the local work around them.
pub struct NodeTraffic {
    before: Task,
    messages: Vec<Message>,
    after: Option<Task>,
}

pub fn plan_mean(rt: &mut Runtime, bucket: &Bucket) -> Local<Option<NodeTraffic>> {
    // Dividing first keeps a sum of 16-bit gradients from overflowing.
    let ranks = rt.job.topology.mean_node_size();
    if rt.job.topology.inside != Inside::Host || bucket.len == 0 {
        return Ok(None);
    }
    let before = plan(rt.lanes.lane_with_scratch()?, bucket, |recorder| {
        let whole = view(recorder, bucket.dtype, virtual_bucket(bucket.address), bucket.bytes());
        recorder.assign(whole.clone(), apply(Binary::Divide, load(&whole), constant(ranks)))
    })?;
    let sum = Pattern::AllReduce(Operator::Sum);
    let messages = vec![in_place(sum, bucket.dtype, bucket.address, bucket.bytes())];
    Ok(Some(NodeTraffic { before, messages, after: None }))
}

/// One for each bucket, to run in order. No task may be held or running.
pub fn plan_gathers(job: &Job, lane: &mut Lane, buckets: &[Bucket]) -> Result<Vec<NodeTraffic>> {
    let Job { owners: Some(owners), parameters: model, topology, .. } = job else {
        return Ok(Vec::new());
    };
    if topology.node_ranks().len() == 1 {
        return Ok(Vec::new());
    }
    let (ranks, own) = (topology.shares(), topology.local_rank());
    let largest = buckets.iter().map(Bucket::bytes).max().unwrap_or(0);
    lane.reset()?;
    let landing = lane.scratch(largest + ranks * PART_ALIGNMENT)?;

    let gather = |bucket: &Bucket| {
        let (mut messages, mut moves, mut end) = (Vec::new(), Vec::new(), landing);
        for root in 0..ranks {
            let start = landing + (end - landing).next_multiple_of(PART_ALIGNMENT);
            end = start;
            let spans = bucket.spans(model, virtual_bucket(bucket.address));
            for (_, span) in spans.filter(|&(index, _)| owners[index] == root) {
                moves.push((root, span.start, end, span.len()));
                end += span.len();
            }
            let part = in_place(Pattern::Broadcast { root }, bucket.dtype, start, end - start);
            messages.extend((end > start).then_some(part));
        }
        let mut copy = |packs: bool| {
            plan(lane, bucket, |recorder| {
                let mut wanted = moves.iter().filter(|&&(root, ..)| (root == own) == packs);
                wanted.try_for_each(|&(_, home, away, bytes)| {
                    let (to, from) = if packs { (away, home) } else { (home, away) };
                    let [to, from] = [to, from].map(|at| view(recorder, bucket.dtype, at, bytes));
                    recorder.assign(to, load(&from))
                })
            })
        };
        Ok(NodeTraffic { before: copy(true)?, messages, after: Some(copy(false)?) })
    };
    buckets.iter().map(gather).collect()
}

impl NodeTraffic {
    /// The node's ranks must have exchanged a header since it was planned.
    pub fn run(mut self, Runtime { job, lanes, comm, .. }: &mut Runtime) -> Agreed<()> {
        let Some(transport) = comm.transport(Among::Node).cloned() else { return Ok(()) };
        comm.agree(Among::Node, lanes.wait_for_gate())?;
        let (lane, stats) = (lanes.lane_or_abort(comm)?, &mut job.stats);
        // SAFETY: the bucket is live, and no other task has it. The scratch is the lane's own.
        let mut run = || unsafe {
            lane.compute(&mut self.before)?;
            for message in &self.messages {
                let exchange = || lane.backend.exchange(message, &mut **transport.lock());
                timed(&mut stats.seconds.communicate, exchange)?;
                // As with ring collectives, in which a broadcast passes through all ranks but one.
                let passes =
                    if message.pattern == Pattern::AllReduce(Operator::Sum) { 2 } else { 1 };
                let ranks = transport.world_size;
                stats.intra_node_bytes +=
                    (passes * message.send_bytes * (ranks - 1) / ranks) as u64;
            }
            self.after.iter_mut().try_for_each(|after| lane.compute(after))
        };
        comm.agree(Among::Node, run().map_err(LocalError::in_collectives))
    }
}

fn in_place(pattern: Pattern, dtype: DType, address: usize, bytes: usize) -> Message {
    let (send, receive, send_bytes, receive_bytes) = (address, address, bytes, bytes);
    Message { pattern, dtype, send, send_bytes, receive, receive_bytes, control_bytes: [0; 2] }
}

/// As scratch, whose non-finite values pass through as they are.
fn view(recorder: &mut Recorder, dtype: DType, address: usize, bytes: usize) -> View {
    attach(recorder, Buffer::new(Kind::Scratch, dtype, bytes / dtype.size()).at(address))
}

fn plan(
    lane: &mut Lane,
    bucket: &Bucket,
    record: impl FnOnce(&mut Recorder) -> Result<()>,
) -> Result<Task> {
    let mut recorder = Recorder::new(Meter::unlimited());
    record(&mut recorder)?;
    // SAFETY: the scale is not given by address.
    unsafe { lane.plan_host_ops(&mut recorder, bucket.address, LossScale::Value(1.0)) }
}
