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
}

impl Peaks {
    pub fn add(&self, usage: &Usage) {
        for (limit, limits::Peak { used, allowed }) in measured(usage) {
            self.lock().note(limit, used, allowed);
        }
    }

    pub fn finish(&self) -> Vec<PeakUsage> {
        let named = |(limit, limits::Peak { used, allowed })| PeakUsage {
            limit: Limit::key(limit),
            used,
            allowed,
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
    pub fn cells(&self) -> [String; 4] {
        let amount = |amount: f64| match self.limit {
            key if key.contains("bytes") => text::bytes(amount),
            key if key.contains("seconds") => format!("{} s", figure(amount)),
            _ if amount < 1e6 => format!("{amount:.0}"),
            _ => figure(amount),
        };
        let share = if self.used == 0.0 { 0.0 } else { 100.0 * self.used / self.allowed };
        let share =
            if share > 0.0 && share < 0.1 { "<0.1%".into() } else { format!("{share:.1}%") };
        [self.limit.into(), amount(self.used), amount(self.allowed), share]
    }
}
