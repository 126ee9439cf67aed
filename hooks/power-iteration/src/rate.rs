//! The metric `compression_rate`, and the log line that reports it.

use gradhook_sdk::*;

#[derive(Default)]
pub struct CompressionRate {
    /// No earlier step has been counted.
    is_first_count: bool,
}

impl CompressionRate {
    /// Compression begins at the step `start`, and is logged every `frequency` steps.
    pub fn begin_step(&mut self, start: u64, frequency: u64) {
        let Some(compressed_steps) = step().checked_sub(start) else { return };
        let (before, after) = add_to_totals(0, 0);
        self.is_first_count = after == 0.0;
        if self.is_first_count {
            // Only this step's `reduce` sets the rate, which a replay would keep as it was.
            return calls_change();
        }
        let rate = before / after;
        set_metric("compression_rate", rate);
        if compressed_steps > 0 && (compressed_steps - 1).is_multiple_of(frequency) {
            log(Level::Info, &format!("sent {after} of {before} elements, {rate:.1} times fewer"));
        }
    }

    /// Takes a bucket's elements before and after compression.
    pub fn count(&self, before: u64, after: u64) {
        let (before, after) = add_to_totals(before, after);
        if self.is_first_count && after > 0.0 {
            set_metric("compression_rate", before / after);
        }
    }
}

/// Adds to the totals since compression started, and returns them.
fn add_to_totals(before: u64, after: u64) -> (f64, f64) {
    let before = add_metric("elements_before_compression", before as f64);
    let after = add_metric("elements_after_compression", after as f64);
    (before, after)
}
