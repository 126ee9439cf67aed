//! Virtual addresses, for memory that may be elsewhere each time that a plan runs: the bucket, its
//! status words and its scratch. State stays where it is, and has its real address.

use smallvec::SmallVec;

use super::{Flag, VECTOR_BYTES};

/// A cache line, which is also enough for any dtype.
pub const SCRATCH_ALIGNMENT: usize = 64;
/// The status words, the loss scale, and a word for the backend.
pub const CONTROL_BYTES: usize = (Flag::COUNT + 2) * size_of::<f32>();

// No real address has the top bit set.
pub(super) const CONTROL: usize = 0b100 << 61;
const BUCKET: usize = 0b101 << 61;
const SCRATCH: usize = 0b110 << 61;
const OFFSET: usize = (1 << 61) - 1;

/// The virtual address of a bucket, which is as aligned as the real one.
pub fn virtual_bucket(address: usize) -> usize {
    BUCKET + address % VECTOR_BYTES
}

/// Takes `bytes` at the end of a bucket's scratch memory.
pub(super) fn take_scratch(scratch_bytes: &mut usize, bytes: usize) -> usize {
    let address = SCRATCH + *scratch_bytes;
    *scratch_bytes += bytes.max(1).next_multiple_of(SCRATCH_ALIGNMENT);
    address
}

/// Where one bucket's virtual addresses really are.
#[derive(Clone, Debug)]
pub struct Placement {
    pub control: usize,
    bucket: usize,
    /// Where each block starts in the bucket's scratch, and in memory.
    blocks: SmallVec<[(usize, usize); 2]>,
    scratch_bytes: usize,
}

impl Placement {
    pub fn new(control: usize, bucket: usize) -> Self {
        let bucket = bucket - bucket % VECTOR_BYTES;
        Self { control, bucket, blocks: SmallVec::new(), scratch_bytes: 0 }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// Places the scratch that the bucket's next plan has taken.
    pub fn add_scratch(&mut self, address: usize, bytes: usize) {
        // Each task copies the list, so it must not grow with every read.
        let follows =
            |&(start, block): &(usize, usize)| block + (self.scratch_bytes - start) == address;
        if !self.blocks.last().is_some_and(follows) {
            self.blocks.push((self.scratch_bytes, address));
        }
        self.scratch_bytes += bytes;
    }

    pub fn resolve(&self, address: usize) -> usize {
        let offset = address & OFFSET;
        match address - offset {
            CONTROL => self.control + offset,
            BUCKET => self.bucket + offset,
            SCRATCH => {
                let after = self.blocks.partition_point(|&(start, _)| start <= offset);
                let (start, block) = self.blocks[after - 1];
                block + (offset - start)
            }
            _ => address,
        }
    }
}
