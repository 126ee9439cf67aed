//! Guarantee 1. `Group::step` checks that all ranks have the same bits.

use crate::support::*;

fn run(config: &Config, dtype: DType, settings: Settings) -> Vec<u32> {
    let parameters = model_of(dtype, &[&[300, 401], &[300], &[16, 3, 3, 3], &[70, 90]]);
    let mut group = Group::with_settings(config, &parameters, 3, settings).unwrap();
    group.buckets = vec![vec![3, 2], vec![1, 0]];
    (0..3).flat_map(|step| group.seeded_step(step)).map(f32::to_bits).collect()
}

#[test]
fn a_run_repeats_bit_for_bit_on_any_number_of_threads() {
    for hook in BUILTINS {
        for dtype in FLOATS {
            let run = |threads| run(&builtin(hook), dtype, Settings::default().threads(threads));
            assert!(run(1) == run(3), "{hook} in {dtype}");
        }
    }
}

#[test]
fn the_seed_changes_the_hooks_that_draw_numbers() {
    for hook in ["powersgd", "powersgd-batched", "dgc"] {
        let run = |seed| run(&builtin(hook), DType::F32, Settings::default().seed(seed));
        assert!(run(1) == run(1) && run(1) != run(2), "{hook}");
    }
}

#[test]
fn being_ready_to_fall_back_changes_no_result() {
    for hook in BUILTINS {
        let config = without_momentum(hook);
        let [raise, dense] = [OnFailure::Raise, OnFailure::Dense]
            .map(|mode| run(&config.clone().on_failure(mode), DType::F16, Settings::default()));
        assert!(raise == dense, "{hook}");
    }
}

#[test]
fn sixty_four_ranks_agree_and_lose_nothing() {
    for hook in BUILTINS {
        let config = match hook {
            "quantize" => builtin(hook).option("use_error_feedback", true),
            _ => without_momentum(hook),
        };
        let mut group = Group::new(&config, &model(MIXED), 64);
        let inputs = group.gradients(0);
        let mut accounted = wide(&group.step(&inputs));
        if ["demo", "powersgd-quantized"].contains(&hook) {
            // These keep no account of what their last rounding loses.
            continue;
        }
        add(&mut accounted, &mean(&group.residuals()));
        let wire = FLOATS[BUILTINS[..3].iter().position(|&plain| plain == hook).unwrap_or(0)];
        assert_close(&accounted, &mean(&inputs), 2.0 * epsilon(wire), hook);
    }
}
