//! Builds the crates under tests/hooks. It stands alone, so that any test binary can include it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

const TARGET: &str = "wasm32-unknown-unknown";

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn test_hook(name: &str) -> PathBuf {
    static BUILD: Once = Once::new();
    let target_folder = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    BUILD.call_once(|| {
        let crates = std::fs::read_dir(repository().join("tests/hooks")).unwrap();
        let output = Command::new(env!("CARGO"))
            .current_dir(repository())
            .args(["build", "--profile", "hook", "--target", TARGET, "--target-dir"])
            .arg(target_folder)
            .args(crates.flat_map(|entry| ["--package".into(), entry.unwrap().file_name()]))
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    });
    target_folder.join(TARGET).join("hook").join(name.replace('-', "_") + ".wasm")
}
