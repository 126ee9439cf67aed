//! `gradhook check`.

mod report;
mod residual;
mod scale;
mod scenario;
mod shapes;
mod size;
mod tendencies;
mod trial;
mod usage;
mod verdicts;

use std::path::Path;

use anyhow::Context;

use super::arguments::CheckArguments;
use super::checkpoints::Checkpoints;
use super::digits::{self, Sgd, Tracking};
use super::output::{print, tell};
use super::ranks::Launch;
use super::workload::{self, DEFAULT_RANKS, DEFAULT_STEPS};
use super::{BAD_INPUT, FAILED, SUCCESS};
use crate::inspection::Inspection;
use crate::text::{count, short};
use crate::{Config, DType, Error, OnFailure, Parameter, Result};
use report::{Check, CheckReport, Status, TrainingFigures};
use scenario::{GradientKind, STEADY_STEPS, Scenario};
use tendencies::Tendencies;
use trial::{Checkpoint, StepRecords, Trial};

const MOST_RANKS: usize = 4;
/// Enough for a sum of small integers to overflow a byte.
const MANY_RANKS: usize = 64;
const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
const DEFAULT_LR: f64 = 0.2;
const WANTED_ACCURACY: f64 = 0.9;
/// Every scenario has to wait this many steps for a hook to start compressing.
const LONGEST_WARM_UP: u64 = 50;

/// Returns the exit status.
pub fn check(arguments: &CheckArguments, json: bool) -> anyhow::Result<u8> {
    let given = Config::new(&arguments.hook)?;
    let device = workload::device(arguments.device.as_deref(), &given.run)?;
    let model = arguments.shapes.as_deref().map(shapes::buckets).transpose()?.unwrap_or_default();
    let mut report = CheckReport { hook: given.source.to_string(), ..CheckReport::default() };
    let status_of_failure = match configure(given, arguments, &mut report.notes) {
        Ok((config, hook)) => {
            let folder =
                tempfile::tempdir().context("a temporary folder can't be made; set TMPDIR")?;
            Examination::new(&config, &hook, &device, &mut report).run(folder.path(), &model);
            FAILED
        }
        Err(Error::HookFile(reason)) => {
            report.checks.note(Check::Loading, Status::Fail, reason);
            BAD_INPUT
        }
        Err(error) => return Err(error.into()),
    };
    report.conclude();
    print(&report, json, CheckReport::render)?;
    report.notes.iter().for_each(|note| tell("note", note));
    report.error.iter().for_each(|error| tell("error", error));
    Ok(if report.passed { SUCCESS } else { status_of_failure })
}

/// Flags override a config's options, and those the trial options, unless that would leave
/// compression untried.
fn configure(
    mut config: Config,
    arguments: &CheckArguments,
    notes: &mut Vec<String>,
) -> Result<(Config, Inspection)> {
    // The host must not cover for the hook, nor stop it before the checks can name its fault.
    config = arguments.options.apply_to(config.on_failure(OnFailure::Raise).check_every(0));
    config.exclude.clear();
    if !std::mem::take(&mut config.rules).is_empty() {
        notes.push("the config's rules are left out; check each of their hooks on its own".into());
    }

    let as_given = Inspection::new(&config)?;
    for (name, value) in &as_given.description.trial_options {
        config.options.entry(name.clone()).or_insert_with(|| value.clone());
    }
    let blame_the_trial =
        |error| Error::HookFile(format!("its trial options are refused: {error}"));
    let mut hook = Inspection::new(&config).map_err(blame_the_trial)?;
    let start = hook.claims.first_compressed_step;
    if start > LONGEST_WARM_UP {
        config = arguments.options.apply_to(as_given.with_trial_options(config));
        hook = Inspection::new(&config).map_err(blame_the_trial)?;
        if hook.claims.first_compressed_step > LONGEST_WARM_UP {
            return Err(Error::Usage(format!(
                "the hook {} waits until step {start} to compress, and a check waits {LONGEST_WARM_UP} steps at most; make it start sooner with -o, or give it trial options",
                hook.description.name
            )));
        }
        notes.push(format!(
            "trial options replace the config's, which wait until step {start} to compress"
        ));
    }
    Ok((config, hook))
}

struct Examination<'a> {
    hook: &'a Inspection,
    trial: Trial<'a>,
    /// The same, with peaks of its own.
    at_size: Trial<'a>,
    report: &'a mut CheckReport,
}

impl<'a> Examination<'a> {
    fn new(
        config: &'a Config,
        hook: &'a Inspection,
        device: &'a str,
        report: &'a mut CheckReport,
    ) -> Self {
        (report.hook, report.sha256) = (hook.description.name.clone(), Some(hook.sha256.clone()));
        report.options = hook.settings.clone();
        let (ranks, steps) = (DEFAULT_RANKS as usize, 0..DEFAULT_STEPS);
        let launch = Launch {
            config,
            ranks,
            ranks_per_node: None,
            mirrored: None,
            steps,
            seed: 0,
            device,
            bucket_bytes: None,
            quiet: true,
            debug: false,
            profiler: None,
        };
        let lr = hook.claims.learning_rate.unwrap_or(DEFAULT_LR);
        let trial = || Trial { launch: launch.clone(), lr, peaks: Default::default() };
        Self { hook, trial: trial(), at_size: trial(), report }
    }

    /// `model` has the buckets of `--shapes`.
    fn run(mut self, scratch: &Path, model: &[Vec<Parameter>]) {
        let Inspection { description, sha256, .. } = self.hook;
        self.pass(Check::Loading, format!("version {}, sha256 {sha256}", description.version));
        // A hook that doesn't finish may take seconds to fail each time, so once is enough.
        match self.play_scripts(scratch, model) {
            Ok(()) => {
                self.train();
                self.test_promise();
            }
            Err(reason) => self.report.checks.note(Check::Finishing, Status::Fail, reason),
        }
        self.report.usage = self.trial.peaks.finish(&self.at_size.peaks);
    }

    fn play_scripts(&mut self, scratch: &Path, model: &[Vec<Parameter>]) -> Result<(), String> {
        let warm_up = self.hook.claims.first_compressed_step as usize;
        for ranks in 1..=MOST_RANKS {
            for dtype in DTYPES {
                let scenario = Scenario::new(ranks, dtype, warm_up);
                let records = self.trial.run(&scenario, Checkpoint::None)?;
                self.judge(&scenario, &records, &scratch.join(format!("{ranks}-{dtype}")));
                if (ranks, dtype) == (MOST_RANKS, DType::F32) {
                    self.sway(scenario, &records)?;
                }
            }
        }
        self.test_scale(warm_up)?;
        self.test_many_ranks(warm_up)?;
        for bucket in size::usual_buckets().iter().chain(model) {
            size::examine(&self.at_size, bucket, self.hook.claims, &mut self.report.checks)?;
        }
        self.report.tendencies = Some(Tendencies::measure(&self.trial, self.hook.claims)?);
        let of_model = match model.len() as u64 {
            0 => String::new(),
            buckets => format!("; {} of your model", count(buckets, "different bucket")),
        };
        self.pass(Check::Finishing, format!("1 to {MOST_RANKS} and {MANY_RANKS} ranks; f32, f16 and bf16; odd and large shapes; zero, tiny, large and non-finite gradients; a layout change{of_model}"));
        self.pass(Check::Finiteness, "results are finite when the gradients are");
        self.pass(Check::Agreement, "all ranks get the same bits");
        let size = match self.hook.claims.rescales {
            true => "which it claims to rescale",
            false => "and its scale is right",
        };
        self.pass(Check::Averaging, format!("every rank's gradients affect the result, {size}"));
        self.pass(Check::Repeatability, "a second run gives the same bits");
        self.pass(
            Check::Resuming,
            "a run from a checkpoint gives the same bits as an unbroken one",
        );
        match self.hook.claims.conserves {
            true => self.pass(Check::Conservation, "outputs + residual = inputs, to rounding"),
            false => self.report.checks.note(
                Check::Conservation,
                Status::Skipped,
                "it does not claim to conserve",
            ),
        }
        Ok(())
    }

    fn judge(&mut self, scenario: &Scenario, records: &StepRecords, folder: &Path) {
        let checks = &mut self.report.checks;
        checks.fail_on(Check::Finiteness, verdicts::stay_finite(scenario, records));
        checks.fail_on(Check::Agreement, verdicts::agree(scenario, records));
        if self.hook.claims.conserves {
            checks.fail_on(Check::Conservation, verdicts::conserve(scenario, records));
        } else if scenario.dtype == DType::F32 {
            checks
                .fail_on(Check::Conservation, residual::lasts(scenario, records, self.hook.claims));
        }
        let same_again = |checkpoint, complain: fn(String) -> String| {
            let again = self.trial.run(scenario, checkpoint)?;
            verdicts::difference(scenario, records, &again).map(complain).map_or(Ok(()), Err)
        };
        let repeated =
            same_again(Checkpoint::Save(folder), |place| format!("a second run differs {place}"));
        checks.fail_on(Check::Repeatability, repeated);
        let resumed = same_again(Checkpoint::Load(folder), |place| {
            format!(
                "a resumed run differs {place}; guest memory is not saved, so keep what must last in state slots"
            )
        });
        checks.fail_on(Check::Resuming, resumed);
    }

    /// A hook that hands out one rank's gradient agrees and trains, and wastes the other ranks.
    fn sway(&mut self, mut scenario: Scenario, records: &StepRecords) -> Result<(), String> {
        for rank in 0..scenario.ranks {
            scenario.negated = Some(rank);
            let swayed = self.trial.run(&scenario, Checkpoint::None)?;
            let verdict = verdicts::respond(&scenario, records, &swayed, rank);
            self.report.checks.fail_on(Check::Averaging, verdict);
        }
        Ok(())
    }

    /// A hook that returns the sum agrees, and trains as if at another learning rate.
    fn test_scale(&mut self, warm_up: usize) -> Result<(), String> {
        let claims = self.hook.claims;
        // Conservation is the stricter test.
        if claims.rescales || claims.conserves {
            return Ok(());
        }
        for kind in [GradientKind::Spike, GradientKind::Flat] {
            let alone = self.trial.run(&Scenario::steady(1, kind, warm_up), Checkpoint::None)?;
            let scenario = Scenario::steady(MOST_RANKS, kind, warm_up);
            let records = self.trial.run(&scenario, Checkpoint::None)?;
            let verdict = scale::keeps_scale(&scenario, &records, &alone, claims.applies_momentum);
            self.report.checks.fail_on(Check::Averaging, verdict);
        }
        Ok(())
    }

    /// Equal gradients make the largest sums.
    fn test_many_ranks(&mut self, warm_up: usize) -> Result<(), String> {
        use GradientKind::{Flat, Large, Ordinary};
        let (claims, checks) = (self.hook.claims, &mut self.report.checks);
        let scenario = Scenario::small(MANY_RANKS, &[Ordinary, Ordinary, Flat, Large], warm_up);
        let records = self.at_size.run(&scenario, Checkpoint::None)?;
        checks.fail_on(Check::Finiteness, verdicts::stay_finite(&scenario, &records));
        checks.fail_on(Check::Agreement, verdicts::agree(&scenario, &records));
        if claims.conserves {
            checks.fail_on(Check::Conservation, verdicts::conserve(&scenario, &records));
        } else if !claims.rescales {
            let [alone, scenario] =
                [1, MANY_RANKS].map(|ranks| Scenario::small(ranks, &[Flat; STEADY_STEPS], warm_up));
            let alone = self.at_size.run(&alone, Checkpoint::None)?;
            let records = self.at_size.run(&scenario, Checkpoint::None)?;
            let verdict = scale::keeps_scale(&scenario, &records, &alone, claims.applies_momentum);
            checks.fail_on(Check::Averaging, verdict);
        }
        Ok(())
    }

    fn train(&mut self) {
        let Trial { launch, lr, peaks } = &self.trial;
        let checks = &mut self.report.checks;
        let sgd = Sgd { lr: *lr, momentum: 0.0 };
        let finished = match digits::train(launch, sgd, Tracking::Error, &Checkpoints::default()) {
            Ok(finished) => finished,
            Err(error) => return checks.note(Check::Training, Status::Fail, error.to_string()),
        };
        peaks.add(&finished.usage);
        if !finished.replicas_identical {
            checks.note(Check::Agreement, Status::Fail, "the replicas differ after training");
        }
        let accuracy = finished.result.accuracy;
        let (status, side) = if accuracy > WANTED_ACCURACY {
            (Status::Pass, "past")
        } else {
            (Status::Fail, "short of")
        };
        let reason = format!(
            "{:.1}% on the digits, {side} {}%, after {DEFAULT_STEPS} steps of plain SGD at rate {}",
            100.0 * accuracy,
            100.0 * WANTED_ACCURACY,
            short(*lr)
        );
        checks.note(Check::Training, status, reason);
        self.report.notes.extend(finished.warnings);
        self.report.figures = finished.result.deviation.map(|deviation| TrainingFigures {
            accuracy,
            lr: *lr,
            compression: finished.stats.link_compression(DEFAULT_RANKS as usize),
            relative_error: deviation.relative_error,
            cumulative_error: deviation.cumulative_error,
        });
    }

    /// Has the hook record every step, which the host compares with what it would have replayed.
    fn test_promise(&mut self) {
        if !self.hook.claims.repeats {
            let reason = "it does not promise to repeat its calls";
            return self.report.checks.note(Check::Promise, Status::Skipped, reason);
        }
        let config = self.trial.launch.config.clone().check_every(1);
        let launch = Launch { config: &config, ..self.trial.launch.clone() };
        let trial = Trial { launch, lr: self.trial.lr, peaks: Default::default() };
        // On several ranks the host also compares results, whose failure has a check of its own.
        let most_ranks =
            if self.report.checks.failed().contains(&"agreement") { 1 } else { MOST_RANKS };
        let warm_up = self.hook.claims.first_compressed_step as usize;
        let played = (1..=most_ranks).try_for_each(|ranks| {
            trial.run(&Scenario::new(ranks, DType::F32, warm_up), Checkpoint::None).map(drop)
        });
        let trained = played.and_then(|()| {
            let (launch, sgd) =
                (Launch { ranks: 1, ..trial.launch }, Sgd { lr: trial.lr, momentum: 0.0 });
            let finished = digits::train(&launch, sgd, Tracking::Nothing, &Checkpoints::default());
            finished.map(drop).map_err(|error| format!("in training, {error}"))
        });
        self.report.checks.fail_on(Check::Promise, trained);
        self.pass(Check::Promise, format!("it repeats its calls, also over {DEFAULT_STEPS} steps"));
    }

    fn pass(&mut self, check: Check, reason: impl Into<String>) {
        self.report.checks.note(check, Status::Pass, reason);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sandbox gives a hook no way to differ between runs, so this stands in for a host that does.
    #[test]
    fn a_first_run_that_cannot_be_repeated_fails() {
        let config = Config::new("dense").unwrap();
        let (hook, mut report) = (Inspection::new(&config).unwrap(), CheckReport::default());
        let mut examination = Examination::new(&config, &hook, "cpu", &mut report);
        let scenario = Scenario::new(1, DType::F32, 0);
        let mut records = examination.trial.run(&scenario, Checkpoint::None).unwrap();
        records[0][3].outputs[0][0] ^= 1;
        examination.judge(&scenario, &records, tempfile::tempdir().unwrap().path());
        assert_eq!(report.checks.failed(), ["repeatability"]);
    }
}
