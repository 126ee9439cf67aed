//! What the host does around a hook's work. Each guard has its own state, and a step calls them in a
//! fixed order, so that their exchanges match on all ranks.

pub mod capture;
pub mod fallback;
pub mod faults;
pub mod flush;
pub mod layers;
mod link;
pub mod residuals;
pub mod results;
pub mod spikes;
pub mod timings;

use std::collections::BTreeMap;

use crate::Layer;
use crate::backend::Arena;
use crate::job::norm_schedule::NormSchedule;

/// The guards' state that outlasts a step.
#[derive(Default)]
pub struct Guards {
    pub norm_schedule: NormSchedule,
    pub timer: timings::StepTimer,
    pub capture: Option<capture::TraceCapture>,
    /// For [`fallback::Backups`], so that a steady step allocates none.
    pub backup_memory: Arena,
    /// Each parameter's latest measurement, by its index.
    pub layers: BTreeMap<usize, Layer>,
}
