//! Which rung holds from which step on, as in `0:int4,20:low-rank-6`.

use std::fmt;

use crate::ladder::LADDER;

/// Steps, in rising order, each with its rung.
#[derive(Default)]
pub struct Schedule(Vec<(u64, usize)>);

impl Schedule {
    /// A rung without a step holds from step 0.
    pub fn parse(text: &str) -> Option<Self> {
        let entry = |entry: &str| {
            let (step, name) = entry.split_once(':').unwrap_or(("0", entry));
            let rung = LADDER.iter().position(|rung| rung.name == name.trim())?;
            Some((step.trim().parse().ok()?, rung))
        };
        let entries: Vec<_> = text.split(',').map(entry).collect::<Option<_>>()?;
        entries.is_sorted_by(|earlier, later| earlier.0 < later.0).then_some(Self(entries))
    }

    /// Steps before the first entry are exact.
    pub fn rung_at(&self, step: u64) -> usize {
        self.0.iter().rfind(|&&(from, _)| from <= step).map_or(0, |&(_, rung)| rung)
    }

    /// For steps that the trainer has taken back.
    pub fn forget_from(&mut self, step: u64) {
        self.0.retain(|&(from, _)| from < step);
    }

    pub fn set_from(&mut self, step: u64, rung: usize) {
        self.forget_from(step);
        self.0.push((step, rung));
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.0.iter().map(|&(step, rung)| format!("{step}:{}", LADDER[rung].name));
        f.write_str(&Vec::from_iter(entries).join(","))
    }
}
