//! Decides which buckets wait for each other. A bucket's messages are not known until it is
//! recorded, which may be later and on another thread, so the rule goes by the last step's totals.

use serde::{Deserialize, Serialize};

use crate::{Bucket, Parameter};

/// Buckets that wait together all keep their scratch memory, so a group ends at about this much.
const MOST_SCRATCH_BYTES: f64 = (64 << 20) as f64;

/// The link is idle until the first group goes. So in a step of several, that one is smaller, as
/// DDP's first bucket is.
const FIRST_SHARE: f64 = 0.25;

/// What the last step's buckets came to. It is the same on all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepBytes {
    pub dense_bytes: u64,
    pub sent_bytes: u64,
    pub scratch_bytes: u64,
}

/// Cuts a step's buckets into groups. It counts bytes of gradients.
pub struct GroupSplitter {
    cap: f64,
    /// What is left until this group ends.
    room: f64,
}

impl StepBytes {
    /// With that of another rank of the node, which shares its link.
    pub fn combine(self, other: Self) -> Self {
        let scratch_bytes = self.scratch_bytes.max(other.scratch_bytes);
        Self { sent_bytes: self.sent_bytes + other.sent_bytes, scratch_bytes, ..self }
    }

    /// Before the first step, the hook is taken to send as much as it gets.
    pub fn splitter(self, hold_bytes: usize) -> GroupSplitter {
        let per = |bytes: u64| self.dense_bytes.max(1) as f64 / bytes.max(1) as f64;
        let by_messages = hold_bytes as f64 * per(self.sent_bytes);
        let cap = by_messages.min(MOST_SCRATCH_BYTES * per(self.scratch_bytes));
        let first_share = if self.sent_bytes > hold_bytes as u64 { FIRST_SHARE } else { 1.0 };
        GroupSplitter { cap, room: cap.min(first_share * by_messages) }
    }
}

impl GroupSplitter {
    /// Marks those of the next buckets that end a group. They must be checked.
    pub fn split(&mut self, buckets: &mut [Bucket], model: &[Parameter]) {
        buckets
            .iter_mut()
            .for_each(|each| each.ends_group = self.ends_group(each.whole_bytes(model)));
    }

    fn ends_group(&mut self, bytes: usize) -> bool {
        self.room -= bytes as f64;
        let is_full = self.room <= 0.0;
        if is_full {
            self.room = self.cap;
        }
        is_full
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn ends(sent: u64, scratch: u64, hold: u64) -> Vec<usize> {
        let pace = StepBytes { dense_bytes: 200 * MIB, sent_bytes: sent, scratch_bytes: scratch };
        let mut splitter = pace.splitter(hold as usize);
        (1..=8).filter(|_| splitter.ends_group(25 << 20)).collect()
    }

    #[test]
    fn a_group_ends_when_enough_bytes_wait_or_it_has_enough_scratch() {
        assert_eq!(ends(200 * MIB, 0, 4 * MIB), [1, 2, 3, 4, 5, 6, 7, 8]);
        assert_eq!(ends(8 * MIB, 0, 4 * MIB), [1, 5]);
        assert_eq!(ends(MIB, MIB, 4 * MIB), [0; 0]);
        assert_eq!(ends(MIB, 200 * MIB, 4 * MIB), [3, 6]);
        assert_eq!(ends(MIB, MIB, 0).len(), 8);
    }
}
