//! How close a hook comes to each limit, over all ranks and runs.

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;

use crate::limits::{self, Limit, Usage};
use crate::text::{self, figure};

#[derive(Default)]
pub struct Peaks(Mutex<Usage>);

#[derive(Serialize)]
pub struct PeakUsage {
    limit: &'static str,
    used: f64,
    allowed: f64,
    /// The largest share of the limit with large tensors, many ranks or the user's model.
    share_at_size: Option<f64>,
}

impl Peaks {
    pub fn add(&self, usage: &Usage) {
        for (limit, limits::Peak { used, allowed }) in measured(usage) {
            self.lock().note(limit, used, allowed);
        }
    }

    pub fn finish(&self, at_size: &Self) -> Vec<PeakUsage> {
        let share =
            |peak: limits::Peak| if peak.used == 0.0 { 0.0 } else { peak.used / peak.allowed };
        let named = |(limit, limits::Peak { used, allowed })| PeakUsage {
            limit: Limit::key(limit),
            used,
            allowed,
            share_at_size: at_size.lock().peak(limit).map(share),
        };
        measured(&self.lock()).map(named).collect()
    }

    fn lock(&self) -> MutexGuard<'_, Usage> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn measured(usage: &Usage) -> impl Iterator<Item = (Limit, limits::Peak)> {
    Limit::ALL.into_iter().filter_map(|limit| Some((limit, usage.peak(limit)?)))
}

impl PeakUsage {
    pub fn cells(&self) -> [String; 5] {
        let amount = |amount: f64| match self.limit {
            key if key.contains("bytes") => text::bytes(amount),
            key if key.contains("seconds") => format!("{} s", figure(amount)),
            _ if amount < 1e6 => format!("{amount:.0}"),
            _ => figure(amount),
        };
        let percent = |share: f64| match share > 0.0 && share < 0.001 {
            true => "<0.1%".into(),
            false => format!("{:.1}%", 100.0 * share),
        };
        let share = percent(if self.used == 0.0 { 0.0 } else { self.used / self.allowed });
        let at_size = self.share_at_size.map(percent).unwrap_or_default();
        [self.limit.into(), amount(self.used), amount(self.allowed), share, at_size]
    }
}
