//! Random sequences of all that can happen to a job, against a plain ledger of what is owed.

mod cluster;

use rand::seq::{IndexedMutRandom, IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::*;
use cluster::{Cluster, LAYOUTS, Layout, SHAPES, span};

const CONSERVING: [&str; 7] =
    ["dense", "powersgd", "powersgd-batched", "dgc", "topk", "signsgd", "int8"];
const LINEAR: [&str; 2] = ["powersgd", "powersgd-batched"];
const TOLERANCE: f64 = 2e-4;

struct History {
    cluster: Cluster,
    random: ChaCha8Rng,
    hook: &'static str,
    /// Until then, the host can't know how large this hook's state usually is.
    has_applied_a_step: bool,
    /// The mean inputs of applied steps, less their outputs.
    owed: Vec<f64>,
    saved: Option<Saved>,
}

struct Saved {
    folder: tempfile::TempDir,
    layout: Layout,
    is_linear: bool,
    owed: Vec<f64>,
    /// See [`Cluster::residual_terms`]. These are of what hooks hold.
    terms: Vec<Vec<f64>>,
    payouts: Vec<Vec<f64>>,
}

impl Saved {
    /// What is still owed at one element without the `lost` ranks' files, if a job `holds` this.
    fn owed_without(&self, lost: &[usize], at: usize, holds: f64) -> f64 {
        // All ranks that have an element have the same payout for it.
        let payouts = || self.payouts.iter().map(|term| term[at]);
        let survives = payouts().enumerate().any(|(rank, it)| it != 0.0 && !lost.contains(&rank));
        let payout: f64 = payouts().sum();
        let kept = if survives { payout } else { 0.0 };
        kept + self.residual_without(lost, at, self.owed[at] - payout, holds - kept)
    }

    fn residual_without(&self, lost: &[usize], at: usize, whole: f64, holds: f64) -> f64 {
        let terms = self.terms.iter().map(|term| term[at]).enumerate();
        let (gone, left): (Vec<_>, Vec<_>) =
            terms.filter(|&(_, term)| term != 0.0).partition(|(rank, _)| lost.contains(rank));
        // A residual that ranks have made the same may be had from any of them.
        let has_copy = left
            .first()
            .is_some_and(|&(_, first)| gone.iter().chain(&left).all(|&(_, term)| term == first));
        if gone.is_empty() || (has_copy && (holds - whole).abs() < TOLERANCE) {
            whole
        } else if self.is_linear {
            0.0
        } else {
            left.iter().map(|(_, term)| term).sum()
        }
    }
}

impl History {
    fn mean_residual(&mut self) -> Vec<f64> {
        let mut total = vec![0.0; self.owed.len()];
        self.cluster.residual_terms().iter().for_each(|term| add(&mut total, term));
        total
    }

    /// For each rank and parameter, whether it has one.
    fn residual_holders(&mut self) -> Vec<bool> {
        let terms = self.cluster.terms_of(&["residual"]);
        let parts = terms.iter().flat_map(|own| (0..SHAPES.len()).map(|index| &own[span(index)]));
        parts.map(|part| part.iter().any(|value| value.abs() > 1e-4)).collect()
    }

    fn step(&mut self) {
        self.has_applied_a_step = true;
        let inputs = self.cluster.gradients(self.random.random());
        let results = self.cluster.step(&inputs).into_iter().zip(mean(&inputs));
        for (owed, (output, mean)) in self.owed.iter_mut().zip(results) {
            assert!(output.abs() < 100.0, "a result of {output}");
            *owed += mean - f64::from(output);
        }
    }

    /// What such a step sends or brings is lost, so the ledger starts again from the state.
    fn step_that_is_not_applied(&mut self, factor: f32, overflows: bool) {
        let mut inputs = self.cluster.gradients(self.random.random());
        let victim = inputs.choose_mut(&mut self.random).unwrap();
        victim.iter_mut().for_each(|value| *value *= factor);
        if overflows {
            *victim.choose_mut(&mut self.random).unwrap() = f32::INFINITY;
        }
        let holders = self.residual_holders();
        self.cluster.step(&inputs);
        self.owed = self.mean_residual();
        // A routine overflow must cost no more than that, whenever the host learns of it. A residual
        // that has nothing but this step and rounding in it may go.
        let is_routine =
            factor == 1.0 && self.has_applied_a_step && holders == self.residual_holders();
        if !is_routine || self.random.random() {
            self.cluster.each(|_, reducer| match overflows {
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
        self.cluster.each(|_, reducer| match steps {
            0 => reducer.swap(&config).unwrap(),
            _ => reducer.swap_spread_over(&config, steps).unwrap(),
        });
    }

    fn regroup(&mut self) {
        let mut order = Vec::from_iter(0..SHAPES.len());
        order.shuffle(&mut self.random);
        let buckets = order.chunks(self.random.random_range(1..=6)).map(Vec::from);
        self.cluster.set_buckets(&Vec::from_iter(buckets));
    }

    fn save(&mut self) {
        let folder = tempfile::tempdir().unwrap();
        self.cluster.each(|_, reducer| reducer.save(&folder).unwrap());
        self.saved = Some(Saved {
            folder,
            layout: self.cluster.layout,
            is_linear: LINEAR.contains(&self.hook),
            owed: self.owed.clone(),
            terms: self.cluster.terms_of(&["residual"]),
            payouts: self.cluster.terms_of(&["<payout>"]),
        });
    }

    /// In a new job, each of whose ranks sees some of the files.
    fn load(&mut self, loses_files: bool) {
        let Some(saved) = &self.saved else { return };
        let layouts = [saved.layout, *LAYOUTS.choose(&mut self.random).unwrap()];
        let layout = layouts[usize::from(self.random.random_bool(0.7))];
        self.cluster = Cluster::new(&without_momentum(self.hook), layout);
        let mut files = Vec::from_iter(0..saved.terms.len());
        files.shuffle(&mut self.random);
        let kept = if loses_files { self.random.random_range(1..files.len()) } else { files.len() };
        let lost = files.split_off(kept);

        let (root, ranks) = (tempfile::tempdir().unwrap(), self.cluster.world_size());
        let (is_shared, stay_in_place): (bool, bool) = self.random.random();
        let disk = |rank: usize| root.path().join(if is_shared { 0 } else { rank }.to_string());
        for file in files {
            let to =
                disk(if stay_in_place { file % ranks } else { self.random.random_range(0..ranks) });
            std::fs::create_dir_all(&to).unwrap();
            for name in [&format!("gradhook-1-rank-{file}.safetensors"), "gradhook-checkpoint.json"]
            {
                std::fs::copy(saved.folder.path().join(name), to.join(name)).unwrap();
            }
        }
        self.cluster.each(|rank, reducer| reducer.load(disk(rank)).unwrap());
        let held = self.mean_residual().into_iter().enumerate();
        let saved = self.saved.as_ref().unwrap();
        self.owed = held.map(|(at, holds)| saved.owed_without(&lost, at, holds)).collect();
        self.has_applied_a_step = false;
    }
}

#[test]
fn replicas_are_equal_the_mean_residual_is_what_is_owed_and_results_stay_ordinary() {
    for seed in 0..44 {
        let mut history = History {
            owed: vec![0.0; span(SHAPES.len() - 1).end],
            cluster: Cluster::new(&builtin("powersgd"), LAYOUTS[seed as usize % LAYOUTS.len()]),
            random: ChaCha8Rng::seed_from_u64(seed),
            hook: "powersgd",
            has_applied_a_step: false,
            saved: None,
        };
        for turn in 0..60 {
            let event = history.random.random_range(0..17);
            match event {
                0 => history.step_that_is_not_applied(1.0, true),
                1 => history.step_that_is_not_applied(1e6, true),
                2 => history.step_that_is_not_applied(1e6, false),
                3 => history.swap(),
                4 => history.regroup(),
                5 => history.save(),
                6 => history.load(false),
                7 => history.load(true),
                _ => history.step(),
            }
            println!(
                "{seed}, {turn}: event {event}, then {} in {:?}",
                history.hook, history.cluster.layout
            );
            let held = history.mean_residual();
            for index in 0..SHAPES.len() {
                let case = format!("seed {seed}, turn {turn}, the mean residual of p{index}");
                assert_close(&held[span(index)], &history.owed[span(index)], TOLERANCE, &case);
            }
        }
    }
}
