//! Times whole steps through the sandbox on one rank, as a multiple of one copy of the gradient.
//!
//!     cargo bench --bench step [-- WORD...]
//!
//! runs the rows whose label has all the words. Each timed step follows a timed copy, which
//! also refills the gradient, so both see the machine in the same state.

use std::time::{Duration, Instant};

use gradhook::{
    Bucket, Config, DType, LocalTransport, Parameter, Reducer, Settings, bucket_ranges,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const MODELS: [(&str, &str); 2] = [
    ("resnet50", include_str!("../../tests/vectors/resnet50.json")),
    ("gpt2", include_str!("../../tests/vectors/gpt2.json")),
];
/// DDP's default.
const BUCKET_BYTES: usize = 25 << 20;
const WARM_UP_STEPS: usize = 10;
const TIMED_STEPS: usize = 21;
/// Each step's gradient starts somewhere else in a pool of noise that is this much longer.
const SPARE_NOISE: usize = 1 << 20;

fn hooks() -> anyhow::Result<Vec<(String, Config)>> {
    let low_rank = |hook: &str, rank: i32| -> anyhow::Result<_> {
        let config = Config::new(hook)?.option("start_powerSGD_iter", 0);
        Ok((format!("{hook} rank={rank}"), config.option("matrix_approximation_rank", rank)))
    };
    let mut hooks = vec![
        low_rank("powersgd", 1)?,
        low_rank("powersgd", 4)?,
        low_rank("powersgd", 32)?,
        low_rank("powersgd-batched", 4)?,
    ];
    hooks.push(("dgc ratio=0.001".into(), Config::new("dgc")?));
    for name in ["dense", "fp16", "bf16"] {
        hooks.push((name.into(), Config::new(name)?));
    }
    Ok(hooks)
}

fn main() -> anyhow::Result<()> {
    let words: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    println!("| model | hook | copy, ms | step, ms | copies | quartiles | guest | planning |");
    println!("| --- | --- | --- | --- | --- | --- | --- | --- |");
    for (model, json) in MODELS {
        let shapes: Vec<(String, Vec<usize>)> = serde_json::from_value(
            serde_json::from_str::<serde_json::Value>(json)?["parameters"].take(),
        )?;
        let parameters: Vec<_> =
            shapes.iter().map(|(name, shape)| Parameter::new(name, shape, DType::F32)).collect();
        let mut noise = None;
        for (hook, config) in hooks()? {
            if words.iter().all(|word| format!("{model} {hook}").contains(word)) {
                let noise = noise.get_or_insert_with(|| {
                    normal_noise(
                        parameters.iter().map(Parameter::numel).sum::<usize>() + SPARE_NOISE,
                    )
                });
                println!("| {model} | {hook} | {} |", measure(&config, &parameters, noise)?);
            }
        }
    }
    Ok(())
}

fn normal_noise(count: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let normal = |_| {
        let (radius, angle): (f32, f32) = random.random();
        1e-3 * (-2.0 * (1.0 - radius).ln()).sqrt() * (std::f32::consts::TAU * angle).cos()
    };
    (0..count).map(normal).collect()
}

fn measure(config: &Config, parameters: &[Parameter], noise: &[f32]) -> anyhow::Result<String> {
    let transport = LocalTransport::group(1, Duration::from_secs(1))?.remove(0);
    let mut reducer = Reducer::new(config, parameters, transport, Settings::default().threads(1))?;
    let buckets: Vec<Vec<usize>> =
        bucket_ranges(parameters, BUCKET_BYTES).into_iter().map(Iterator::collect).collect();
    let mut gradient = vec![0.0f32; noise.len() - SPARE_NOISE];
    let mut random = ChaCha8Rng::seed_from_u64(1);

    let (mut copies, mut steps, mut before) = (Vec::new(), Vec::new(), reducer.stats().seconds);
    for step in 0..WARM_UP_STEPS + TIMED_STEPS {
        if step == WARM_UP_STEPS {
            (copies, steps, before) = (Vec::new(), Vec::new(), reducer.stats().seconds);
        }
        let source = &noise[16 * random.random_range(0..SPARE_NOISE / 16)..][..gradient.len()];
        let started = Instant::now();
        gradient.copy_from_slice(source);
        copies.push(started.elapsed().as_secs_f64());

        let started = Instant::now();
        let mut rest = &mut gradient[..];
        for bucket in &buckets {
            let (part, after) =
                rest.split_at_mut(bucket.iter().map(|&index| parameters[index].numel()).sum());
            reducer.reduce(Bucket::new(bucket, part))?;
            rest = after;
        }
        steps.push(started.elapsed().as_secs_f64());
    }

    let after = reducer.stats().seconds;
    let percent = |seconds: f64| 100.0 * seconds / steps.iter().sum::<f64>();
    let [low, ratio, high] =
        quartiles(steps.iter().zip(&copies).map(|(step, copy)| step / copy).collect());
    Ok(format!(
        "{:.1} | {:.1} | {ratio:.2} | {low:.2} to {high:.2} | {:.1}% | {:.1}%",
        1e3 * quartiles(copies.clone())[1],
        1e3 * quartiles(steps.clone())[1],
        percent(after.guest - before.guest),
        percent(after.plan - before.plan),
    ))
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[quarter * (values.len() - 1) / 4])
}
