//! Times steps and the link for hooks that claim `reads_timings`, and publishes figures that all
//! ranks have alike. Other jobs pay nothing for it.

use std::time::Instant;

use super::link::{self, LinkSpeed};
use crate::Kernels;
use crate::comm::{Agreed, Among};
use crate::job::Job;
use crate::job::context::RESERVED_PREFIX;
use crate::runtime::Runtime;
use crate::stats::Payload;

/// The steps between two publications, each of which takes two small exchanges.
const PERIOD: u64 = 20;
/// A poor first choice must not last that long.
const EARLY_AGES: [u64; 2] = [3, 8];
/// The link is measured again if waiting, relative to what the link explains, changes this much.
const SURPRISE: f64 = 1.6;
/// Waits under this share of the computing time are noise, and surprise nobody.
const NEGLIGIBLE_WAIT: f64 = 0.1;
/// Without a surprise, it is measured after this many steps, and this many times what that takes.
const LINK_PERIOD: f64 = 200.0;

/// The published values, in the order of [`StepTimer::publish`].
const NAMES: [&str; 10] = [
    "link_rate",
    "link_latency",
    "dense_link_bytes",
    "element_bytes",
    "copy_seconds",
    "first_step",
    "step_seconds",
    "wait_seconds",
    "link_bytes",
    "optimizer",
];

/// Of one step, or totals so far. NaN stands for a figure that is not known.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct StepFigures {
    seconds: f64,
    wait_seconds: f64,
    link_bytes: f64,
    messages: f64,
}

/// What each rank brings to a publication.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct RankTimings {
    step: StepFigures,
    gradient_bytes: f64,
    elements: f64,
    /// What the trainer has set in place of each published value.
    replacements: [f64; NAMES.len()],
}

#[derive(Default)]
pub struct StepTimer {
    /// The steps that it has seen begin, those that were taken back included.
    age: u64,
    /// When the last step began, and the totals by then.
    mark: Option<(Instant, StepFigures)>,
    /// The steps since the last publication, and the number of the first.
    window: Vec<StepFigures>,
    first_step: u64,
    last_compute_seconds: Option<f64>,
    link: Option<LinkSpeed>,
    /// The steps and seconds since the link was measured.
    link_age: (f64, f64),
    /// The waiting at that time, relative to what the link explained.
    usual_wait: Option<f64>,
}

impl StepTimer {
    /// Before a step's first bucket.
    pub fn begin_step(&mut self, rt: &mut Runtime) -> Agreed<()> {
        if rt.job.world_size == 1 || !rt.router.hooks.read_timings() {
            return Ok(());
        }
        let stats = rt.lanes.stats();
        let totals = StepFigures {
            seconds: 0.0,
            wait_seconds: rt.job.stats.wait_seconds,
            link_bytes: stats.link_bytes as f64,
            messages: stats.messages as f64,
        };
        self.window.extend(self.mark.map(|(began, before)| StepFigures {
            seconds: began.elapsed().as_secs_f64(),
            wait_seconds: totals.wait_seconds - before.wait_seconds,
            link_bytes: totals.link_bytes - before.link_bytes,
            messages: totals.messages - before.messages,
        }));
        if self.age.is_multiple_of(PERIOD) || EARLY_AGES.contains(&self.age) {
            self.publish(rt, stats.kernels != Kernels::Cpu)?;
            self.window.clear();
            self.first_step = rt.job.step();
        }
        (self.age, self.mark) = (self.age + 1, Some((Instant::now(), totals)));
        Ok(())
    }

    fn publish(&mut self, rt: &mut Runtime, is_on_gpu: bool) -> Agreed<()> {
        rt.start("the timing of its steps");
        rt.lanes.rewind();
        rt.comm.barrier(Among::Node)?;
        rt.comm.all_succeed(Ok(()))?;
        // The first step includes the last publication, and the plans of a hook that has changed.
        let own = RankTimings::new(&rt.job, self.window.get(1..).unwrap_or(&[]), is_on_gpu);
        let ranks = rt.comm.gather_from_world(&[own])?;
        let sum = |of: fn(&RankTimings) -> f64| ranks.iter().map(of).sum::<f64>();
        // Spares send nothing, and would make a share seem smaller.
        let mean = |of| sum(of) / (rt.job.world_size * rt.job.topology.shares()) as f64;
        // The others also wait for the slowest rank, which waits only for its results.
        let waits = ranks.iter().map(|rank| rank.step.wait_seconds);
        let step = StepFigures {
            seconds: sum(|rank| rank.step.seconds) / ranks.len() as f64,
            wait_seconds: waits.fold(f64::NAN, f64::min),
            link_bytes: mean(|rank| rank.step.link_bytes),
            messages: mean(|rank| rank.step.messages),
        };
        let (step, gradient_bytes) = (self.without_pauses(step), mean(|rank| rank.gradient_bytes));
        let element_bytes = gradient_bytes / mean(|rank| rank.elements);
        let link = self.link_speed(rt, step, gradient_bytes)?;

        let measured = [
            link.rate,
            link.latency,
            Payload::dense(gradient_bytes as u64).link_bytes(rt.job.world_size),
            element_bytes,
            gradient_bytes / link.copy_rate,
            if self.window.is_empty() { f64::NAN } else { self.first_step as f64 },
            step.seconds,
            step.wait_seconds,
            step.link_bytes,
            f64::NAN,
        ];
        let values = measured.into_iter().zip(ranks[0].replacements);
        let values = values.map(|(measured, set)| if set.is_nan() { measured } else { set });
        let known = NAMES.iter().zip(values).filter(|(_, value)| !value.is_nan());
        rt.job.timings = known.map(|(name, value)| (reserved(name), value)).collect();
        Ok(())
    }

    /// A pause, as for an evaluation, lengthens one window and not two in a row.
    fn without_pauses(&mut self, step: StepFigures) -> StepFigures {
        if self.window.is_empty() {
            return step;
        }
        let compute = (step.seconds - step.wait_seconds).max(0.0);
        let earlier = self.last_compute_seconds.replace(compute).unwrap_or(compute);
        StepFigures { seconds: compute.min(earlier) + step.wait_seconds, ..step }
    }

    /// Measures it, if that is due. All ranks have the same figures, and so agree on that.
    fn link_speed(
        &mut self,
        rt: &mut Runtime,
        step: StepFigures,
        gradient_bytes: f64,
    ) -> Agreed<LinkSpeed> {
        let relative_wait = |link: LinkSpeed| {
            let explained = step.link_bytes / link.rate + step.messages * link.latency;
            let noise = NEGLIGIBLE_WAIT * (step.seconds - step.wait_seconds);
            (step.wait_seconds + noise) / (explained + noise)
        };
        if let Some(link) = self.link {
            let steps = self.window.len() as f64;
            self.link_age = (self.link_age.0 + steps, self.link_age.1 + steps * step.seconds);
            let is_old = self.link_age.0.min(self.link_age.1 / link.cost_seconds) >= LINK_PERIOD;
            let change = relative_wait(link) / self.usual_wait.unwrap_or(1.0);
            if !is_old && (1.0 / SURPRISE..SURPRISE).contains(&change) {
                return Ok(link);
            }
        }
        let link = link::measure(rt, gradient_bytes, self.link)?;
        (self.link, self.link_age) = (Some(link), (0.0, 0.0));
        self.usual_wait = Some(relative_wait(link)).filter(|ratio| ratio.is_finite());
        Ok(link)
    }
}

impl RankTimings {
    fn new(job: &Job, steps: &[StepFigures], is_on_gpu: bool) -> Self {
        let typical = |of: fn(&StepFigures) -> f64| {
            let mut all = Vec::from_iter(steps.iter().map(of));
            all.sort_by(f64::total_cmp);
            match all.len() {
                0 => f64::NAN,
                // The host runs ahead of a GPU and then waits for it, so only sums mean anything.
                count if is_on_gpu => all.iter().sum::<f64>() / count as f64,
                count => all[(count - 1) / 2],
            }
        };
        let share = || job.parameters.iter().zip(&job.share).filter(|(_, is_own)| **is_own);
        let bytes = share().map(|(each, _)| each.numel() as f64 * each.dtype().size() as f64);
        Self {
            step: StepFigures {
                seconds: typical(|step| step.seconds),
                wait_seconds: typical(|step| step.wait_seconds),
                link_bytes: typical(|step| step.link_bytes),
                messages: typical(|step| step.messages),
            },
            gradient_bytes: bytes.sum(),
            elements: share().map(|(each, _)| each.numel() as f64).sum(),
            replacements: NAMES.map(|name| *job.values.get(&reserved(name)).unwrap_or(&f64::NAN)),
        }
    }
}

fn reserved(name: &str) -> String {
    format!("{RESERVED_PREFIX}{name}")
}
