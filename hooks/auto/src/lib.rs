//! Climbs a ladder from the exact mean to low rank, as far as that reaches a loss sooner.

mod chooser;
mod estimate;
mod ladder;
mod position;
mod schedule;

use gradhook_sdk::*;
use power_iteration::{average_rounded, claim_factors};

use chooser::Chooser;
use ladder::{LADDER, LOCAL_STEPS, Method};
use position::Position;
use schedule::Schedule;

const BLOCK_SIZE: usize = 128;
/// Beyond this, orthonormalising the factors takes longer than sending them saves.
const HIGHEST_RANK: usize = 256;

hook! {
    Auto,
    struct Options {
        /// Fixed rungs in place of measuring: one, or each from a step on, as in "0:int4,20:low-rank-6".
        schedule: Option<String> = None,
    }
}

struct Auto {
    schedule: Option<Schedule>,
    chooser: Chooser,
    /// This step's method, and the share of the residual that it flushes.
    calls: Option<(Method, Option<f64>)>,
}

impl Hook for Auto {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        let schedule = options.schedule.as_deref().and_then(Schedule::parse);
        let names = LADDER.map(|rung| rung.name).join(", ");
        let form = format!(
            "must be a rung, or rungs after rising steps as in \"0:int4,20:low-rank-6\" (the rungs are {names})"
        );
        ensure(schedule.is_some() == options.schedule.is_some(), "schedule", &form)?;
        Ok(Self { schedule, chooser: Chooser::default(), calls: None })
    }

    fn claims(&self) -> Claims {
        Claims::default().repeats(true).may_gather(true).reads_timings(self.schedule.is_none())
    }

    fn trial_options() -> Vec<(&'static str, Value)> {
        vec![("schedule", Value::Text("0:int4,2:low-rank-6,8:int8".into()))]
    }

    fn begin_step(&mut self) {
        let earlier = Position::load();
        let rung = match &self.schedule {
            Some(schedule) => schedule.rung_at(step()),
            None => self.chooser.choose(earlier),
        };
        let unchanged = earlier.filter(|earlier| earlier.rung == rung);
        let position = unchanged.unwrap_or_else(|| Position::change(earlier, rung));
        set_metric("step_factor", LADDER[rung].steps.under(optimizer()));
        set_metric("step_factor_of_local_steps", LOCAL_STEPS.under(optimizer()));
        let calls = (LADDER[rung].method, position.flush_share());
        if self.calls.replace(calls).is_some_and(|last| last != calls) {
            calls_change();
        }
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let (method, flush_share) = self.calls.unwrap_or((Method::Exact, None));
        let gradients = bucket.iter().map(|gradient| with_residual(*gradient, flush_share));
        match method {
            Method::Exact => gradients.for_each(|gradient| gradient.average()),
            Method::Bf16 => gradients.for_each(|gradient| gradient.average_in(DType::BF16)),
            Method::Rounded(format) => {
                average_rounded(gradients.map(|gradient| (gradient, None)), format, BLOCK_SIZE)
            }
            Method::LowRank(fewer) => {
                let q = |of: &Parameter| claim_factors(of, rank_for(of, fewer)?);
                average_rounded(gradients.map(|each| (each, q(&each))), Format::Int4, BLOCK_SIZE)
            }
        }
    }
}

/// The rank whose factors have `fewer` times fewer elements. Whether there is one doesn't depend on
/// `fewer`, so the same parameters have a residual on all low-rank rungs.
fn rank_for(parameter: &Parameter, fewer: usize) -> Option<usize> {
    let &[n, m] = parameter.matrices_shape().last_chunk()?;
    let break_even = n as f64 * m as f64 / (n + m).max(1) as f64;
    let rank = (break_even / fewer as f64).round() as usize;
    (break_even > 1.0).then_some(rank.clamp(1, HIGHEST_RANK))
}

/// Moves a share of what low rank has held back into the gradient's input.
fn with_residual(mut gradient: Gradient, share: Option<f64>) -> Gradient {
    if let Some(share) = share.filter(|_| rank_for(&gradient, 1).is_some()) {
        let residual = gradient.residual();
        gradient.input = (gradient.input + share * residual).eval();
        residual.assign((1.0 - share) * residual);
    }
    gradient
}
