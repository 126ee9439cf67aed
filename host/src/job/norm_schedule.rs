//! When to measure the state, and how much it may grow before that counts as a jump.
//!
//! Measuring takes a pass over the state and a wait for the device, so it is rare. It is needed
//! only after a step that the trainer has thrown away, or has clipped much harder than usual.

use serde::{Deserialize, Serialize};

/// A pass every so many steps adds under 1% to the cheapest step that has state.
const PERIOD: u64 = 32;
/// Young state grows quickly.
const EARLY_AGES: [u64; 3] = [1, 2, 8];
/// Clipping that halves a result this many times more often than usual has met a spike.
const HALVINGS_OF_A_SPIKE: u8 = 2;
/// So many may be usual from the start, as in a loop that divides by its number of passes.
const HALVINGS_AT_FIRST: u8 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NormSchedule {
    /// The steps that the trainer has applied since the hook began to compress.
    age: u64,
    measured_at: Option<u64>,
    /// How often clipping usually halves a result. Later steps pay a residual out under that
    /// clipping, so only what goes beyond it must come off the state.
    #[serde(default)]
    usual_halvings: Option<u8>,
    /// The halvings beyond that of a spike which the state still holds, or 0.
    #[serde(default)]
    pub spike_halvings: u8,
}

impl NormSchedule {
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

    /// The most that steady growth explains, for a slot that was so old when it was measured.
    pub fn steady_growth(&self, slot_age: u64) -> f64 {
        let measured_at = self.measured_at.unwrap_or(0);
        let then = slot_age.min(measured_at);
        let now = then + self.age.saturating_sub(measured_at);
        (now as f64 / then.max(1) as f64).max(1.0)
    }

    /// Takes what the last result was multiplied by, and returns whether that shows a spike.
    pub fn note_clipping(&mut self, factor: f64) -> bool {
        let halvings = -factor.log2().round().min(0.0) as u8;
        // Where there is no history, only state that is new has nothing to lose.
        let assumed = if self.age <= 1 { halvings.min(HALVINGS_AT_FIRST) } else { halvings };
        let usual = self.usual_halvings.unwrap_or(assumed);
        // One halving at a time, so that several bad batches in a row all count.
        let nearer = halvings.clamp(usual.saturating_sub(1), usual.saturating_add(1));
        self.usual_halvings = Some(self.usual_halvings.map_or(halvings, |_| nearer));
        let is_spike = halvings.saturating_sub(usual) >= HALVINGS_OF_A_SPIKE;
        if is_spike {
            self.spike_halvings = self.spike_halvings.max(halvings - usual);
        }
        is_spike
    }

    pub fn discard_step(&mut self) {
        self.age = self.age.saturating_sub(1);
    }
}
