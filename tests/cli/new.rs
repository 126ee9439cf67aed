//! `gradhook new`, and the guide that starts from it.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Folder, number};

const GUIDE: &str = include_str!("../../docs/writing-hooks.md");

/// A crate that `gradhook new` made, outside the repository.
struct Scaffold {
    folder: Folder,
    name: &'static str,
    build: String,
    wasm: String,
}

impl Scaffold {
    fn new(name: &'static str) -> Self {
        let folder = Folder::new();
        let created = folder.json(&format!("new {name}"));
        let [build, wasm] = ["build", "wasm"].map(|key| created[key].as_str().unwrap().into());
        Self { folder, name, build, wasm }
    }

    /// Runs the command that `new` gave, and puts the result beside the crate as hook.wasm.
    fn build(&self) {
        // All scaffolds share one build of the SDK's dependencies.
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("scaffolds");
        let output = Command::new(env!("CARGO"))
            .args(self.build.strip_prefix("cargo ").unwrap().split(' '))
            .env("CARGO_TARGET_DIR", &target)
            .current_dir(self.path())
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !log.contains("-->"), "{log}");
        let wasm = target.join(self.wasm.strip_prefix("target/").unwrap());
        self.folder.write("hook.wasm", std::fs::read(wasm).unwrap());
    }

    fn build_with(&self, source: &str) {
        std::fs::write(self.path().join("src/lib.rs"), source).unwrap();
        self.build();
    }

    fn path(&self) -> PathBuf {
        self.folder.path(self.name)
    }
}

fn blocks_of_the_guide(language: &str) -> Vec<&'static str> {
    let blocks = GUIDE.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn a_new_crate_builds_and_passes_check_as_generated() {
    let scaffold = Scaffold::new("my-hook");
    scaffold.build();
    let report = scaffold.folder.json("check hook.wasm");
    assert_eq!((&report["hook"], &report["passed"]), (&"my-hook".into(), &true.into()));
}

#[test]
fn the_guides_hook_passes_check_and_its_mistake_gives_the_error_shown() {
    let scaffold = Scaffold::new("randomk");
    assert!(GUIDE.contains(&scaffold.build) && GUIDE.contains(&scaffold.wasm));
    let source = blocks_of_the_guide("rust").join("\n#[allow(dead_code)]\n");
    scaffold.build_with(&source);
    assert_eq!(scaffold.folder.json("check hook.wasm")["passed"], true);
    let run = scaffold.folder.json("run --hook hook.wasm --steps 5");
    assert!(9.0 * number(&run, "sent_bytes") < number(&run, "dense_bytes"), "{run}");

    scaffold.build_with(&source.replace("gradient.input.flatten()", "gradient.input"));
    let output = scaffold.folder.run("run --hook hook.wasm");
    let shown = blocks_of_the_guide("text").into_iter().find(|text| text.starts_with("error:"));
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    assert_eq!((output.status, words(&output.stderr)), (1, words(shown.unwrap())));
}

#[test]
fn any_folders_name_gives_a_name_that_a_crate_can_have() {
    let cases = [
        ("Top_K", "top_k"),
        ("deep/er/v1.2/", "v1-2"),
        ("1bit", "hook-1bit"),
        ("core", "hook-core"),
        ("gradhook-sdk", "hook-gradhook-sdk"),
        ("a\"{wasm}'\\", "a-wasm"),
        ("圧縮", "hook"),
    ];
    let folder = Folder::new();
    for (path, name) in cases {
        assert_eq!(folder.json(&format!("new {path}"))["name"], name);
        let manifest: toml::Table =
            toml::from_slice(&folder.read(&format!("{path}/Cargo.toml"))).unwrap();
        assert_eq!(manifest["package"]["name"].as_str(), Some(name));
    }
}

#[test]
fn nothing_is_overwritten() {
    let folder = Folder::new();
    folder.write("used/src/lib.rs", "mine");
    folder.refuses("new used", &["used is not empty"]);
    folder.refuses("new used/src/lib.rs", &["is a file"]);
    folder.refuses("new used/src/lib.rs/inner", &["can't be made"]);
    assert_eq!(folder.read("used/src/lib.rs"), b"mine");

    folder.write("cloned/.git/HEAD", "");
    assert_eq!(folder.json("new cloned/.")["name"], "cloned");
}
