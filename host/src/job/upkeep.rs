//! When to measure the state, and how much it may grow before that counts as a jump.
//!
//! Measuring takes a pass over the state and a wait for the device, so it is rare. It is needed
//! only after a step that the trainer has thrown away.

use serde::{Deserialize, Serialize};

/// A pass every so many steps adds under 1% to the cheapest step that has state.
const PERIOD: u64 = 32;
/// Young state grows quickly.
const EARLY_AGES: [u64; 3] = [1, 2, 8];
/// A slot that is this many times larger than steady growth explains has jumped.
const JUMP: f64 = 4.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upkeep {
    /// The steps that the trainer has applied since the hook began to compress.
    age: u64,
    measured_at: Option<u64>,
}

impl Upkeep {
    /// For state that is about to grow in another way.
    pub fn restart(&mut self) {
        (self.age, self.measured_at) = (0, None);
    }

    pub fn end_step(&mut self) {
        self.age = self.age.saturating_add(1);
    }

    pub fn is_measurement_due(&self) -> bool {
        let is_due = self.age.is_multiple_of(PERIOD) || EARLY_AGES.contains(&self.age);
        is_due && self.measured_at != Some(self.age)
    }

    /// Returns the steps since the last one.
    pub fn note_measurement(&mut self) -> u64 {
        self.age.saturating_sub(self.measured_at.replace(self.age).unwrap_or(0))
    }

    /// How many times its usual norm a slot may have, if it was so old when that was measured.
    pub fn allowed_growth(&self, slot_age: u64) -> f64 {
        let measured_at = self.measured_at.unwrap_or(0);
        let then = slot_age.min(measured_at);
        let now = then + self.age.saturating_sub(measured_at);
        JUMP * (now as f64 / then.max(1) as f64).max(1.0)
    }

    pub fn discard_step(&mut self) {
        self.age = self.age.saturating_sub(1);
    }
}
