//! Gradients inside a node: the exact mean before the hook, and each owner's results after it.
//!
//! Shares are whole parameters, so in one bucket they differ in size. An all-reduce and a broadcast
//! from each owner need no padding, and the mean needs no copy.

use super::Dispatcher;
use crate::backend::LossScale;
use crate::executor::{Lane, Task};
use crate::limits::Meter;
use crate::message::{Message, Operator, Pattern};
use crate::plan::{Binary, Buffer, Kind, Recorder, Token, View, virtual_bucket};
use crate::stats::timed;
use crate::topology::Inside;
use crate::{Bucket, DType, Result};

/// Owners' parts start at multiples of this, which suits any kernel and collective.
const PART_ALIGNMENT: usize = 256;

/// Messages in the node, and the local work around them.
pub struct Traffic {
    before: Task,
    messages: Vec<Message>,
    after: Option<Task>,
}

impl Dispatcher {
    pub(super) fn plan_node_mean(&mut self, index: usize) -> Result<Option<Traffic>> {
        let (bucket, ranks) = (&self.arrivals[index].bucket, self.job.topology.node_ranks().len());
        if self.job.topology.inside != Inside::Host || bucket.len == 0 {
            return Ok(None);
        }
        let before = plan(self.group.begin()?, bucket, |recorder| {
            let whole =
                view(recorder, bucket.dtype, virtual_bucket(bucket.address), bucket.bytes());
            let (ranks, divide) = (Token::Constant(ranks as f64), Token::Binary(Binary::Divide));
            recorder.assign(whole.clone(), vec![Token::Tensor(whole), ranks, divide])
        })?;
        let sum = Pattern::AllReduce(Operator::Sum);
        let messages = vec![in_place(sum, bucket.dtype, bucket.address, bucket.bytes())];
        Ok(Some(Traffic { before, messages, after: None }))
    }

    /// One for each bucket, to run in order. No task may be held or running.
    pub(super) fn plan_node_gathers(&mut self) -> Result<Vec<Traffic>> {
        let Some(owners) = self.node.as_ref().and_then(|node| node.owners.as_ref()) else {
            return Ok(Vec::new());
        };
        let (model, topology) = (&self.job.parameters, &self.job.topology);
        let (ranks, own, lane) =
            (topology.node_ranks().len(), topology.local_rank(), self.group.lane()?);
        let largest = self.arrivals.iter().map(|arrival| arrival.bucket.bytes()).max().unwrap_or(0);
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
                        let [to, from] =
                            [to, from].map(|at| view(recorder, bucket.dtype, at, bytes));
                        recorder.assign(to, vec![Token::Tensor(from)])
                    })
                })
            };
            Ok(Traffic { before: copy(true)?, messages, after: Some(copy(false)?) })
        };
        self.arrivals.iter().map(|arrival| &arrival.bucket).map(gather).collect()
    }

    /// The node's ranks must have met since it was planned.
    pub(super) fn run_in_node(
        &mut self,
        Traffic { mut before, messages, after }: Traffic,
    ) -> Result<()> {
        let Some(node) = &self.node else { return Ok(()) };
        self.group.gate.iter().try_for_each(|gate| gate())?;
        let (lane, transport, stats) =
            (self.group.lane()?, &node.control.transport, &mut self.job.stats);
        // SAFETY: the bucket is live, and no other task has it. The scratch is the lane's own.
        unsafe {
            lane.compute(&mut before)?;
            for message in &messages {
                let exchange = || lane.backend.exchange(message, &mut **transport.lock());
                timed(&mut stats.seconds.communicate, exchange)?;
                // As with ring collectives, in which a broadcast passes through all ranks but one.
                let passes =
                    if message.pattern == Pattern::AllReduce(Operator::Sum) { 2 } else { 1 };
                let ranks = transport.world_size;
                stats.intra_node_bytes +=
                    (passes * message.send_bytes * (ranks - 1) / ranks) as u64;
            }
            after.map_or(Ok(()), |mut after| lane.compute(&mut after))
        }
    }
}

fn in_place(pattern: Pattern, dtype: DType, address: usize, bytes: usize) -> Message {
    let (send, receive, send_bytes, receive_bytes) = (address, address, bytes, bytes);
    Message { pattern, dtype, send, send_bytes, receive, receive_bytes, control_bytes: [0; 2] }
}

/// As scratch, whose non-finite values pass through as they are.
fn view(recorder: &mut Recorder, dtype: DType, address: usize, bytes: usize) -> View {
    let id = recorder.attach(Buffer::new(Kind::Scratch, dtype, bytes / dtype.size()).at(address));
    recorder.buffers.whole(id)
}

fn plan(
    lane: &mut Lane,
    bucket: &Bucket,
    record: impl FnOnce(&mut Recorder) -> Result<()>,
) -> Result<Task> {
    let mut recorder = Recorder::new(Meter::unlimited());
    record(&mut recorder)?;
    // SAFETY: the scale is not given by address.
    let mut placement = unsafe { lane.begin(bucket.address, LossScale::Value(1.0)) }?;
    lane.plan(recorder.take_partial(), &mut recorder.buffers, false, &mut placement)
}
