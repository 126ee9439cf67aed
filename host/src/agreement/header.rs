//! The header that ranks exchange before any collective runs, and what follows from it.

use crate::Kernels;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Header {
    /// 0, [`FAILED`] or [`REFUSED`].
    pub failed: u32,
    pub phase: u16,
    /// The [`Kernels`] that its plan was compiled to. With no plan, the CPU's.
    pub kernels: u16,
    pub step: u64,
    pub epoch: u64,
    /// A digest of the bucket's parameters.
    pub layout: u64,
    /// A digest of the collectives in program order: kind, operator, root, dtype and count.
    pub calls: u64,
    /// A digest of how they were packed into messages. With no plan, a number to compare.
    pub packing: u64,
}

/// This rank has an error to tell.
pub const FAILED: u32 = 1;
/// The same, and it has not touched its state.
pub const REFUSED: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Read,
    EndOfBucket,
    BetweenBuckets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Run,
    /// The collectives match, but local work between them grouped them differently.
    Repack,
    /// Some ranks have generated kernels, and others can't.
    Interpret,
    Failed,
    DifferentSteps,
    DifferentEpochs,
    DifferentBuckets,
    DifferentCalls,
}

/// Every rank sees the same headers, and so reaches the same verdict.
pub fn judge(headers: &[Header]) -> Verdict {
    let differ = |field: fn(&Header) -> u64| {
        headers.iter().any(|header| field(header) != field(&headers[0]))
    };
    let any_has = |kind: Kernels| headers.iter().any(|header| header.kernels == kind as u16);
    if headers.iter().any(|header| header.failed != 0) {
        Verdict::Failed
    } else if differ(|header| header.step) {
        Verdict::DifferentSteps
    } else if differ(|header| header.epoch) {
        Verdict::DifferentEpochs
    } else if differ(|header| header.layout) {
        Verdict::DifferentBuckets
    } else if differ(|header| header.calls) || differ(|header| header.phase.into()) {
        Verdict::DifferentCalls
    } else if differ(|header| header.packing) {
        Verdict::Repack
    } else if any_has(Kernels::Generated) && any_has(Kernels::Interpreted) {
        Verdict::Interpret
    } else {
        Verdict::Run
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_odd_rank_decides_wherever_it_is() {
        let usual = Header::default();
        let cases = [
            (usual, Verdict::Run),
            (Header { packing: 1, ..usual }, Verdict::Repack),
            (Header { calls: 1, packing: 1, ..usual }, Verdict::DifferentCalls),
            (Header { phase: 1, ..usual }, Verdict::DifferentCalls),
            (Header { layout: 1, calls: 1, ..usual }, Verdict::DifferentBuckets),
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
