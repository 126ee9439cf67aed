use std::collections::BTreeSet;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::support::*;

/// Adds a line, as `sha256sum` writes it, for each source and product of `hooks/build`.
fn list_digests(path: &Path, lines: &mut BTreeSet<String>) {
    let name = path.strip_prefix(repository()).unwrap().to_str().unwrap();
    if path.is_dir() {
        path.read_dir().unwrap().for_each(|entry| list_digests(&entry.unwrap().path(), lines));
    } else if [".rs", ".wit", ".wasm", "/Cargo.toml"].iter().any(|end| name.ends_with(end)) {
        lines.insert(format!("{:x}  {name}", Sha256::digest(std::fs::read(path).unwrap())));
    }
}

#[test]
fn the_shipped_files_were_built_from_these_sources() {
    let mut found = BTreeSet::new();
    for folder in ["hooks", "hooks-sdk", "host/builtins"] {
        list_digests(&repository().join(folder), &mut found);
    }
    let recorded = std::fs::read_to_string(repository().join("host/builtins/SHA256SUMS")).unwrap();
    let recorded: BTreeSet<String> = recorded.lines().map(String::from).collect();
    let stale: Vec<_> = found.symmetric_difference(&recorded).collect();
    assert!(stale.is_empty(), "host/builtins is stale; run hooks/build: {stale:#?}");
}

#[test]
fn these_tests_cover_every_hook_crate() {
    let crates = repository().join("hooks").read_dir().unwrap().map(Result::unwrap);
    let names: BTreeSet<String> = crates
        .filter(|entry| {
            let manifest = std::fs::read_to_string(entry.path().join("Cargo.toml"));
            manifest.is_ok_and(|manifest| manifest.contains("cdylib"))
        })
        .map(|entry| entry.file_name().into_string().unwrap())
        .collect();
    // It chooses among the others' methods, and has tests of its own.
    assert_eq!(names, BUILTINS.into_iter().chain(["auto"]).map(String::from).collect());
}
