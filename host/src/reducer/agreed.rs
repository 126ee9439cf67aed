//! A bucket's last plan, which all ranks will run.

use crate::Result;
use crate::agreement::{Bound, Lane, Place};
use crate::plan::{BufferId, Buffers, Gradient};
use crate::sandbox::state::{Lease, Slot};

pub struct Agreed {
    pub plan: Bound,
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
        if let Err(error) = unsafe { lane.run(&plan) } {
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
        let outputs = self.outputs.iter().map(|&id| &buffers[id]);
        let regions: Vec<_> =
            outputs.filter_map(|output| output.address.map(|at| at..at + output.bytes())).collect();
        // SAFETY: the caller vouches for the outputs.
        let checksum = unsafe { lane.backend.checksum(&regions) }?;
        lane.compare_results(&self.place, (!self.abstains).then_some(checksum))
    }
}
