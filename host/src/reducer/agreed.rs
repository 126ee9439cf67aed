//! A bucket's last plan, which all ranks will run.

use xxhash_rust::xxh3::Xxh3Default;

use crate::Result;
use crate::agreement::{Lane, Place};
use crate::plan::{BufferId, Buffers, Gradient, Plan};
use crate::sandbox::state::{Lease, Slot};

/// A result is hashed in pieces that stay in the cache.
const PIECE_BYTES: usize = 1 << 18;

pub struct Agreed {
    pub plan: Plan,
    pub buffers: Buffers,
    pub check: Option<ResultCheck>,
    /// State that this plan is the last to use.
    pub retired: Vec<Slot>,
    pub lease: Lease,
}

impl Agreed {
    /// # Safety
    ///
    /// `lane` must be the one that made the plan, and the bucket must still be borrowed.
    pub unsafe fn run(self, lane: &mut Lane) -> Result<()> {
        let Self { plan, buffers, check, retired, lease } = self;
        // SAFETY: the lease keeps the state for this plan, and the caller vouches for the rest.
        if let Err(error) = unsafe { lane.run(&plan, &buffers) } {
            // A collective that was given up may still write to them.
            std::mem::forget(retired);
            return Err(error);
        }
        drop((retired, lease));
        // SAFETY: the run has defined the outputs.
        check.map_or(Ok(()), |check| unsafe { check.run(lane, &buffers) })
    }
}

/// Compares the hook's outputs between ranks.
pub struct ResultCheck {
    place: Place,
    outputs: Vec<BufferId>,
    /// A rank that has run out of data has a stale loss scale, and so another result.
    abstains: bool,
}

impl ResultCheck {
    pub fn new<'a>(
        place: &Place,
        gradients: impl Iterator<Item = &'a Gradient>,
        abstains: bool,
    ) -> Self {
        let outputs = gradients.map(|gradient| gradient.output.buffer).collect();
        Self { place: place.clone(), outputs, abstains }
    }

    /// # Safety
    ///
    /// The outputs must be live and defined, and used by nothing else.
    pub unsafe fn run(self, lane: &mut Lane, buffers: &Buffers) -> Result<()> {
        lane.backend.wait(&mut *lane.transport)?;
        let (mut digest, mut piece) = (Xxh3Default::new(), Vec::new());
        for output in self.outputs.iter().map(|&id| &buffers[id]) {
            let Some(address) = output.address else { continue };
            for start in (0..output.bytes()).step_by(PIECE_BYTES) {
                piece.resize(PIECE_BYTES.min(output.bytes() - start), 0);
                // SAFETY: the piece lies inside the output.
                unsafe { lane.backend.copy_out(address + start, &mut piece) }?;
                digest.update(&piece);
            }
        }
        lane.compare_results(&self.place, (!self.abstains).then(|| digest.digest()))
    }
}
