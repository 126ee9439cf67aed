//! Decides when to change the rung, and tells the user why.

use gradhook_sdk::*;

use crate::estimate::Estimate;
use crate::ladder::{LADDER, is_low_rank};
use crate::position::Position;
use crate::schedule::Schedule;

/// A rung is left for a harsher one only if it is this much later than the soonest. A milder one is
/// taken at half that margin, and noise within the gap changes nothing.
const TOO_LATE: f64 = 1.08;
/// Unless a rung is this late, or the job is still settling, it stays for [`LEAST_STAY`] steps.
const FAR_TOO_LATE: f64 = 1.25;
const LEAST_STAY: u64 = 40;
const SETTLING_STEPS: u64 = 8;
/// A higher rank sends more of the residual at once, so once the job has settled, the rank
/// doubles only this often.
const STEPS_BETWEEN_DOUBLINGS: u64 = 6;

#[derive(Default)]
pub struct Chooser {
    /// The first step of the last timings that were looked at.
    seen: Option<u64>,
    /// The rung that those call for, and why. It is kept, since the trainer may take a step back.
    goal: Option<(usize, String)>,
    /// The step of the first choice. None if the job has come with a rung, as from a checkpoint.
    start: Option<u64>,
    history: Schedule,
    has_advised: bool,
    has_warned_of_low_rank: bool,
}

impl Chooser {
    /// This step's rung. It depends only on what all ranks have alike.
    pub fn choose(&mut self, position: Option<Position>) -> usize {
        if position.is_none() {
            self.start = Some(step());
        }
        let Some(timings) = timings() else {
            return position.filter(|_| world_size() > 1).map_or(0, |position| position.rung);
        };
        let Some(position) = position else {
            let rung = Estimate::new(timings, optimizer(), 0).choice();
            self.announce(rung, &describe_link(timings));
            return rung;
        };
        // Figures from before the last change are partly of another rung.
        let is_news = |steps: &StepTimings| {
            steps.first_step >= position.since && self.seen != Some(steps.first_step)
        };
        if let Some(steps) = timings.steps.filter(is_news) {
            self.seen = Some(steps.first_step);
            self.reconsider(position, timings, steps);
        }
        self.approach_goal(position)
    }

    fn reconsider(&mut self, position: Position, timings: Timings, steps: StepTimings) {
        let estimate = Estimate::new(timings, optimizer(), position.rung);
        let (choice, lateness) = (estimate.choice(), estimate.lateness(position.rung));
        let is_better = choice < position.rung || lateness > TOO_LATE;
        let is_settling = self.is_settling();
        let may_change = is_settling || position.age() >= LEAST_STAY || lateness > FAR_TOO_LATE;
        self.goal = (is_better && may_change).then(|| {
            let reason = format!(
                "{}, and a step took {:.1} ms with {:.1} ms of waiting, which {} should make {:.1} ms",
                describe_link(timings),
                1e3 * steps.step_seconds,
                1e3 * steps.wait_seconds,
                LADDER[choice].name,
                1e3 * estimate.step_seconds(choice)
            );
            (choice, reason)
        });
        let gain = estimate.gain_of_local_steps().filter(|_| !is_settling && !self.has_advised);
        if let Some(gain) = gain {
            self.has_advised = true;
            tell(
                Level::Warning,
                &format!(
                    "{}, which is too slow to exchange gradients in every step; local steps should reach a loss about {gain:.1} times sooner, with gradhook.LocalSGD(model, optimizer, every=\"auto\")",
                    describe_link(timings)
                ),
            );
        }
    }

    fn approach_goal(&mut self, position: Position) -> usize {
        let goal = self.goal.as_ref().filter(|(goal, _)| *goal != position.rung);
        let Some((goal, reason)) = goal.cloned() else { return position.rung };
        let raises_rank = is_low_rank(goal) && goal < position.rung && !self.is_settling();
        let rung = match raises_rank {
            true if position.age() < STEPS_BETWEEN_DOUBLINGS => position.rung,
            true => position.rung - 1,
            false => goal,
        };
        if rung != position.rung {
            self.history.forget_from(position.since + 1);
            self.announce(rung, &reason);
        }
        rung
    }

    fn is_settling(&self) -> bool {
        self.start.is_some_and(|start| step() <= start + SETTLING_STEPS)
    }

    fn announce(&mut self, rung: usize, reason: &str) {
        self.history.set_from(step(), rung);
        let (name, history) = (LADDER[rung].name, &self.history);
        let how = match self.start {
            Some(_) => format!("set schedule=\"{history}\""),
            None => format!("add \"{history}\" to the schedule from before the last load or swap"),
        };
        let now = step();
        tell(
            Level::Info,
            &format!("{name} from step {now}, since {reason}; to repeat this run, {how}"),
        );
        // By default a trainer shows only warnings.
        if is_low_rank(rung) && !std::mem::replace(&mut self.has_warned_of_low_rank, true) {
            let message = format!(
                "the link is slow, so gradients go in low rank from step {now}, which takes more steps for a loss, and 4 more bytes of memory for each weight; this choice and later ones are logged at the level INFO"
            );
            tell(Level::Warning, &message);
        }
    }
}

fn describe_link(timings: Timings) -> String {
    let (megabits, milliseconds) = (8e-6 * timings.link_rate, 1e3 * timings.link_latency);
    format!("the link carries {megabits:.1} Mbit/s with a latency of {milliseconds:.2} ms")
}

fn tell(level: Level, message: &str) {
    if rank() == 0 {
        log(level, message);
    }
}
