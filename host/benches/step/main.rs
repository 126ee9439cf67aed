//! Times whole steps through the sandbox on one rank, as a multiple of one copy of the gradient.
//!
//!     cargo bench --bench step -- --help
//!
//! Each timed step follows a timed copy, which also refills the gradient, so both see the
//! machine in the same state. This is the quick loop for tuning; `benchmarks/` has the peers.

mod peers;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use clap::Parser;
use gradhook::half::{bf16, f16};
use gradhook::{Bucket, Config, Float, Parameter, Reducer, Settings, bucket_ranges};
use peers::{Link, PretendedPeers};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// DDP's default.
const BUCKET_BYTES: usize = 25 << 20;
/// In bytes, as PyTorch's allocator has it.
const ALIGNMENT: usize = 64;
/// Each step's gradient starts somewhere else in noise that repeats after this many elements.
const NOISE_PERIOD: usize = 3_000_017;

#[derive(Parser)]
struct Arguments {
    /// Built-in names or .wasm paths, each with any options: powersgd,warm_start=false
    #[arg(default_values = ["powersgd,matrix_approximation_rank=4", "dgc"])]
    hooks: Vec<String>,
    /// `small` is 10,000 tensors of 32 x 32.
    #[arg(long, default_value = "resnet50", value_parser = ["resnet50", "gpt2", "smollm2", "small"])]
    model: String,
    #[arg(long, default_value = "f32", value_parser = ["f32", "f16", "bf16"])]
    dtype: String,
    #[arg(long)]
    loss_scale: Option<f32>,
    /// Run the kernels of one rank of this many. Its peers are pretended, and their time is left out.
    #[arg(long, default_values_t = [1], value_delimiter = ',')]
    ranks: Vec<usize>,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Timed steps, which follow a third as many untimed ones.
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    match &arguments.dtype[..] {
        "f16" => run(&arguments, f16::from_f32),
        "bf16" => run(&arguments, bf16::from_f32),
        _ => run(&arguments, f32::from),
    }
}

fn run<T: Float>(arguments: &Arguments, narrow: fn(f32) -> T) -> anyhow::Result<()> {
    let parameters: Vec<_> = shapes(&arguments.model)?
        .iter()
        .map(|(name, shape)| Parameter::new(name, shape, T::DTYPE))
        .collect();
    let length = parameters.iter().map(Parameter::numel).sum::<usize>() + NOISE_PERIOD;
    let period: Vec<T> = normal_noise().take(NOISE_PERIOD).map(narrow).collect();
    let noise = period.repeat(length.div_ceil(NOISE_PERIOD));
    println!("| hook | ranks | copy, ms | step, ms | copies | quartiles | guest | planning |");
    println!("| --- | --- | --- | --- | --- | --- | --- | --- |");
    for hook in &arguments.hooks {
        for &ranks in &arguments.ranks {
            let row = measure(arguments, &config(hook)?, ranks, &parameters, &noise)?;
            println!("| {hook} | {ranks} | {row} |");
        }
    }
    Ok(())
}

fn shapes(model: &str) -> anyhow::Result<Vec<(String, Vec<usize>)>> {
    let json = match model {
        "resnet50" => include_str!("../../../tests/vectors/resnet50.json"),
        "gpt2" => include_str!("../../../tests/vectors/gpt2.json"),
        "smollm2" => return Ok(numbered(smollm2())),
        _ => return Ok(numbered(vec![vec![32, 32]; 10_000])),
    };
    let mut model: serde_json::Value = serde_json::from_str(json)?;
    Ok(serde_json::from_value(model["parameters"].take())?)
}

/// The shapes of SmolLM2-135M, a Llama whose width is no multiple of 128.
fn smollm2() -> Vec<Vec<usize>> {
    let (width, heads, inner) = (576, 192, 1536);
    let attention = [[width, width], [heads, width], [heads, width], [width, width]];
    let matrices = attention.into_iter().chain([[inner, width], [inner, width], [width, inner]]);
    let layer = matrices.map(Vec::from).chain([vec![width], vec![width]]);
    let layers = std::iter::repeat_n(layer, 30).flatten();
    [vec![49_152, width]].into_iter().chain(layers).chain([vec![width]]).collect()
}

fn numbered(shapes: Vec<Vec<usize>>) -> Vec<(String, Vec<usize>)> {
    shapes.into_iter().enumerate().map(|(index, shape)| (format!("p{index}"), shape)).collect()
}

fn config(hook: &str) -> anyhow::Result<Config> {
    let (name, options) = hook.split_once(',').unwrap_or((hook, ""));
    let mut config = Config::new(name)?;
    if name.starts_with("powersgd") {
        config = config.option("start_powerSGD_iter", 0);
    }
    for option in options.split_terminator(',') {
        let (key, value) = option.split_once('=').unwrap_or((option, "true"));
        config = config.option(key, value);
    }
    Ok(config)
}

fn normal_noise() -> impl Iterator<Item = f32> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    std::iter::repeat_with(move || {
        let (radius, angle): (f32, f32) = random.random();
        1e-3 * (-2.0 * (1.0 - radius).ln()).sqrt() * (std::f32::consts::TAU * angle).cos()
    })
}

fn measure<T: Float>(
    arguments: &Arguments,
    config: &Config,
    ranks: usize,
    parameters: &[Parameter],
    noise: &[T],
) -> anyhow::Result<String> {
    let link = Arc::new(Mutex::new(Link::default()));
    let transport = PretendedPeers::new(ranks, link.clone());
    let settings = Settings::default().threads(arguments.threads);
    let mut reducer = Reducer::new(config, parameters, transport, settings)?;
    let buckets: Vec<Vec<usize>> =
        bucket_ranges(parameters, BUCKET_BYTES).into_iter().map(Iterator::collect).collect();
    let len = parameters.iter().map(Parameter::numel).sum();
    let mut memory = noise[..len + ALIGNMENT].to_vec();
    let first = memory.as_ptr().align_offset(ALIGNMENT);
    let gradient = &mut memory[first..][..len];
    let mut random = ChaCha8Rng::seed_from_u64(1);

    let mut samples = Vec::new();
    for _ in 0..arguments.steps + arguments.steps / 3 {
        let source = &noise[16 * random.random_range(0..NOISE_PERIOD / 16)..][..gradient.len()];
        let before = reducer.stats().seconds;
        let started = Instant::now();
        gradient.copy_from_slice(source);
        let copy = started.elapsed().as_secs_f64();

        *link.lock().unwrap() = Link::default();
        let started = Instant::now();
        let mut rest = &mut gradient[..];
        reducer.reduce_all(buckets.iter().map(|indices| {
            let len = indices.iter().map(|&index| parameters[index].numel()).sum();
            let bucket = Bucket::new(indices, rest.split_off_mut(..len).unwrap());
            match arguments.loss_scale {
                Some(scale) => bucket.with_loss_scale(scale),
                None => bucket,
            }
        }))?;
        let step = started.elapsed() - link.lock().unwrap().spent;
        let (step, after) = (step.as_secs_f64(), reducer.stats().seconds);
        let (guest, plan) = (after.guest - before.guest, after.plan - before.plan);
        samples.push([1e3 * copy, 1e3 * step, step / copy, 1e2 * guest / step, 1e2 * plan / step]);
    }

    let timed = &samples[arguments.steps as usize / 3..];
    let [[_, copy, _], [_, step, _], [low, ratio, high], [_, guest, _], [_, plan, _]] =
        std::array::from_fn(|column| quartiles(timed.iter().map(|row| row[column]).collect()));
    Ok(format!(
        "{copy:.1} | {step:.1} | {ratio:.2} | {low:.2} to {high:.2} | {guest:.2}% | {plan:.2}%"
    ))
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[quarter * (values.len() - 1) / 4])
}
