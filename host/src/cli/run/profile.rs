//! What `gradhook run --profile` prints.

use std::hint::black_box;

use serde::Serialize;

use crate::backend::cpu::{Profiler, thread_seconds};
use crate::text::{self, figure, table};

/// A larger copy has the same rate, since no cache holds this.
const LARGEST_COPY: usize = 256 << 20;
const TIMED_COPIES: usize = 9;

/// Rank 0's passes. Counts and times are for a mean step.
#[derive(Serialize)]
pub struct Profile {
    gradient_bytes: usize,
    copy_seconds: f64,
    passes: Vec<ProfiledPass>,
}

#[derive(Serialize)]
struct ProfiledPass {
    after_messages: usize,
    ops: Vec<String>,
    not_fused_because: String,
    count: f64,
    seconds: f64,
    copies: f64,
}

impl Profile {
    pub fn new(profiler: &Profiler, steps: u64, gradient_bytes: usize) -> Self {
        let copy_seconds = copy_seconds(gradient_bytes);
        let passes = profiler.passes().into_iter().map(|(kind, totals)| {
            let seconds = totals.seconds / steps as f64;
            ProfiledPass {
                after_messages: kind.segment,
                ops: kind.ops,
                not_fused_because: kind.unfused.to_string(),
                count: totals.count as f64 / steps as f64,
                seconds,
                copies: seconds / copy_seconds,
            }
        });
        Self { gradient_bytes, copy_seconds, passes: passes.collect() }
    }

    pub fn render(&self) -> String {
        let figures = |count: f64, seconds: f64| {
            let copies = format!("{:.2}", seconds / self.copy_seconds);
            [text::short(count), format!("{:.3}", 1e3 * seconds), copies]
        };
        let headings = ["messages before", "passes", "ms", "copies", "fused ops"];
        let mut rows = vec![headings.map(String::from)];
        for row in &self.passes {
            let [count, time, copies] = figures(row.count, row.seconds);
            rows.push([row.after_messages.to_string(), count, time, copies, row.ops.join(" + ")]);
            let reason = format!("  a new pass: {}", row.not_fused_because);
            rows.push([String::new(), String::new(), String::new(), String::new(), reason]);
        }
        let total = |of: fn(&ProfiledPass) -> f64| self.passes.iter().map(of).sum();
        let [count, time, copies] = figures(total(|row| row.count), total(|row| row.seconds));
        rows.push(["all".into(), count, time, copies, String::new()]);
        format!(
            "A mean step on rank 0, on one thread. A copy of the gradients' {} takes {} ms.\n\n{}",
            text::bytes(self.gradient_bytes as f64),
            figure(1e3 * self.copy_seconds),
            table(rows)
        )
    }
}

/// The median.
fn copy_seconds(bytes: usize) -> f64 {
    let timed = bytes.clamp(1, LARGEST_COPY);
    let (source, mut target) = (vec![1u8; timed], vec![2u8; timed]);
    let mut times = [(); TIMED_COPIES]
        .map(|()| thread_seconds(|| black_box(&mut target).copy_from_slice(black_box(&source))));
    times.sort_by(f64::total_cmp);
    times[TIMED_COPIES / 2] * bytes.max(1) as f64 / timed as f64
}
