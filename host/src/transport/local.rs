//! Ranks as threads of one process.
//!
//! Ranks post their buffers and meet. Until all have come, a rank may time out and leave. Once
//! they have, they work on each other's buffers directly, and none leaves before all are done.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::combine::combine;
use super::{Operator, Transport};
use crate::{DType, Error, Result, text};

const MAX_RANKS: usize = 64;
/// Up to this many bytes in all, the last rank to come does everyone's share, which is
/// faster than waking them to do their own.
const SMALL: usize = 256 << 10;

/// A rank of a group whose ranks are threads. Sums go in rank order, so they are repeatable.
pub struct LocalTransport {
    rank: usize,
    group: Arc<Group>,
    splits: u64,
}

struct Group {
    size: usize,
    /// What each rank is called in the group that this one was first split from.
    names: Vec<usize>,
    timeout: Duration,
    meeting: Mutex<Meeting>,
    changed: Condvar,
    /// The groups that have been split off, by the number of the split and their first rank.
    parts: Mutex<BTreeMap<(u64, usize), Arc<Group>>>,
}

#[derive(Default)]
struct Meeting {
    posts: Vec<Option<Post>>,
    /// The posts of the collective under way, and how many ranks have yet to do their share.
    under_way: Option<(Arc<[Post]>, usize)>,
    completed: u64,
    gone: Vec<usize>,
    broken: Option<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    AllReduce(DType, Operator),
    AllGather,
    AllToAll,
    Broadcast(usize),
}

#[derive(Clone, Copy)]
struct Post {
    call: Call,
    bytes: usize,
    send: usize,
    receive: usize,
}

impl LocalTransport {
    /// The ends of a group of 1 to 64 ranks, in rank order. A collective fails if a rank has
    /// not joined it within `timeout`, and at once if that rank's end was dropped.
    pub fn group(size: usize, timeout: Duration) -> Result<Vec<Self>> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::Usage(format!(
                "a local group has 1 to {MAX_RANKS} ranks, not {size}"
            )));
        }
        let group = Group::new((0..size).collect(), timeout);
        Ok((0..size).map(|rank| Self { rank, group: group.clone(), splits: 0 }).collect())
    }

    /// A single rank, which never waits.
    #[doc(hidden)]
    pub fn alone() -> Self {
        Self { rank: 0, group: Group::new([0].into(), Duration::from_secs(60)), splits: 0 }
    }

    fn collective(
        &mut self,
        call: Call,
        send: *const u8,
        bytes: usize,
        receive: *mut u8,
    ) -> Result<()> {
        let group = &*self.group;
        let mut meeting = group.lock();
        let (turn, started) = (meeting.completed, Instant::now());
        meeting.posts[self.rank] =
            Some(Post { call, bytes, send: send as usize, receive: receive as usize });
        if meeting.broken.is_none() && meeting.posts.iter().all(Option::is_some) {
            group.start(&mut meeting);
        }

        while meeting.completed == turn && meeting.under_way.is_none() {
            let left = group.timeout.saturating_sub(started.elapsed());
            if meeting.broken.is_none() && (left.is_zero() || !meeting.gone.is_empty()) {
                meeting.broken = Some(group.absence(&meeting));
                group.changed.notify_all();
            }
            if let Some(error) = &meeting.broken {
                return Err(error.clone());
            }
            meeting =
                group.changed.wait_timeout(meeting, left).unwrap_or_else(PoisonError::into_inner).0;
        }
        if let Some((posts, _)) = meeting.under_way.clone().filter(|_| meeting.completed == turn) {
            drop(meeting);
            // SAFETY: the posts match, and their ranks stay in this function until all shares are done.
            unsafe { do_share(&posts, self.rank) };
            group.finish_share(turn);
        }
        Ok(())
    }
}

impl Group {
    fn new(names: Vec<usize>, timeout: Duration) -> Arc<Self> {
        let (size, (changed, parts)) = (names.len(), Default::default());
        let meeting = Mutex::new(Meeting { posts: vec![None; size], ..Meeting::default() });
        Arc::new(Self { size, names, timeout, meeting, changed, parts })
    }

    fn lock(&self) -> MutexGuard<'_, Meeting> {
        self.meeting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start(&self, meeting: &mut Meeting) {
        let posts: Arc<[Post]> = meeting.posts.iter_mut().filter_map(Option::take).collect();
        let Post { call, bytes, .. } = posts[0];
        if let Some(rank) = posts.iter().position(|post| (post.call, post.bytes) != (call, bytes)) {
            let other = posts[rank];
            meeting.broken = Some(Error::Transport(format!(
                "rank 0 called {call:?} on {bytes} bytes, and rank {rank} called {:?} on {}; all ranks must make the same calls",
                other.call, other.bytes
            )));
        } else if bytes * self.size <= SMALL {
            // SAFETY: the posts match, and their ranks wait for the lock that this thread holds.
            (0..self.size).for_each(|rank| unsafe { do_share(&posts, rank) });
            meeting.completed += 1;
        } else {
            meeting.under_way = Some((posts, self.size));
        }
        self.changed.notify_all();
    }

    fn finish_share(&self, turn: u64) {
        let mut meeting = self.lock();
        match &mut meeting.under_way {
            Some((_, working @ 2..)) => *working -= 1,
            _ => {
                meeting.under_way = None;
                meeting.completed += 1;
                self.changed.notify_all();
            }
        }
        drop(self.changed.wait_while(meeting, |meeting| meeting.completed == turn));
    }

    fn absence(&self, meeting: &Meeting) -> Error {
        if let Some(rank) = meeting.gone.first().map(|&rank| self.names[rank]) {
            return Error::Transport(format!(
                "rank {rank} left the group before a collective; see why it stopped"
            ));
        }
        let absent: Vec<usize> = (0..self.size)
            .filter(|&rank| meeting.posts[rank].is_none())
            .map(|rank| self.names[rank])
            .collect();
        Error::Transport(format!(
            "{} did not join a collective within {:?}; if that is only slowness, raise collective_timeout_seconds under [limits]",
            text::ranks(&absent),
            self.timeout
        ))
    }
}

/// Does one rank's share of a collective. Shares write to different memory.
unsafe fn do_share(posts: &[Post], rank: usize) {
    let Post { call, bytes, receive, .. } = posts[rank];
    // SAFETY: the callers of `collective` checked each buffer's size against `bytes`.
    let copy = |from: usize, to: usize, bytes| unsafe {
        (from as *const u8).copy_to_nonoverlapping(to as *mut u8, bytes)
    };
    match call {
        Call::AllReduce(..) if posts.len() == 1 => {}
        Call::AllReduce(dtype, operator) => {
            let count = bytes / dtype.size();
            let addresses: Vec<usize> = posts.iter().map(|post| post.receive).collect();
            let share = count * rank / posts.len()..count * (rank + 1) / posts.len();
            // SAFETY: each buffer is aligned and has `count` elements, and shares don't overlap.
            unsafe { combine(&addresses, share, dtype, operator) };
        }
        Call::AllGather => posts
            .iter()
            .enumerate()
            .for_each(|(peer, post)| copy(post.send, receive + peer * bytes, bytes)),
        Call::AllToAll => {
            let part = bytes / posts.len();
            posts.iter().enumerate().for_each(|(peer, post)| {
                copy(post.send + rank * part, receive + peer * part, part)
            });
        }
        Call::Broadcast(root) if root == rank => {}
        Call::Broadcast(root) => copy(posts[root].send, receive, bytes),
    }
}

fn usage(holds: bool, requirement: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Usage(requirement.into())) }
}

impl Transport for LocalTransport {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.group.size
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, operator: Operator) -> Result<()> {
        let (bytes, data) = (data.len(), data.as_mut_ptr());
        let is_aligned = bytes == 0 || (data as usize | bytes).is_multiple_of(dtype.size());
        usage(is_aligned, "an all-reduce needs whole, aligned elements")?;
        self.collective(Call::AllReduce(dtype, operator), data, bytes, data)
    }

    fn all_gather(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        usage(
            receive.len() == send.len() * self.group.size,
            "an all-gather needs room for every rank's bytes",
        )?;
        self.collective(Call::AllGather, send.as_ptr(), send.len(), receive.as_mut_ptr())
    }

    fn all_to_all(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        let fits = receive.len() == send.len() && send.len().is_multiple_of(self.group.size);
        usage(fits, "an all-to-all needs an equal part for every rank in both buffers")?;
        self.collective(Call::AllToAll, send.as_ptr(), send.len(), receive.as_mut_ptr())
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        usage(root < self.group.size, "a broadcast's root must be a rank of the group")?;
        let (bytes, data) = (data.len(), data.as_mut_ptr());
        self.collective(Call::Broadcast(root), data, bytes, data)
    }

    fn split(&mut self, ranks: &[usize]) -> Result<Box<dyn Transport>> {
        let Group { size, ref names, timeout, ref parts, .. } = *self.group;
        let rank = ranks.iter().position(|&rank| rank == self.rank);
        let are_real = ranks.iter().all(|&rank| rank < size);
        usage(rank.is_some() && are_real, "a split needs ranks of the group, this one among them")?;
        self.splits += 1;
        let new = || Group::new(ranks.iter().map(|&rank| names[rank]).collect(), timeout);
        let mut parts = parts.lock().unwrap_or_else(PoisonError::into_inner);
        let group = parts.entry((self.splits, ranks[0])).or_insert_with(new).clone();
        usage(group.size == ranks.len(), "the ranks of a split must give the same list")?;
        Ok(Box::new(Self { rank: rank.unwrap_or(0), group, splits: 0 }))
    }

    fn abort(&mut self, error: &Error) {
        self.group.lock().broken.get_or_insert_with(|| error.clone());
        self.group.changed.notify_all();
    }
}

impl Drop for LocalTransport {
    fn drop(&mut self) {
        self.group.lock().gone.push(self.rank);
        self.group.changed.notify_all();
    }
}
