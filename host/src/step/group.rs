//! The buckets that wait for each other, and the lane that they will run on.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::script::Script;
use crate::agreement::{Control, Position};
use crate::backend::Gain;
use crate::executor::{Entry, Lane, Lanes};
use crate::plan::Buffer;
use crate::{Error, Result};

/// Elements in one message. It is staged in scratch memory, which is then kept.
const AVERAGED_AT_ONCE: usize = 2 << 20;

/// Returns when collectives may be launched, and fails if they never may.
pub type Gate = Arc<dyn Fn() -> Result<()> + Send + Sync>;

pub struct Group {
    pub lanes: Lanes,
    pub control: Control,
    pub gate: Option<Gate>,
    pub(super) script: Script,
    pub(super) hold_bytes: usize,
    /// The most scratch that any rank's buckets had taken at the last agreement on some.
    pub(super) scratch_bytes: u64,
    /// Some op of the undelivered buckets may have changed the state.
    pub(super) has_run: bool,
    held: Vec<Entry>,
    /// Groups take the lanes in turn, so that one's waiting overlaps the next one's work.
    lane: usize,
    /// The lane's scratch memory is this group's.
    has_begun: bool,
}

impl Group {
    pub fn new(lanes: Lanes, control: Control, hold_bytes: usize) -> Self {
        Self {
            lanes,
            control,
            gate: None,
            script: Script::default(),
            hold_bytes,
            scratch_bytes: 0,
            has_run: false,
            held: Vec::new(),
            lane: 0,
            has_begun: false,
        }
    }

    /// Ready for an exchange. If it `waits`, that tells of every bad index so far.
    pub fn control(&mut self, waits: bool) -> &mut Control {
        for lane in self.lanes.at_home() {
            self.control.has_bad_index |= lane.backend.take_bad_index(waits);
        }
        &mut self.control
    }

    pub fn lane(&mut self) -> Result<&mut Lane> {
        self.lanes.get(self.lane)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Comes before a bucket takes any scratch memory.
    pub(super) fn begin(&mut self) -> Result<&mut Lane> {
        let lane = self.lanes.get(self.lane)?;
        if !std::mem::replace(&mut self.has_begun, true) {
            lane.reset()?;
        }
        Ok(lane)
    }

    /// With `starts`, an entry that is agreed on does what it can before its first message, unless
    /// that gains more from waiting for the rest of the group.
    ///
    /// # Safety
    ///
    /// This group's lane must have made its task, and the gradients and state in the task must be
    /// live and used by nothing else until [`Self::finish`] or [`Self::restart`] returns.
    pub(super) unsafe fn hold(&mut self, mut entry: Entry, starts: bool) -> Result<()> {
        let may_start = starts && entry.is_agreed && self.control.transport.world_size > 1;
        if may_start && self.lane()?.gain_together(&entry.task, 0) < Gain::Large {
            self.has_run = true;
            // SAFETY: the caller vouches for the task.
            let started = unsafe { self.lane()?.compute(&mut entry.task) };
            self.lanes.remember(started)?;
        }
        self.held.push(entry);
        Ok(())
    }

    /// Runs what is held, beside later buckets if the lane has a thread, and starts a new group.
    pub(super) fn release(&mut self) -> Result<()> {
        self.run(true)?;
        (self.lane, self.has_begun) = ((self.lane + 1) % self.lanes.count(), false);
        Ok(())
    }

    /// Runs all buckets so far to their ends.
    pub(super) fn finish(&mut self) -> Result<()> {
        self.run(false)?;
        self.lanes.finish()
    }

    /// Drops what is held. The next group takes the first lane, so that a bucket has the same lane
    /// in every step, and each lane's scratch memory settles.
    pub(super) fn restart(&mut self) {
        let _ = self.lanes.finish();
        self.held.clear();
        self.has_run = false;
        (self.lane, self.has_begun, self.control.scratch_bytes) = (0, false, 0);
    }

    /// Tells the other ranks of this one's error, and returns what all get.
    pub(super) fn fail(&mut self, position: &Position, error: Error) -> Error {
        self.lanes.check().err().unwrap_or_else(|| self.control(false).fail(position, error))
    }

    /// What any rank has. An error is one that all ranks have.
    pub(super) fn pool<T: Ord + Serialize + DeserializeOwned>(
        &mut self,
        position: &Position,
        own: Vec<T>,
    ) -> Result<BTreeSet<T>> {
        self.control(false).barrier(position)?;
        Ok(self.control.share(Ok(own))??.into_iter().flatten().collect())
    }

    /// Replaces f32 buffers by their means over ranks. An error is one that all ranks have.
    ///
    /// # Safety
    ///
    /// They must be live, and no task may be held or running.
    pub(super) unsafe fn average(
        &mut self,
        position: &Position,
        buffers: Vec<Buffer>,
    ) -> Result<()> {
        let mut pieces =
            buffers.into_iter().flat_map(|buffer| buffer.pieces(AVERAGED_AT_ONCE)).peekable();
        while pieces.peek().is_some() {
            let mut room = AVERAGED_AT_ONCE;
            let next = std::iter::from_fn(|| {
                let piece = pieces.next_if(|piece| piece.len <= room)?;
                room -= piece.len;
                Some(piece)
            });
            let planned =
                self.lane().and_then(|lane| lane.reset().and_then(|()| lane.mean_task(next)));
            let task = planned.map_err(|error| self.fail(position, error))?;
            let entry = Entry::new(position.clone(), task);
            let batch =
                self.lanes.get(self.lane)?.agree(&mut self.control, &mut vec![entry], 0, true)?;
            self.gate.iter().try_for_each(|gate| gate())?;
            // SAFETY: the caller vouches for the buffers.
            unsafe { self.lanes.launch(self.lane, batch, false) }?;
        }
        Ok(())
    }

    fn run(&mut self, may_overlap: bool) -> Result<()> {
        while !self.held.is_empty() {
            self.script.note_end_of_group();
            let asks = !self.script.is_followed;
            if asks {
                self.control(false);
            }
            let lane = self.lanes.get(self.lane)?;
            let batch = lane.agree(&mut self.control, &mut self.held, self.hold_bytes, asks)?;
            if asks {
                self.scratch_bytes = self.control.most_scratch_bytes();
            }
            self.gate.iter().try_for_each(|gate| gate())?;
            self.has_run = true;
            // SAFETY: see `hold`.
            unsafe { self.lanes.launch(self.lane, batch, may_overlap && self.held.is_empty()) }?;
        }
        Ok(())
    }
}
