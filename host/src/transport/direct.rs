//! Collectives built on all-to-all, in which each rank sends straight to every other.
//!
//! A ring waits for a round trip at each hop. On 8 ranks at two sites, Gloo's all-reduce takes
//! about 14 round trips, its all-gather 7, and its all-to-all 1.

#[cfg(test)]
mod tests;

use super::combine::combine;
use super::{DeviceLink, Operator, Transport};
use crate::{DType, Error, Result};

/// A rank gets a message from every peer at once. With more peers than this, the burst may
/// overflow a switch's buffers, and one lost packet costs more than a ring's hops.
const MAX_RANKS: usize = 64;
/// An all-reduce or a broadcast takes one exchange if all ranks' copies together fit in this.
/// That sends more than a ring does, but at most 8 ms more at 1 Gbit/s: less than the round trip
/// to a far site that it saves.
const ONE_EXCHANGE_BYTES: usize = 1 << 20;
/// The largest all-reduce that takes two exchanges, in which a rank sends as much as in a ring.
/// Beyond it bandwidth counts for more than round trips, and a ring needs no copies.
const TWO_EXCHANGES_BYTES: usize = 8 << 20;
/// The largest result of a direct all-gather. A rank sends as much as in a ring, so this only
/// bounds the buffer, which holds a copy for each rank.
const GATHERED_BYTES: usize = 32 << 20;

/// Turns small collectives into one or two all-to-alls of another transport, and leaves the rest
/// to it. The choice depends on sizes and the number of ranks alone, so all ranks make the same.
/// Its own sums go in rank order.
pub struct Direct<T> {
    inner: T,
    send: AlignedBytes,
    receive: AlignedBytes,
    /// Where each rank's part of `receive` starts. Kept so that a call allocates nothing.
    addresses: Vec<usize>,
}

/// Bytes that are aligned for any dtype, and only ever grow.
#[derive(Default)]
struct AlignedBytes(Vec<u64>);

impl AlignedBytes {
    fn first(&mut self, bytes: usize) -> &mut [u8] {
        let words = bytes.div_ceil(size_of::<u64>());
        if self.0.len() < words {
            self.0 = vec![0; words];
        }
        &mut bytemuck::cast_slice_mut(&mut self.0)[..bytes]
    }

    fn repeat(&mut self, part: &[u8], times: usize) -> &[u8] {
        let all = self.first(part.len() * times);
        (0..times).for_each(|at| all[at * part.len()..][..part.len()].copy_from_slice(part));
        all
    }
}

impl<T: Transport> Direct<T> {
    /// All ranks of a group must wrap their transports, or none.
    pub fn new(inner: T) -> Self {
        Self {
            inner,
            send: AlignedBytes::default(),
            receive: AlignedBytes::default(),
            addresses: Vec::new(),
        }
    }

    fn is_direct(&self, bytes: usize, limit: usize) -> bool {
        (2..=MAX_RANKS).contains(&self.world_size()) && (1..=limit).contains(&bytes)
    }

    fn fits_one_exchange(&self, data: &[u8]) -> bool {
        self.is_direct(data.len().saturating_mul(self.world_size()), ONE_EXCHANGE_BYTES)
    }

    /// Leaves every rank's `data` in `receive`, and returns it.
    fn gather(&mut self, data: &[u8]) -> Result<&[u8]> {
        let send = self.send.repeat(data, self.inner.world_size());
        let receive = self.receive.first(send.len());
        self.inner.all_to_all(send, receive)?;
        Ok(receive)
    }

    /// Overwrites each rank's part of `receive` with the combination of all parts.
    fn combine_parts(&mut self, part_bytes: usize, dtype: DType, operator: Operator) {
        let ranks = self.world_size();
        let start = self.receive.first(part_bytes * ranks).as_mut_ptr() as usize;
        self.addresses.clear();
        self.addresses.extend((0..ranks).map(|rank| start + rank * part_bytes));
        // SAFETY: the parts lie in `receive`, which is aligned and borrowed, and `all_reduce` has
        // checked that they are whole elements.
        unsafe { combine(&self.addresses, 0..part_bytes / dtype.size(), dtype, operator) };
    }

    /// Each rank combines one part of everyone's data, and then sends the result to all.
    fn reduce_in_parts(&mut self, data: &mut [u8], dtype: DType, operator: Operator) -> Result<()> {
        let ranks = self.world_size();
        let part_bytes = data.len().div_ceil(ranks).next_multiple_of(dtype.size());
        let (bytes, padded_bytes) = (data.len(), part_bytes * ranks);
        if bytes == padded_bytes {
            self.inner.all_to_all(data, self.receive.first(bytes))?;
            self.combine_parts(part_bytes, dtype, operator);
            return self.inner.all_to_all(self.receive.first(bytes), data);
        }
        let padded = self.send.first(padded_bytes);
        padded[..bytes].copy_from_slice(data);
        padded[bytes..].fill(0);
        self.inner.all_to_all(padded, self.receive.first(padded_bytes))?;
        self.combine_parts(part_bytes, dtype, operator);
        let padded = self.send.first(padded_bytes);
        self.inner.all_to_all(self.receive.first(padded_bytes), padded)?;
        data.copy_from_slice(&padded[..bytes]);
        Ok(())
    }
}

impl<T: Transport> Transport for Direct<T> {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn world_size(&self) -> usize {
        self.inner.world_size()
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, operator: Operator) -> Result<()> {
        let bytes = data.len();
        if !bytes.is_multiple_of(dtype.size()) {
            Err(Error::Usage(format!(
                "an all-reduce needs whole elements of {dtype}, and got {bytes} bytes"
            )))
        } else if self.fits_one_exchange(data) {
            self.gather(data)?;
            self.combine_parts(bytes, dtype, operator);
            data.copy_from_slice(self.receive.first(bytes));
            Ok(())
        } else if self.is_direct(bytes, TWO_EXCHANGES_BYTES) {
            self.reduce_in_parts(data, dtype, operator)
        } else {
            self.inner.all_reduce(data, dtype, operator)
        }
    }

    fn all_gather(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        let ranks = self.world_size();
        let (needed, found) = (send.len().saturating_mul(ranks), receive.len());
        if found != needed {
            Err(Error::Usage(format!("an all-gather needs room for {needed} bytes, not {found}")))
        } else if self.is_direct(needed, GATHERED_BYTES) {
            self.inner.all_to_all(self.send.repeat(send, ranks), receive)
        } else {
            self.inner.all_gather(send, receive)
        }
    }

    fn all_to_all(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.inner.all_to_all(send, receive)
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        let (bytes, ranks) = (data.len(), self.world_size());
        if root >= ranks {
            Err(Error::Usage(format!("a broadcast's root must be below {ranks}, not {root}")))
        } else if self.fits_one_exchange(data) {
            let all = self.gather(data)?;
            data.copy_from_slice(&all[root * bytes..][..bytes]);
            Ok(())
        } else {
            self.inner.broadcast(data, root)
        }
    }

    fn split(&mut self, ranks: &[usize]) -> Result<Box<dyn Transport>> {
        self.inner.split(ranks)
    }

    fn abort(&mut self, error: &Error) {
        self.inner.abort(error);
    }

    fn device_link(&mut self) -> Option<&mut dyn DeviceLink> {
        self.inner.device_link()
    }
}
