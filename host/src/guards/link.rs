//! Measures the link by sending zeros over it while it is idle.
//!
//! A step's own collectives would not do. They include waits for slower ranks, small ones say nothing
//! of the rate, and on a GPU the host only enqueues them.

use std::time::Instant;

use crate::backend::Memory;
use crate::comm::{Agreed, Among, LocalError};
use crate::executor::Lane;
use crate::message::{Message, Operator, Pattern};
use crate::runtime::Runtime;
use crate::stats::Payload;
use crate::{DType, Result};

/// A message is large enough once it takes this much longer than an empty one. A busy CPU delays a
/// message by less.
const LONG_ENOUGH_SECONDS: f64 = 0.02;
const TINY_BYTES: usize = 16;
const FIRST_BYTES: usize = 4 << 10;
const MOST_BYTES: usize = 8 << 20;
/// The first call of each kind may also connect, or touch new memory.
const REPEATS: usize = 3;

/// The same on all ranks.
#[derive(Clone, Copy)]
pub struct LinkSpeed {
    /// In bytes a second, for each rank while all ranks send.
    pub rate: f64,
    pub latency: f64,
    /// That of the device's own memory.
    pub copy_rate: f64,
    /// How long it took to find this out.
    pub cost_seconds: f64,
    message_bytes: usize,
}

struct LinkProbe<'a> {
    rt: &'a mut Runtime,
    /// Room for two of the largest message.
    zeros: Box<dyn Memory>,
    seconds: f64,
}

/// Between steps, on all ranks. No message is larger than the gradients, of `gradient_bytes`.
pub fn measure(
    rt: &mut Runtime,
    gradient_bytes: f64,
    earlier: Option<LinkSpeed>,
) -> Agreed<LinkSpeed> {
    let most = (gradient_bytes as usize).clamp(FIRST_BYTES, MOST_BYTES);
    let most = most.next_multiple_of(TINY_BYTES);
    rt.comm.barrier(Among::Node)?;
    let zeros = rt.locally(|rt| {
        rt.lanes.wait_for_gate()?;
        let lane = rt.lanes.lane()?;
        let zeros = lane.backend.allocate(2 * most)?;
        Ok(lane.wait().map(|()| zeros)?)
    })?;
    rt.comm.all_succeed(Ok(()))?;

    let mut probe = LinkProbe { rt, zeros, seconds: 0.0 };
    let copy_rate = match earlier {
        Some(earlier) => earlier.copy_rate,
        None => probe.copy_rate(most)?,
    };
    let latency = least_of(|| probe.all_reduce(TINY_BYTES))?;
    let enough = LONG_ENOUGH_SECONDS.max(latency);
    let start = earlier.map_or(0, |earlier| earlier.message_bytes / 4);
    let mut bytes = start.next_multiple_of(TINY_BYTES).clamp(FIRST_BYTES, most);
    let seconds = loop {
        let first = probe.all_reduce(bytes)?;
        if first - latency >= enough || bytes == most {
            // The first may have been delayed by chance, or sped up by a shaper's burst.
            let second = probe.all_reduce(bytes)?;
            if second - latency >= enough / 2.0 {
                break second;
            } else if bytes == most {
                break first.min(second);
            }
        }
        bytes = most.min(bytes * if first - latency < enough / 4.0 { 4 } else { 2 });
    };
    let sent = Payload::dense(bytes as u64).link_bytes(probe.rt.job.world_size);
    let rate = sent / (seconds - latency).max(seconds / 16.0);
    Ok(LinkSpeed { rate, latency, copy_rate, cost_seconds: probe.seconds, message_bytes: bytes })
}

fn least_of(mut time: impl FnMut() -> Agreed<f64>) -> Agreed<f64> {
    (0..REPEATS).try_fold(f64::INFINITY, |least, _| Ok(least.min(time()?)))
}

impl LinkProbe<'_> {
    fn all_reduce(&mut self, bytes: usize) -> Agreed<f64> {
        let message = Message {
            pattern: Pattern::AllReduce(Operator::Sum),
            dtype: DType::F32,
            send: self.zeros.address(),
            send_bytes: bytes,
            receive: self.zeros.address(),
            receive_bytes: bytes,
            control_bytes: [bytes; 2],
        };
        self.rt.job.stats.control_bytes += bytes as u64;
        // SAFETY: the memory is the probe's own and large enough, and outlasts the wait in `time`.
        self.time(|lane| unsafe { lane.backend.exchange(&message, &mut **lane.transport.lock()) })
    }

    fn copy_rate(&mut self, bytes: usize) -> Agreed<f64> {
        // One copy on a GPU is over sooner than the wait for it.
        const COPIES: usize = 4;
        let from = self.zeros.address();
        let copy = |lane: &mut Lane| {
            // SAFETY: as in `all_reduce`, and the two halves don't overlap.
            (0..COPIES).try_for_each(|_| unsafe { lane.backend.copy(from + bytes, from, bytes) })
        };
        Ok((COPIES * bytes) as f64 / least_of(|| self.time(copy))?)
    }

    /// The slowest rank's time. Gathering it also makes all ranks start the next work together.
    fn time(&mut self, work: impl FnOnce(&mut Lane) -> Result<()>) -> Agreed<f64> {
        let Runtime { lanes, comm, .. } = &mut *self.rt;
        let (lane, started) = (lanes.lane_or_abort(comm)?, Instant::now());
        let done = work(lane).and_then(|()| lane.wait());
        comm.agree(Among::Peers, done.map_err(LocalError::in_collectives))?;
        let all = comm.gather_from_world(&[started.elapsed().as_secs_f64()])?;
        let longest = all.into_iter().fold(1e-9, f64::max);
        self.seconds += longest;
        Ok(longest)
    }
}
