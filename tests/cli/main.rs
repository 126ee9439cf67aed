//! Tests of the `gradhook` command, as a user runs it.

mod config;
mod describe;
mod replay;
mod training;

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

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    fn run(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gradhook"));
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
        let output = self.run(&format!("{arguments} --json"));
        assert_eq!(output.status, 0, "{}", output.stderr);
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

fn builtin(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/builtins/{name}.wasm", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[track_caller]
fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap_or_else(|| panic!("no number `{key}` in {report}"))
}
