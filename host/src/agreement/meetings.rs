//! Agreements that have no plan to run.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exchange::Offer;
use super::gather::{groups, share};
use super::header::REFUSED;
use super::{Lane, Place};
use crate::transport::Operator;
use crate::{DType, Error, Result, text};

impl Lane {
    /// Waits for all ranks, and brings out a fault from the last plan.
    pub fn meet(&mut self, place: &Place) -> Result<()> {
        self.compare(place, 0).map(drop)
    }

    /// Like [`Lane::fail`], from a rank that has not touched its state.
    pub fn refuse(&mut self, place: &Place, error: Error) -> Error {
        self.exchange(place, Offer::Error(error.clone(), REFUSED)).err().unwrap_or(error)
    }

    /// Whether the last agreement left every rank's state as it was.
    pub fn all_refused(&self) -> bool {
        self.headers.iter().all(|header| header.failed == REFUSED)
    }

    /// After a meeting, gives every rank's value, or their errors as one. The outer error is the link's.
    pub fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T>,
    ) -> Result<Result<Vec<T>>> {
        share(&mut *self.transport, own)
    }

    /// Turns this rank's marks on a bucket's parameters into whether any rank has marked each.
    pub fn marked_anywhere(&mut self, place: &Place, own: &[bool]) -> Result<Vec<bool>> {
        let has_all = own.iter().all(|&marked| marked);
        if self.compare(place, has_all.into())?.any(|has_all| has_all != 0) {
            return Ok(vec![true; own.len()]);
        }
        let mut marks: Vec<u8> = own.iter().map(|&marked| marked.into()).collect();
        self.transport.all_reduce(&mut marks, DType::U8, Operator::Max)?;
        self.stats.control_bytes += marks.len() as u64;
        Ok(marks.into_iter().map(|mark| mark != 0).collect())
    }

    /// Fails the hook unless all ranks that have a checksum of their result have the same.
    pub fn compare_results(&mut self, place: &Place, checksum: Option<u64>) -> Result<()> {
        let own = checksum.map_or(0, |checksum| checksum.max(1));
        let mut groups = groups(self.compare(place, own)?);
        groups.retain(|&(checksum, _)| checksum != 0);
        let [(_, odd), .., (_, usual)] = &groups[..] else { return Ok(()) };
        Err(Error::Hook(format!(
            "the hook {} gave {} another result than {} at step {}, so the replicas may have drifted apart since the last check; go on from one rank's weights, and test the hook with `gradhook check`",
            place.hook,
            text::ranks(odd),
            text::ranks(usual),
            place.step
        )))
    }

    fn compare(&mut self, place: &Place, own: u64) -> Result<impl Iterator<Item = u64>> {
        self.exchange(place, Offer::Number(own))?;
        Ok(self.headers.iter().map(|header| header.packing))
    }
}
