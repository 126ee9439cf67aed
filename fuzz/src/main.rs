//! `fuzz/run` builds and starts this. The first argument is a target, and the rest are libFuzzer's.

mod libfuzzer;

use std::sync::LazyLock;

use gradhook::{
    Bucket, Config, DType, Error, LocalTransport, Parameter, Reducer, Result, Settings,
};

const LIMITS: &str = include_str!("../../tests/hooks/random-calls/limits.toml");

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("loader") => libfuzzer::run(loader),
        Some("plan") => libfuzzer::run(plan),
        _ => eprintln!("usage: fuzz/run loader|plan [SECONDS]"),
    }
}

/// Any bytes as a hook's file.
fn loader(wasm: &[u8]) {
    static CONFIG: LazyLock<Config> = LazyLock::new(|| config_for("input.wasm"));
    std::fs::write("input.wasm", wasm).unwrap();
    let outcome = steps(&CONFIG, 1, None);
    let is_expected =
        |error: &Error| matches!(error, Error::HookFile(_) | Error::Config(_) | Error::Hook(_));
    assert!(outcome.as_ref().err().is_none_or(is_expected), "{outcome:?}");
}

/// Any bytes as calls from a real guest, through checking, scheduling and the CPU backend.
fn plan(input: &[u8]) {
    static CONFIG: LazyLock<Config> = LazyLock::new(|| config_for("random_calls.wasm"));
    let Some((&setup, program)) = input.split_first() else { return };
    let program: Vec<f64> = program.iter().map(|&byte| byte.into()).collect();
    let config = CONFIG.clone().option("program", program).check_every(0);
    let (ranks, loss_scale) = (1 + usize::from(setup & 3 == 3), (setup & 4 != 0).then_some(4.0));
    let outcome = steps(&config, ranks, loss_scale);
    assert!(matches!(outcome, Ok(()) | Err(Error::Hook(_))), "{outcome:?}");
}

/// Two steps, which all ranks must end alike. One that fails must leave the gradients whole.
fn steps(config: &Config, ranks: usize, loss_scale: Option<f32>) -> Result<()> {
    let model = [("weight", &[9, 17][..]), ("bias", &[5])]
        .map(|(name, shape)| Parameter::new(name, shape, DType::F32));
    let input: Vec<f32> = (0..9 * 17 + 5).map(|at: u8| f32::from(at % 7) - 2.0).collect();
    let one_rank = |transport: LocalTransport| {
        let mut reducer = Reducer::new(config, &model, transport, Settings::default())?;
        (0..2).try_for_each(|_| {
            let mut gradient = input.clone();
            let bucket = Bucket::new(&[0, 1], &mut gradient);
            let outcome = reducer.reduce(match loss_scale {
                Some(scale) => bucket.with_loss_scale(scale),
                None => bucket,
            });
            assert!(outcome.is_ok() || gradient == input, "{outcome:?} changed the gradients");
            outcome
        })
    };
    let mut transports = LocalTransport::group(ranks, config.collective_timeout())?;
    std::thread::scope(|scope| {
        let peers = Vec::from_iter(transports.drain(1..).map(|it| scope.spawn(|| one_rank(it))));
        let outcome = one_rank(transports.remove(0));
        peers.into_iter().for_each(|peer| assert_eq!(peer.join().unwrap(), outcome));
        outcome
    })
}

fn config_for(hook: &str) -> Config {
    std::fs::write("gradhook.toml", format!("[hook]\nuse = '{hook}'\n{LIMITS}")).unwrap();
    Config::new("gradhook.toml").unwrap()
}
