//! Agreements that have no plan to run.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::control::Topic;
use super::gather::{groups, share};
use super::header::{FAILED, Phase, REFUSED, RELAYED};
use super::{Control, Position};
use crate::stats::timed;
use crate::{DType, Error, Operator, Result, text};

impl Control {
    /// Waits for all ranks, and brings out a fault from the last plan.
    pub fn barrier(&mut self, position: &Position) -> Result<()> {
        self.compare(position, Phase::Barrier, 0).map(drop)
    }

    /// Takes this rank's turn in an agreement with an error, and returns what all ranks get.
    pub fn fail(&mut self, position: &Position, error: Error) -> Error {
        self.exchange(position, Topic::Error(error.clone(), FAILED)).err().unwrap_or(error)
    }

    /// Like [`Control::fail`], from a rank that has not touched its state.
    pub fn refuse(&mut self, position: &Position, error: Error) -> Error {
        self.exchange(position, Topic::Error(error.clone(), REFUSED)).err().unwrap_or(error)
    }

    /// Like [`Control::fail`], with an error that another group has agreed on, and its refusals.
    pub fn relay(&mut self, position: &Position, error: Error, refusals: usize) -> Error {
        match (self.exchange(position, Topic::Relayed(error.clone(), refusals)), error) {
            // The first link to fail says best why.
            (Err(Error::Transport(_)), first @ Error::Transport(_)) if !self.was_relayed() => first,
            (outcome, error) => outcome.err().unwrap_or(error),
        }
    }

    /// How many ranks refused in the last exchange.
    pub fn refusals(&self) -> usize {
        let refusals = self.headers.iter().map(|header| match header.failed {
            RELAYED => header.packing as usize,
            failed => usize::from(failed == REFUSED),
        });
        refusals.fold(0, usize::saturating_add)
    }

    /// After a barrier, gives every rank's value, or their errors as one. The outer error is the link's.
    pub fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T>,
    ) -> Result<Result<Vec<T>>> {
        share(&mut **self.transport.lock(), own)
    }

    /// After a barrier, replaces each number by its sum over ranks.
    pub fn sum(&mut self, numbers: &mut [f32]) -> Result<()> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(numbers);
        if bytes.is_empty() {
            return Ok(());
        }
        self.stats.control_bytes += bytes.len() as u64;
        let sum = || self.transport.lock().all_reduce(bytes, DType::F32, Operator::Sum);
        timed(&mut self.stats.seconds.agree, sum)
    }

    /// Whether all ranks have a script for the step, and the same one.
    pub fn open(&mut self, position: &Position, script: Option<u64>) -> Result<bool> {
        let own = script.map_or(0, |digest| digest.max(1));
        Ok(self.compare(position, Phase::Opening, own)?.all(|other| other == own) && own != 0)
    }

    /// The largest of the ranks' numbers, if all want to look at the state now. If not, they all
    /// will before the next step.
    pub fn all_inspect(&mut self, position: &Position, own: u8) -> Result<Option<u8>> {
        let largest = self.compare(position, Phase::Inspection, own.into())?.max();
        let all_do = self.headers.iter().all(|header| header.phase == Phase::Inspection as u8);
        Ok(largest.filter(|_| all_do).map(|number| number as u8))
    }

    /// Turns this rank's marks on the model's parameters into whether any rank has marked each.
    pub fn marked_anywhere(&mut self, position: &Position, marks: &mut [bool]) -> Result<()> {
        if self.marks.is_empty() {
            // Headers must have one size on all ranks, so all must be known to be here.
            self.compare(position, Phase::Marks, 0).map(drop)?;
        }
        let byte = |marks: &[bool]| marks.iter().rfold(0, |byte, &mark| byte << 1 | u8::from(mark));
        self.marks = marks.chunks(8).map(byte).collect();
        self.compare(position, Phase::Marks, 0).map(drop)?;
        let mut any = self.marks.clone();
        for bytes in self.all_marks() {
            any.iter_mut().zip(bytes).for_each(|(any, byte)| *any |= byte);
        }
        for (index, mark) in marks.iter_mut().enumerate() {
            *mark = any[index / 8] >> (index % 8) & 1 != 0;
        }
        Ok(())
    }

    /// Fails the hook unless all ranks that have a checksum of their result have the same.
    pub fn compare_results(&mut self, position: &Position, checksum: Option<u64>) -> Result<()> {
        let own = checksum.map_or(0, |checksum| checksum.max(1));
        let ranks = self.transport.names.clone();
        let mut groups =
            groups(ranks.iter().copied().zip(self.compare(position, Phase::Barrier, own)?));
        groups.retain(|&(checksum, _)| checksum != 0);
        let [(_, odd), .., (_, usual)] = &groups[..] else { return Ok(()) };
        Err(Error::Hook(format!(
            "the hook {} gave {} another result than {} at step {}, so the replicas may have drifted apart since the last check; go on from one rank's weights, and test the hook with `gradhook check`",
            position.hook,
            text::ranks(odd),
            text::ranks(usual),
            position.step
        )))
    }

    fn compare(
        &mut self,
        position: &Position,
        phase: Phase,
        own: u64,
    ) -> Result<impl Iterator<Item = u64>> {
        self.exchange(position, Topic::Number(phase, own))?;
        Ok(self.headers.iter().map(|header| header.packing))
    }
}
