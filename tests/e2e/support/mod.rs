mod group;
mod hooks;
mod numbers;
mod rounding;

use std::path::PathBuf;

pub use gradhook::{Config, DType, Error, Level, OnFailure, Parameter, Rule, Settings};
pub use group::{Group, connect, on_threads, same_error};
pub use hooks::{repository, test_hook};
pub use numbers::*;
pub use rounding::{FORMATS, Rounded, Tiling};

pub const BUILTINS: [&str; 14] = [
    "dense",
    "fp16",
    "bf16",
    "powersgd",
    "powersgd-batched",
    "powersgd-adaptive",
    "powersgd-quantized",
    "dgc",
    "topk",
    "signsgd",
    "int8",
    "quantize",
    "demo",
    "sparseloco",
];
pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// A built-in, set to compress from the first step.
pub fn builtin(name: &str) -> Config {
    let options = builtin_options(name).into_iter();
    options.fold(Config::new(name).unwrap(), |config, (name, value)| config.option(name, value))
}

pub fn builtin_options(name: &str) -> Vec<(&'static str, f64)> {
    const START: (&str, f64) = ("start_powerSGD_iter", 0.0);
    const RANK: (&str, f64) = ("matrix_approximation_rank", 2.0);
    match name {
        "powersgd" | "powersgd-batched" => vec![START, RANK],
        "powersgd-quantized" => vec![RANK, ("block_size", 16.0)],
        "powersgd-adaptive" => vec![START, ("target_compression", 2.0), ("period", 2.0)],
        "dgc" | "topk" => vec![("compress_ratio", 0.05)],
        _ => Vec::new(),
    }
}

pub fn without_momentum(name: &str) -> Config {
    match name {
        "dgc" => builtin(name).option("momentum", 0),
        "sparseloco" => builtin(name).option("error_decay", 0),
        "demo" => builtin(name).option("compression_decay", 0),
        _ => builtin(name),
    }
}

pub fn misbehaving(fault: &str) -> Config {
    Config::new(test_hook("misbehaving")).unwrap().option("fault", fault)
}

/// A config for `hook` with `lines` under `[limits]`, which only a file can set.
pub fn limited(hook: impl Into<PathBuf>, lines: &str) -> Config {
    config_file(&format!("[hook]\nuse = {:?}\n[limits]\n{lines}\n", hook.into()))
}

pub fn config_file(text: &str) -> Config {
    let file = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    Config::new(&file).unwrap()
}

/// Parameters called p0, p1 and so on.
pub fn model_of(dtype: DType, shapes: &[&[usize]]) -> Vec<Parameter> {
    let parameter = |(index, shape)| Parameter::new(format!("p{index}"), shape, dtype);
    shapes.iter().copied().enumerate().map(parameter).collect()
}

pub fn model(shapes: &[&[usize]]) -> Vec<Parameter> {
    model_of(DType::F32, shapes)
}

/// Tensors that every compressing hook compresses, and some that it leaves.
pub const MIXED: &[&[usize]] = &[&[37, 53], &[37], &[16, 3, 3, 3], &[], &[3, 4], &[64, 9]];

pub fn vectors(file: &str) -> serde_json::Value {
    let bytes = std::fs::read(repository().join("tests/vectors").join(file)).unwrap();
    serde_json::from_slice(&bytes).unwrap()
}

/// From a JSON list of names and shapes.
pub fn parameters_in(list: &serde_json::Value) -> Vec<Parameter> {
    let list: Vec<(String, Vec<usize>)> = serde_json::from_value(list.clone()).unwrap();
    list.into_iter().map(|(name, shape)| Parameter::new(name, &shape, DType::F32)).collect()
}

#[track_caller]
pub fn assert_mentions(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}
