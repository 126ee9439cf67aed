//! Results don't depend on the floating-point mode of the caller's thread, which is left as it was.

use std::arch::asm;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use gradhook::{Bucket, LocalTransport, Reducer};

use crate::support::*;

const STANDARD: u32 = 0x1f80;
/// Flush-to-zero and denormals-are-zero, as `torch.set_flush_denormal(True)` sets them.
const FLUSHING: u32 = STANDARD | 0x8040;
const UPWARD: u32 = STANDARD | 0x4000;
const TOWARD_ZERO: u32 = STANDARD | 0x6000;

fn mode() -> u32 {
    let mut word = 0u32;
    // SAFETY: it writes only `word`.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word) };
    word & !0x3f
}

fn set_mode(word: u32) {
    // SAFETY: these tests do no arithmetic of their own in another mode.
    unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word) };
}

/// Each rank's results, for a step of subnormal gradients and two of ordinary ones.
fn results(config: &Config, modes: [u32; 3]) -> Vec<Vec<u32>> {
    // The first is large enough for the helper threads.
    let parameters = model(&[&[512, 512], &[37], &[37, 53]]);
    let steps = [(0, 1e-39), (1, 1.0), (2, 1.0)]
        .map(|(seed, size)| scaled(&gradients(&parameters, modes.len(), seed), size));
    let transports = LocalTransport::group(modes.len(), Duration::from_secs(60)).unwrap();
    on_threads(transports, |rank, transport| {
        set_mode(modes[rank]);
        let settings = Settings::default().threads(2);
        let mut reducer = Reducer::new(config, &parameters, transport, settings).unwrap();
        let mut all = Vec::new();
        for step in &steps {
            let mut flat = step[rank].clone();
            reducer.reduce(Bucket::new(&[0, 1, 2], &mut flat).with_loss_scale(3.0)).unwrap();
            assert_eq!(mode(), modes[rank]);
            all.extend(bits(&flat));
        }
        all
    })
}

#[test]
fn every_built_in_gives_the_same_bits_in_any_mode() {
    for name in BUILTINS {
        let [usual, odd] = [[STANDARD; 3], [FLUSHING, UPWARD, TOWARD_ZERO]]
            .map(|modes| results(&builtin(name), modes));
        assert!(usual == odd, "{name}");
    }
}

#[test]
fn a_configs_numbers_are_the_same_in_any_mode() {
    let read = |_, mode| {
        set_mode(mode);
        let config = config_file("[hook]\nuse = 'topk'\noptions.compress_ratio = 0.3");
        set_mode(STANDARD);
        format!("{config:?}").contains("Number(0.3)")
    };
    assert_eq!(on_threads([UPWARD, TOWARD_ZERO], read), [true; 2]);
}

#[test]
fn a_logger_runs_in_the_callers_mode_and_cannot_change_the_hosts() {
    let config = builtin("powersgd").option("compression_stats_logging_frequency", 1);
    let parameters = model(&[&[37, 53]]);
    let inputs = gradients(&parameters, 1, 0).remove(0);
    let run = |_, (callers, left_by_logger)| {
        let seen = Arc::new(AtomicU32::new(0));
        let loggers = seen.clone();
        let settings = Settings::default().logger(move |_, _| {
            loggers.store(mode(), Ordering::Relaxed);
            set_mode(left_by_logger);
        });
        let transport = LocalTransport::group(1, Duration::from_secs(60)).unwrap().remove(0);
        set_mode(callers);
        let mut reducer = Reducer::new(&config, &parameters, transport, settings).unwrap();
        let mut flat = inputs.clone();
        (0..3).for_each(|_| reducer.reduce(Bucket::new(&[0], &mut flat)).unwrap());
        assert_eq!([seen.load(Ordering::Relaxed), mode()], [callers; 2]);
        bits(&flat).to_vec()
    };
    let results = on_threads([(STANDARD, STANDARD), (FLUSHING, UPWARD)], run);
    assert!(results[0] == results[1]);
}
