//! The hooks that ship with the host. `hooks/build` makes these files, and they load like any other.

macro_rules! builtins {
    ($($name:literal),*) => {
        &[$(($name, include_bytes!(concat!("../../builtins/", $name, ".wasm")))),*]
    };
}

const BUILTINS: &[(&str, &[u8])] = builtins![
    "auto",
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
    "sparseloco"
];

pub fn builtin_names() -> impl Iterator<Item = &'static str> {
    BUILTINS.iter().map(|&(name, _)| name)
}

pub fn builtin(name: &str) -> Option<&'static [u8]> {
    BUILTINS.iter().find(|(other, _)| *other == name).map(|&(_, wasm)| wasm)
}
