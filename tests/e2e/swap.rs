mod payouts;

use crate::support::*;

/// Steps in which the host pays the few gradients' worth that these tests leave.
const PAYOUT: u64 = 28;

/// The mean inputs so far, less the outputs so far.
struct Ledger {
    owed: Vec<f64>,
    step: u64,
}

impl Ledger {
    fn new(group: &Group) -> Self {
        Self { owed: vec![0.0; group.parameters.iter().map(Parameter::numel).sum()], step: 0 }
    }

    fn run(&mut self, group: &mut Group, steps: u64) {
        for _ in 0..steps {
            let inputs = group.gradients(self.step);
            for (index, output) in group.step(&inputs).into_iter().enumerate() {
                let sum: f64 = inputs.iter().map(|input| f64::from(input[index])).sum();
                self.owed[index] += sum / inputs.len() as f64 - f64::from(output);
            }
            self.step += 1;
        }
    }

    fn largest(&self) -> f64 {
        self.owed.iter().fold(0.0, |largest, owed| owed.abs().max(largest))
    }

    #[track_caller]
    fn assert_settled(&self) {
        assert!(self.largest() < 1e-4, "{} was lost", self.largest());
    }
}

fn swap(group: &mut Group, config: &Config) {
    group.each(|_, reducer| reducer.swap(config).unwrap());
}

fn under_way(ranks: usize) -> (Group, Ledger) {
    let mut group = Group::new(&builtin("powersgd"), &model(MIXED), ranks);
    group.buckets = vec![vec![5, 4, 3], vec![2, 1, 0]];
    let mut ledger = Ledger::new(&group);
    ledger.run(&mut group, 4);
    assert!(ledger.largest() > 0.1);
    (group, ledger)
}

#[test]
fn no_gradient_is_lost_from_powersgd_to_dgc_to_dense() {
    for (ranks, on_failure) in [(1, OnFailure::Raise), (3, OnFailure::Raise), (2, OnFailure::Dense)]
    {
        let (mut group, mut ledger) = under_way(ranks);
        let residuals = group.residuals();
        swap(&mut group, &without_momentum("dgc").on_failure(on_failure));
        let of_ranks = |at: usize| residuals.iter().map(move |own| own[at]);
        let mean = (0..residuals[0].len()).map(|at| of_ranks(at).sum::<f64>() / ranks as f64);
        let mean = Vec::from_iter(mean);
        for own in group.residuals() {
            assert!(own.iter().zip(&mean).all(|(own, mean)| (own - mean).abs() < 1e-6));
        }
        ledger.run(&mut group, 4);
        assert!(ledger.largest() > 0.1);

        swap(&mut group, &builtin("dense").on_failure(on_failure));
        for steps in [PAYOUT, 1] {
            ledger.run(&mut group, steps);
            ledger.assert_settled();
        }
        assert_eq!((group.stats().steps, group.state("p0", "residual")), (9 + PAYOUT, None));
        assert_eq!(
            group.logged(0, Level::Warning),
            ["dropped state that no longer fits: `q` (3 tensors)"]
        );
    }
}

#[test]
fn the_residual_of_a_newly_excluded_parameter_is_paid_out() {
    let (mut group, mut ledger) = under_way(2);

    swap(&mut group, &builtin("powersgd").exclude("*"));
    ledger.run(&mut group, PAYOUT);
    ledger.assert_settled();
}

#[test]
fn a_resume_under_another_hook_is_a_swap() {
    let (mut group, mut ledger) = under_way(3);
    let folder = tempfile::tempdir().unwrap();
    group.each(|_, reducer| reducer.save(folder.path()).unwrap());
    // The second time, the residual is still owed in the checkpoint itself.
    for _ in 0..2 {
        group = Group::new(&builtin("dense"), &model(MIXED), 2);
        group.each(|_, reducer| {
            reducer.load(folder.path()).and_then(|()| reducer.save(folder.path())).unwrap()
        });
    }
    ledger.run(&mut group, PAYOUT);
    ledger.assert_settled();
}

#[test]
fn other_options_keep_the_state_that_still_fits() {
    let (mut group, mut ledger) = under_way(2);
    let q = group.state("p0", "q");
    swap(&mut group, &builtin("powersgd").option("random_seed", 7));
    assert_eq!(group.state("p0", "q"), q);
    ledger.run(&mut group, 1);
    assert_eq!(group.logged(0, Level::Warning), [""; 0]);

    swap(&mut group, &builtin("powersgd").option("matrix_approximation_rank", 1));
    ledger.run(&mut group, 1);
    assert_eq!(group.state("p0", "q").unwrap().len(), 53);
    assert_eq!(
        group.logged(0, Level::Warning),
        ["dropped state that no longer fits: `q` (3 tensors)"]
    );
}

#[test]
fn a_hook_that_fails_to_load_on_one_rank_leaves_the_old_one_on_all() {
    let ((mut group, _), (mut twin, _)) = (under_way(3), under_way(3));
    let whole = repository().join("host/builtins/dgc.wasm");
    let half_written = tempfile::Builder::new().suffix(".wasm").tempfile().unwrap();
    std::fs::write(&half_written, &std::fs::read(&whole).unwrap()[..30_000]).unwrap();
    let outcomes = group.each(|rank, reducer| {
        reducer.swap(&Config::new(if rank == 2 { half_written.path() } else { &whole })?)
    });
    assert_mentions(same_error(outcomes), &["on rank 2", "is damaged"]);

    let outcomes =
        group.each(|rank, reducer| reducer.swap(&builtin(["dgc", "dense", "dgc"][rank])));
    assert_mentions(same_error(outcomes), &["sha256 differs"]);
    assert!(bits(&group.seeded_step(9)) == bits(&twin.seeded_step(9)));
}

#[test]
fn leaving_a_hook_that_applied_momentum_gets_a_warning() {
    let mut group = Group::new(&builtin("dgc"), &model(MIXED), 1);
    swap(&mut group, &builtin("dense"));
    assert_mentions(group.logged(0, Level::Warning).concat(), &["give the optimizer momentum"]);
}

#[test]
fn a_swap_ends_a_fallback() {
    let mut group = Group::new(&misbehaving("trap").on_failure(OnFailure::Dense), &model(MIXED), 2);
    group.seeded_step(0);
    swap(&mut group, &builtin("powersgd"));
    group.seeded_step(1);
    assert!(group.state("p0", "q").is_some());
}
