//! An estimate of a step's time on a link of a given speed: local time + round trips + bytes / speed.

use std::fmt;

use serde::Serialize;

use crate::Stats;
use crate::text::figure;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cost {
    /// Guest, plan and compute: the stages that don't wait for a link or a peer.
    pub local_seconds: f64,
    /// What one rank sends over its link, or one node.
    pub link_bytes: f64,
    /// Collectives, apart from agreements.
    pub messages: f64,
    /// A round trip for each of those, and for each agreement.
    pub latency_seconds: f64,
}

/// What an estimate is for.
#[derive(Clone, Copy)]
pub struct Network {
    pub world_size: usize,
    pub round_trip_seconds: f64,
}

/// The link speeds at which a hook's step is shorter than another's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "when", content = "bits_per_second", rename_all = "lowercase")]
pub enum Advantage {
    Always,
    Never,
    Below(f64),
    Above(f64),
}

impl Cost {
    /// The mean over the steps between two moments.
    pub fn per_step(
        from: &Stats,
        to: &Stats,
        Network { world_size, round_trip_seconds }: Network,
    ) -> Self {
        let steps = (to.steps - from.steps).max(1) as f64;
        let mean = |total: &dyn Fn(&Stats) -> f64| (total(to) - total(from)) / steps;
        Self {
            local_seconds: mean(&|Stats { seconds, .. }| {
                seconds.guest + seconds.plan + seconds.compute
            }),
            link_bytes: mean(&|stats| stats.payload.link_bytes(world_size)),
            messages: mean(&|stats| stats.messages as f64),
            latency_seconds: round_trip_seconds
                * mean(&|stats| (stats.messages + stats.agreements) as f64),
        }
    }

    /// A node's ranks divide the work, and have one link.
    pub fn shared_by(self, ranks: usize) -> Self {
        Self { local_seconds: self.local_seconds / ranks as f64, ..self }
    }

    /// What no faster link would shorten.
    fn fixed_seconds(self) -> f64 {
        self.local_seconds + self.latency_seconds
    }

    pub fn seconds_at(self, bits_per_second: f64) -> f64 {
        self.fixed_seconds() + 8.0 * self.link_bytes / bits_per_second
    }

    pub fn against(self, baseline: Self) -> Advantage {
        let saved_bits = 8.0 * (baseline.link_bytes - self.link_bytes);
        let extra_seconds = self.fixed_seconds() - baseline.fixed_seconds();
        if saved_bits > 0.0 && extra_seconds > 0.0 {
            Advantage::Below(saved_bits / extra_seconds)
        } else if saved_bits < 0.0 && extra_seconds < 0.0 {
            Advantage::Above(saved_bits / extra_seconds)
        } else if saved_bits > 0.0 || extra_seconds < 0.0 {
            Advantage::Always
        } else {
            Advantage::Never
        }
    }
}

/// A speed as a number, and its unit.
pub fn in_speed_units(bits_per_second: f64) -> (f64, &'static str) {
    let units = [(1e12, "Tbit/s"), (1e9, "Gbit/s"), (1e6, "Mbit/s")];
    let fitting = units.into_iter().find(|&(size, _)| bits_per_second >= size);
    let (size, unit) = fitting.unwrap_or((1e3, "kbit/s"));
    (bits_per_second / size, unit)
}

impl fmt::Display for Advantage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (side, speed) = match *self {
            Self::Always => return f.write_str("always"),
            Self::Never => return f.write_str("never"),
            Self::Below(speed) => ("below", speed),
            Self::Above(speed) => ("above", speed),
        };
        let (number, unit) = in_speed_units(speed);
        write!(f, "{side} {} {unit}", figure(number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DENSE: Cost =
        Cost { local_seconds: 0.25, link_bytes: 1e9, messages: 1.0, latency_seconds: 0.0 };

    #[test]
    fn both_take_the_same_time_at_the_break_even_speed() {
        let hook = Cost { local_seconds: 0.75, link_bytes: 2.5e8, ..DENSE };
        assert_eq!(hook.against(DENSE), Advantage::Below(12e9));
        assert_eq!(DENSE.against(hook), Advantage::Above(12e9));
        assert!((hook.seconds_at(12e9) - DENSE.seconds_at(12e9)).abs() < 1e-12);
        assert_eq!(hook.against(DENSE).to_string(), "below 12.0 Gbit/s");
    }

    #[test]
    fn a_hook_that_is_no_worse_in_either_needs_no_speed() {
        for better in [Cost { link_bytes: 1.0, ..DENSE }, Cost { local_seconds: 0.1, ..DENSE }] {
            assert_eq!(better.against(DENSE), Advantage::Always);
            assert_eq!(DENSE.against(better), Advantage::Never);
        }
        assert_eq!(DENSE.against(DENSE), Advantage::Never);
    }
}
