//! The header that ranks exchange before any collective runs, and what follows from it.

use crate::Kernels;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Header {
    /// 0, [`FAILED`], [`REFUSED`] or [`RELAYED`].
    pub failed: u8,
    pub phase: u8,
    /// A bit for each kind of [`Kernels`] that its plans were compiled to.
    pub kernels: u8,
    /// [`HAS_STATE`] and the bits that follow it.
    pub facts: u8,
    /// How many plans it is about.
    pub plans: u32,
    /// What this rank's buckets have taken so far in the step.
    pub scratch_bytes: u64,
    pub step: u64,
    pub epoch: u64,
    /// A digest of the buckets' parameters.
    pub layout: u64,
    /// A digest of the collectives in program order: kind, operator, root, dtype and count.
    pub calls: u64,
    /// A digest of how they were packed into messages. With no plan, a number to compare.
    pub packing: u64,
}

/// This rank has an error to tell.
pub const FAILED: u8 = 1;
/// The same, and no fallback can mend it.
pub const REFUSED: u8 = 2;
/// It passes on what another group of ranks has agreed on. `packing` counts those that refused.
pub const RELAYED: u8 = 3;

pub const HAS_STATE: u8 = 1;
/// The next step can replay all of this one's buckets so far.
pub const IS_REPEATABLE: u8 = 2;
/// It knows of a step that was not applied, after which the state has not been looked at.
pub const SUSPECTS_STATE: u8 = 4;
/// An overflow that no peer saw has zeroed some of its state.
pub const HAS_LOST_STATE: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Read,
    Buckets,
    Barrier,
    /// Asks whether the step can repeat the last one's signature.
    Opening,
    /// Tells which parameters were used.
    UsedMask,
    /// Asks to look at the state before the step starts.
    Inspection,
}

/// What all ranks do about their proposals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Run,
    /// Propose only the first so many, which some rank must finish before it can record another.
    Fewer(usize),
    /// Give each collective a message, since local work between them grouped them differently.
    Repack,
    /// Use interpreted kernels, since some rank can't generate its own.
    Interpret,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Go(Decision),
    /// Only some ranks know in time that the state is suspect. The others send their header again.
    Postponed,
    Failed,
    DifferentSteps,
    DifferentEpochs,
    DifferentWork,
}

/// Every rank sees the same headers, and so reaches the same verdict.
pub fn judge(headers: &[Header]) -> Verdict {
    let differ = |field: fn(&Header) -> u64| {
        headers.iter().any(|header| field(header) != field(&headers[0]))
    };
    let any_has =
        |kind: Kernels| headers.iter().any(|header| header.kernels >> kind as u8 & 1 != 0);
    if headers.iter().any(|header| header.failed != 0) {
        Verdict::Failed
    } else if differ(|header| header.step) {
        Verdict::DifferentSteps
    } else if differ(|header| header.epoch) {
        Verdict::DifferentEpochs
    } else if differ(|header| header.phase.into()) {
        let inspects = headers.iter().any(|header| header.phase == Phase::Inspection as u8);
        if inspects { Verdict::Postponed } else { Verdict::DifferentWork }
    } else if differ(|header| header.plans.into()) {
        let fewest = headers.iter().map(|header| header.plans as usize).min();
        Verdict::Go(Decision::Fewer(fewest.unwrap_or(0)))
    } else if differ(|header| header.layout) || differ(|header| header.calls) {
        Verdict::DifferentWork
    } else if differ(|header| header.packing) {
        Verdict::Go(Decision::Repack)
    } else if any_has(Kernels::Generated) && any_has(Kernels::Interpreted) {
        Verdict::Go(Decision::Interpret)
    } else {
        Verdict::Go(Decision::Run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_odd_rank_decides_wherever_it_is() {
        let usual = Header { plans: 3, ..Header::default() };
        let cases = [
            (usual, Verdict::Go(Decision::Run)),
            (Header { scratch_bytes: 1, facts: 1, ..usual }, Verdict::Go(Decision::Run)),
            (Header { packing: 1, ..usual }, Verdict::Go(Decision::Repack)),
            (Header { calls: 1, packing: 1, ..usual }, Verdict::DifferentWork),
            (Header { layout: 1, ..usual }, Verdict::DifferentWork),
            (Header { plans: 2, layout: 1, calls: 1, ..usual }, Verdict::Go(Decision::Fewer(2))),
            (Header { phase: 1, plans: 1, ..usual }, Verdict::DifferentWork),
            (Header { phase: Phase::Inspection as u8, ..usual }, Verdict::Postponed),
            (Header { epoch: 1, calls: 1, ..usual }, Verdict::DifferentEpochs),
            (Header { step: 1, layout: 1, ..usual }, Verdict::DifferentSteps),
            (Header { failed: 1, step: 1, ..usual }, Verdict::Failed),
        ];
        for (odd, verdict) in cases {
            for rank in 0..3 {
                let mut headers = [usual; 3];
                headers[rank] = odd;
                assert_eq!(judge(&headers), verdict);
            }
        }
    }
}
