//! Random sequences of all that can happen to a job, against a plain ledger of what is owed.

use rand::seq::{IndexedMutRandom, IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::*;

const CONSERVING: [&str; 7] =
    ["dense", "powersgd", "powersgd-batched", "dgc", "topk", "signsgd", "int8"];

struct History {
    group: Group,
    random: ChaCha8Rng,
    hook: &'static str,
    /// Until then, the host can't know how large this hook's state usually is.
    has_applied_a_step: bool,
    /// The mean inputs of applied steps, less their outputs.
    owed: Vec<f64>,
    /// The folder's checkpoint, and what was owed in it.
    saved: Option<Vec<f64>>,
    folder: tempfile::TempDir,
}

impl History {
    fn mean_residual(&mut self) -> Vec<f64> {
        let residuals = self.group.residuals();
        let mean =
            |at: usize| residuals.iter().map(|own| own[at]).sum::<f64>() / residuals.len() as f64;
        (0..self.owed.len()).map(mean).collect()
    }

    fn parameters_with_a_residual(&mut self) -> Vec<usize> {
        let residuals = self.group.residuals();
        let has_one = |&index: &usize| {
            residuals
                .iter()
                .flat_map(|own| &own[self.group.span(index)])
                .any(|value| value.abs() > 1e-4)
        };
        (0..MIXED.len()).filter(has_one).collect()
    }

    fn step(&mut self) {
        self.has_applied_a_step = true;
        let inputs = self.group.gradients(self.random.random());
        let results = self.group.step(&inputs).into_iter().zip(mean(&inputs));
        for (owed, (output, mean)) in self.owed.iter_mut().zip(results) {
            assert!(output.abs() < 100.0, "a result of {output}");
            *owed += mean - f64::from(output);
        }
    }

    /// What such a step sends or brings is lost, so the ledger starts again from the state.
    fn step_that_is_not_applied(&mut self, factor: f32, overflows: bool) {
        let mut inputs = self.group.gradients(self.random.random());
        let victim = inputs.choose_mut(&mut self.random).unwrap();
        victim.iter_mut().for_each(|value| *value *= factor);
        if overflows {
            *victim.choose_mut(&mut self.random).unwrap() = f32::INFINITY;
        }
        let holders = self.parameters_with_a_residual();
        self.group.step(&inputs);
        self.owed = self.mean_residual();
        // A routine overflow must cost no more than that, whenever the host learns of it. A residual
        // that has nothing but this step and rounding in it may go.
        let is_routine = factor == 1.0
            && self.has_applied_a_step
            && holders == self.parameters_with_a_residual();
        if !is_routine || self.random.random() {
            self.group.each(|_, reducer| match overflows {
                true => reducer.synchronize().unwrap(),
                false => reducer.discard_step().unwrap(),
            });
        }
        if !is_routine {
            self.owed = self.mean_residual();
        }
    }

    fn swap(&mut self) {
        self.has_applied_a_step = false;
        self.hook = CONSERVING.choose(&mut self.random).unwrap();
        let (config, steps) = (without_momentum(self.hook), self.random.random_range(0..4));
        self.group.each(|_, reducer| match steps {
            0 => reducer.swap(&config).unwrap(),
            _ => reducer.swap_spread_over(&config, steps).unwrap(),
        });
    }

    fn regroup(&mut self) {
        let mut order = Vec::from_iter(0..MIXED.len());
        order.shuffle(&mut self.random);
        self.group.buckets = order.chunks(self.random.random_range(1..=6)).map(Vec::from).collect();
    }

    fn save(&mut self) {
        self.folder = tempfile::tempdir().unwrap();
        let folder = self.folder.path();
        self.group.each(|_, reducer| reducer.save(folder).unwrap());
        self.saved = Some(self.owed.clone());
    }

    fn load(&mut self) {
        let Some(owed) = self.saved.clone() else { return };
        let (ranks, folder) = (self.random.random_range(2..=3), self.folder.path());
        self.group = Group::new(&without_momentum(self.hook), &model(MIXED), ranks);
        self.group.each(|_, reducer| reducer.load(folder).unwrap());
        (self.owed, self.has_applied_a_step) = (owed, false);
    }
}

#[test]
fn the_mean_residual_is_always_what_is_owed_and_results_stay_ordinary() {
    for seed in 0..24 {
        let group = Group::new(&builtin("powersgd"), &model(MIXED), 2 + seed as usize % 2);
        let mut history = History {
            owed: vec![0.0; group.span(MIXED.len() - 1).end],
            group,
            random: ChaCha8Rng::seed_from_u64(seed),
            hook: "powersgd",
            has_applied_a_step: false,
            saved: None,
            folder: tempfile::tempdir().unwrap(),
        };
        for turn in 0..60 {
            let event = history.random.random_range(0..16);
            match event {
                0 => history.step_that_is_not_applied(1.0, true),
                1 => history.step_that_is_not_applied(1e6, true),
                2 => history.step_that_is_not_applied(1e6, false),
                3 => history.swap(),
                4 => history.regroup(),
                5 => history.save(),
                6 => history.load(),
                _ => history.step(),
            }
            let residual = history.mean_residual();
            let gaps = residual.iter().zip(&history.owed).map(|(held, owed)| (held - owed).abs());
            let gap = gaps.fold(0.0, f64::max);
            assert!(gap < 2e-4, "seed {seed}, turn {turn}, event {event}: {gap} was lost");
        }
    }
}
