//! Lets one rank run the kernels of a larger job, on a machine with too few cores for it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gradhook::{DType, Operator, Result, Transport};

/// Ranks' agreements are shorter than this, and must be alike.
const SHORTEST_PAYLOAD: usize = 1024;

/// What the benchmark and its transport share.
#[derive(Default)]
pub struct Link {
    /// How many of the hook's messages this step has had.
    pub messages: usize,
    /// The time that delivering has taken.
    pub spent: Duration,
}

/// Rank 0 of a job whose other ranks send what it sent in earlier steps, so that their indices
/// differ from its own, as real peers' do. To a sum they add nothing.
pub struct PretendedPeers {
    world_size: usize,
    /// The latest messages, by their place in the step and their length.
    sent: HashMap<[usize; 2], VecDeque<Vec<u8>>>,
    link: Arc<Mutex<Link>>,
}

impl PretendedPeers {
    pub fn new(world_size: usize, link: Arc<Mutex<Link>>) -> Self {
        Self { world_size, sent: HashMap::new(), link }
    }
}

impl Transport for PretendedPeers {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_reduce(&mut self, _: &mut [u8], _: DType, _: Operator) -> Result<()> {
        Ok(())
    }

    fn all_gather(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        let (started, mut link) = (Instant::now(), self.link.lock().unwrap());
        let earlier = self.sent.entry([link.messages, send.len()]).or_default();
        for (rank, part) in receive.chunks_exact_mut(send.len().max(1)).enumerate() {
            let peer = rank.checked_sub(1).and_then(|peer| earlier.get(peer));
            part.copy_from_slice(peer.map_or(send, Vec::as_slice));
        }
        if send.len() >= SHORTEST_PAYLOAD {
            earlier.push_front(send.to_vec());
            earlier.truncate(self.world_size - 1);
            link.messages += 1;
        }
        link.spent += started.elapsed();
        Ok(())
    }

    fn all_to_all(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.all_gather(&send[..send.len() / self.world_size], receive)
    }

    fn broadcast(&mut self, _: &mut [u8], _: usize) -> Result<()> {
        Ok(())
    }
}
