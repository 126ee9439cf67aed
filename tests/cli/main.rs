//! Tests of the `gradhook` command, as a user runs it.

mod authors;
mod c_hook;
mod check;
mod check_at_size;
mod compare;
mod compressors;
mod config;
mod describe;
mod environment;
#[path = "../e2e/support/hooks.rs"]
mod hooks;
mod misbehaving;
mod new;
mod nodes;
mod pins;
mod replay;
mod resume;
mod training;

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// An empty folder to run the command in.
struct Folder(TempDir);

struct Output {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// With `<name>.wasm`, compiled from tests/hooks.
    fn with_test_hook(name: &str) -> Self {
        let folder = Self::new();
        folder.write(&format!("{name}.wasm"), std::fs::read(hooks::test_hook(name)).unwrap());
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    fn run(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gradhook"));
        // Only the Python tests have a Hub, which is a mock.
        command.env("HF_HUB_OFFLINE", "1");
        let output =
            command.args(arguments.split_whitespace()).current_dir(self.0.path()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Output {
            status: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// Runs a command that must succeed.
    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        self.failing(arguments, 0)
    }

    /// Runs a command that must end with this exit status, and still print its JSON.
    #[track_caller]
    fn failing(&self, arguments: &str, status: i32) -> Value {
        let output = self.run(&format!("{arguments} --json"));
        assert_eq!(output.status, status, "{arguments}: {}{}", output.stdout, output.stderr);
        serde_json::from_str(&output.stdout).unwrap()
    }

    /// Runs a command that must be refused as bad input, with all of `parts` in its message.
    #[track_caller]
    fn refuses(&self, arguments: &str, parts: &[&str]) {
        let output = self.run(arguments);
        assert_eq!(
            (output.status, output.stdout.as_str()),
            (2, ""),
            "{arguments}: {}",
            output.stderr
        );
        for part in parts {
            assert!(output.stderr.contains(part), "{arguments}: no {part:?} in {}", output.stderr);
        }
    }
}

fn builtin_names() -> Vec<String> {
    let files = std::fs::read_dir(hooks::repository().join("host/builtins")).unwrap();
    let name =
        |file: std::fs::DirEntry| Some(file.file_name().to_str()?.strip_suffix(".wasm")?.into());
    let names: Vec<String> = files.flatten().filter_map(name).collect();
    assert!(!names.is_empty());
    names
}

#[track_caller]
fn assert_mentions(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

fn builtin(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/builtins/{name}.wasm", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[track_caller]
fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap_or_else(|| panic!("no number `{key}` in {report}"))
}
