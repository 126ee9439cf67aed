//! `gradhook new`.

mod python;

use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::Context;
use serde::Serialize;

use super::output::print;
use crate::{Error, Result, text};
pub use python::new_python;

macro_rules! sdk_files {
    ($($path:literal),* $(,)?) => {
        [$((concat!("sdk/", $path), include_str!(concat!("../../../../hooks-sdk/", $path)))),*]
    };
}

/// A new crate gets its own copy of the SDK, so it needs no repository, and fits this host.
const SDK: &[(&str, &str)] = &sdk_files![
    "src/blocks.rs",
    "src/bucket.rs",
    "src/collectives.rs",
    "src/context.rs",
    "src/export.rs",
    "src/expr.rs",
    "src/hook.rs",
    "src/lib.rs",
    "src/options.rs",
    "src/quantize.rs",
    "src/quantized_mean.rs",
    "src/random.rs",
    "src/ranges.rs",
    "src/selection.rs",
    "src/shards.rs",
    "src/state.rs",
    "src/tensor.rs",
    "src/timings.rs",
    "src/transfer.rs",
    "wit/hook.wit",
];

/// Names that cargo or rustc refuse, or that would hide the hook's functions in its errors.
const TAKEN: [&str; 11] = [
    "alloc",
    "core",
    "crate",
    "dlmalloc",
    "gradhook_sdk",
    "self",
    "std",
    "super",
    "test",
    "wit_bindgen",
    "wit_component",
];

const BUILD: &str = "cargo build --release --target wasm32-unknown-unknown";

#[derive(Serialize)]
struct Created {
    folder: String,
    name: String,
    /// What to run in the folder.
    build: &'static str,
    /// What that makes, relative to the folder.
    wasm: String,
}

pub fn new(folder: &Path, json: bool) -> anyhow::Result<()> {
    if folder.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("py")) {
        return Err(
            Error::Usage(format!("{} names a Python file; add --python", shown(folder))).into()
        );
    }
    claim(folder)?;
    let resolved = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let name = crate_name(&resolved.file_name().unwrap_or_default().to_string_lossy());
    let wasm = format!("target/wasm32-unknown-unknown/release/{}.wasm", name.replace('-', "_"));
    let created = Created { folder: folder.to_string_lossy().into(), name, build: BUILD, wasm };

    for (path, contents) in created.files() {
        let path = folder.join(path);
        write_new(&path, &contents).with_context(|| {
            format!("{} can't be written, so the crate is incomplete", shown(&path))
        })?;
    }
    print(&created, json, |Created { name, build, wasm, .. }| {
        format!(
            "Created the hook `{name}` in {}. Its code is src/lib.rs. In that folder, run:\n\n    \
             rustup target add wasm32-unknown-unknown\n    {build}\n    gradhook check {wasm}",
            shown(folder)
        )
    })
}

impl Created {
    fn files(&self) -> Vec<(&'static str, String)> {
        let fill = |template: &str| {
            template
                .replace("{name}", &self.name)
                .replace("{build}", self.build)
                .replace("{wasm}", &self.wasm)
                .replace("{version}", env!("CARGO_PKG_VERSION"))
                .replace("{rust-version}", env!("CARGO_PKG_RUST_VERSION"))
        };
        let mut files = vec![
            ("Cargo.toml", fill(include_str!("template/manifest.toml"))),
            ("README.md", fill(include_str!("template/README.md"))),
            (".gitignore", "/target\n".into()),
            ("src/lib.rs", include_str!("template/lib.rs").into()),
            ("sdk/Cargo.toml", include_str!("../../../../hooks-sdk/Cargo.toml").into()),
            ("sdk/LICENSE", include_str!("../../../../LICENSE").into()),
        ];
        files.extend(SDK.iter().map(|&(path, contents)| (path, contents.into())));
        files
    }
}

/// Makes the folder, unless it is there already with nothing in it but `.git`.
fn claim(folder: &Path) -> Result<()> {
    let refuse = |problem: String| Error::Usage(format!("{} {problem}", shown(folder)));
    std::fs::create_dir_all(folder).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => refuse("is a file; name a new or empty folder".into()),
        _ => refuse(format!("can't be made: {error}")),
    })?;
    let entries = folder.read_dir().map_err(|error| refuse(format!("can't be read: {error}")))?;
    match entries.flatten().find(|entry| entry.file_name() != ".git") {
        Some(_) => Err(refuse("is not empty; name a new or empty folder".into())),
        None => Ok(()),
    }
}

/// The nearest name to the folder's that a crate can have.
fn crate_name(folder: &str) -> String {
    let words = folder.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-").to_lowercase();
    match name.chars().next() {
        None => "hook".into(),
        Some('a'..='z') if !TAKEN.contains(&name.replace('-', "_").as_str()) => name,
        Some(_) => format!("hook-{}", name.trim_start_matches('_')),
    }
}

fn write_new(path: &Path, contents: &str) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    std::fs::File::create_new(path)?.write_all(contents.as_bytes())
}

fn shown(path: &Path) -> String {
    text::printable(&path.to_string_lossy())
}
