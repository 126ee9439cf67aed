//! Files that are not the hook that they should be.

use std::path::PathBuf;

use rand::Rng;
use sha2::{Digest, Sha256};

use crate::support::*;

fn dense_path() -> PathBuf {
    repository().join("host/builtins/dense.wasm")
}

fn dense_wasm() -> Vec<u8> {
    std::fs::read(dense_path()).unwrap()
}

fn load(wasm: &[u8]) -> Result<Group, Error> {
    let file = tempfile::Builder::new().suffix(".wasm").tempfile().unwrap();
    std::fs::write(&file, wasm).unwrap();
    let config = limited(file.path(), "guest_seconds = 1");
    Group::with_settings(&config, &model(&[&[2]]), 2, Settings::default())
}

#[track_caller]
fn refusal(wasm: &[u8]) -> String {
    match load(wasm).err() {
        Some(Error::HookFile(message)) => message,
        other => panic!("expected a refused file, and got {other:?}"),
    }
}

#[test]
fn a_ready_made_component_loads() {
    let mut encoder = wit_component::ComponentEncoder::default().module(&dense_wasm()).unwrap();
    let mut group = load(&encoder.encode().unwrap()).unwrap();
    assert_eq!(group.step(&[vec![1.0, 2.0], vec![3.0, 6.0]]), [2.0, 4.0]);
}

#[test]
fn other_files_are_refused_for_what_they_are() {
    let cases: [(&[u8], &str); 4] = [
        (b"", "is not a WebAssembly file"),
        (b"version https://git-lfs.github.com/spec/v1", "is not a WebAssembly file"),
        (&wasm_encoder::Module::new().finish(), "is WebAssembly, but not a hook"),
        (&wasm_encoder::Component::new().finish(), "doesn't fit version 1.0.0"),
    ];
    for (bytes, cause) in cases {
        assert_mentions(refusal(bytes), &[".wasm", cause]);
    }
}

#[test]
fn a_forbidden_import_is_refused_even_with_a_fallback() {
    for on_failure in [OnFailure::Raise, OnFailure::Dense] {
        let config = Config::new(test_hook("forbidden-import")).unwrap().on_failure(on_failure);
        assert_mentions(Group::refusal(&config), &["`wasi_snapshot_preview1.clock_time_get`"]);
    }
}

#[test]
fn a_misspelled_built_in_gets_a_suggestion() {
    let error = Group::refusal(&Config::new("powersdg").unwrap());
    assert_mentions(error, &["did you mean `powersgd`?"]);
}

#[test]
fn a_pinned_digest_admits_only_its_file() {
    let digest = format!("{:x}", Sha256::digest(dense_wasm()));
    let pinned =
        |hook: PathBuf| config_file(&format!("[hook]\nuse = {hook:?}\nsha256 = {digest:?}"));
    for same in [dense_path(), "dense".into()] {
        let mut group = Group::new(&pinned(same), &model(&[&[1]]), 2);
        assert_eq!(group.step(&[vec![1.0], vec![3.0]]), [2.0]);
    }
    assert_mentions(Group::refusal(&pinned("fp16".into())), &["hook.sha256", &digest]);
}

#[test]
fn a_truncated_file_is_refused() {
    let wasm = dense_wasm();
    for length in (1..wasm.len()).step_by(509) {
        assert_mentions(refusal(&wasm[..length]), &[".wasm is"]);
    }
}

/// A flip may be harmless, or make a hook that runs and is wrong. Neither may split the ranks.
#[test]
fn flipped_bits_never_panic_or_split_the_ranks() {
    let original = dense_wasm();
    let mut refused = 0;
    for seed in 0..60 {
        let (mut wasm, mut random) = (original.clone(), random(seed));
        for _ in 0..=seed % 6 {
            wasm[random.random_range(0..original.len())] ^= 1 << random.random_range(0..8);
        }
        match load(&wasm) {
            Ok(mut group) => {
                let (outcomes, _) = group.try_step(&group.gradients(0));
                assert_eq!(outcomes[0], outcomes[1], "seed {seed}");
            }
            Err(error) => {
                assert!(matches!(error, Error::HookFile(_)), "seed {seed}: {error:?}");
                refused += 1;
            }
        }
    }
    assert!((1..60).contains(&refused), "{refused} of 60 were refused");
}
