use std::path::PathBuf;

use clap::value_parser;

use crate::Config;
use crate::text::key_and_value;

/// Gradient compression for data-parallel training, with policies as WebAssembly files.
#[derive(clap::Parser)]
#[command(name = "gradhook", bin_name = "gradhook", version)]
#[command(
    after_help = "Exit status: 0 success, 1 the run or the check failed, 2 bad usage, config or hook file."
)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Subcommand,

    /// Print one JSON object on standard output
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Train the built-in digits model through a hook, or replay recorded gradients
    Run(RunArguments),
    /// Run the same workload under several hooks, and estimate when each pays off
    Compare(CompareArguments),
    /// Test a hook before trusting it
    Check(CheckArguments),
    /// Train a small transformer to see what a hook costs in loss (needs the Python package)
    Quality(QualityArguments),
    /// List the built-in hooks, or show a hook, a checkpoint or a trace
    Inspect {
        /// A built-in's name, a .wasm or .py file, a .toml config, a checkpoint's folder or a trace
        #[arg(value_name = "WHAT")]
        hook: Option<PathBuf>,
    },
    /// Start a hook of your own: a Rust crate, or a Python file
    New {
        /// A new or empty folder, or with --python a new file. It also names the hook
        #[arg(value_name = "PATH")]
        path: PathBuf,
        /// Write the hook in Python
        #[arg(long)]
        python: bool,
    },
    /// Show what this machine offers: SIMD level, GPUs, NVIDIA's libraries and networks
    Doctor,
}

#[derive(clap::Args)]
pub struct RunArguments {
    /// A config file, which the flags override [default: PowerSGD at rank 2]
    pub config: Option<PathBuf>,

    /// A built-in's name, a .wasm or .py file or a .toml config
    #[arg(long, value_name = "H")]
    pub hook: Option<PathBuf>,

    #[command(flatten)]
    pub options: OptionFlags,

    #[command(flatten)]
    pub workload: WorkloadArguments,

    /// Write a checkpoint to this folder at the end
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,

    /// Go on from a checkpoint for --steps more steps, under any hook and number of ranks
    #[arg(long, value_name = "DIR")]
    pub resume: Option<PathBuf>,

    /// Show each pass's time, the ops that were fused into it, and why it is a pass of its own
    #[arg(long)]
    pub profile: bool,

    /// Show all that the hook logs, from the debug level up, on every rank
    #[arg(long)]
    pub debug: bool,
}

#[derive(clap::Args)]
pub struct CheckArguments {
    /// A built-in's name, a .wasm or .py file or a .toml config
    #[arg(value_name = "H")]
    pub hook: PathBuf,

    #[command(flatten)]
    pub options: OptionFlags,

    /// Also try your model's shapes: a .safetensors file, a folder of them, or a .json file of
    /// names and shapes
    #[arg(long, value_name = "MODEL")]
    pub shapes: Option<PathBuf>,

    /// Where tensors live [default: cpu]
    #[arg(long, value_parser = ["cpu", "cuda"])]
    pub device: Option<String>,
}

#[derive(clap::Args, serde::Serialize)]
pub struct QualityArguments {
    /// A built-in's name, a .wasm or .py file or a .toml config; dense and the built-in of nearest
    /// bytes run too
    #[arg(value_name = "H")]
    #[serde(skip)]
    pub hook: PathBuf,

    #[command(flatten)]
    #[serde(skip)]
    pub options: OptionFlags,

    /// A hook that applies momentum gets SGD instead
    #[arg(long, default_value = "adamw", value_parser = ["adamw", "muon"])]
    pub optimizer: String,

    /// The learning rate of the hook's runs alone, for a hook that needs its own
    #[arg(long, value_name = "RATE", value_parser = rate)]
    pub lr: Option<f64>,

    /// The model, of 83,000, 470,000 or 1.7 million parameters
    #[arg(long, default_value = "small", value_parser = ["tiny", "small", "wide"])]
    pub size: String,

    /// How many ranks to run, as processes
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u64).range(2..=64))]
    pub ranks: u64,

    /// How many steps each run takes
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = value_parser!(u64).range(1..=10_000_000))]
    pub steps: u64,

    /// Each seeds a run's weights, batches and hook. Several, as in 0,1,2, show the noise
    #[arg(long, alias = "seed", value_name = "N,...", default_value = "0", value_delimiter = ',')]
    pub seeds: Vec<u32>,

    /// Draw the loss curves in this .svg or .png file. It replaces only a plot of this command's
    #[arg(long, value_name = "FILE", default_value = "quality.svg")]
    #[serde(skip)]
    pub plot: PathBuf,

    /// Write no plot
    #[arg(long, conflicts_with = "plot")]
    #[serde(skip)]
    pub no_plot: bool,
}

#[derive(clap::Args)]
pub struct CompareArguments {
    /// Built-ins' names, .wasm or .py files or .toml configs, each with its own options as in
    /// topk:compress_ratio=0.1; dense and bf16 always run too
    #[arg(value_name = "H", required = true)]
    pub hooks: Vec<PathBuf>,

    /// Also write one self-contained page with plots
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,

    /// Estimate link traffic and speeds for this many ranks, or nodes with --ranks-per-node [default: as many as run]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(2..=1024))]
    pub world_size: Option<u64>,

    /// Add a round trip of this length to the estimate, for each exchange
    #[arg(long, value_name = "MS", default_value_t = 0.0, value_parser = milliseconds)]
    pub latency_ms: f64,

    #[command(flatten)]
    pub options: OptionFlags,

    #[command(flatten)]
    pub workload: WorkloadArguments,
}

#[derive(clap::Args)]
pub struct OptionFlags {
    /// Set a hook's option; `gradhook inspect H` lists them
    #[arg(short = 'o', long = "option", value_name = "KEY=VALUE", value_parser = key_and_value)]
    pub pairs: Vec<(String, String)>,
}

impl OptionFlags {
    pub fn apply_to(&self, config: Config) -> Config {
        self.pairs.iter().fold(config, |config, (name, value)| config.option(name, value.as_str()))
    }
}

#[derive(clap::Args)]
pub struct WorkloadArguments {
    /// How many ranks to run, as threads [default: 4, or as many as the trace has]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=64))]
    pub ranks: Option<u64>,

    /// Put so many ranks in a node, and compress only between nodes
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=64))]
    pub ranks_per_node: Option<u64>,

    /// How many steps to run [default: 600, or as many as the trace has]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub steps: Option<u64>,

    /// Seeds the weights, the held-out set, the batches and the hook [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,

    /// Where tensors live [default: cpu]
    #[arg(long, value_parser = ["cpu", "cuda"])]
    pub device: Option<String>,

    /// Reduce the gradients in this safetensors file, in place of training
    #[arg(long, value_name = "TRACE")]
    pub replay: Option<PathBuf>,

    /// Close each bucket at this many MiB [default: 25 for a trace, a layer for the digits]
    #[arg(long = "bucket-mb", value_name = "MIB", value_parser = mebibytes)]
    pub bucket_bytes: Option<usize>,
}

fn mebibytes(argument: &str) -> Result<usize, &'static str> {
    let size = argument.parse().ok().filter(|&size: &f64| size > 0.0);
    Ok((size.ok_or("give a number above 0, such as 25")? * f64::from(1 << 20)).ceil() as usize)
}

fn rate(argument: &str) -> Result<f64, &'static str> {
    let rate = argument.parse().ok().filter(|&rate: &f64| rate > 0.0 && rate <= 1e6);
    rate.ok_or("give a number above 0 and up to 1e6, such as 0.003")
}

fn milliseconds(argument: &str) -> Result<f64, &'static str> {
    let time = argument.parse().ok().filter(|time| (0.0..=1e6).contains(time));
    time.ok_or("give a number from 0 to 1e6, such as 20")
}
