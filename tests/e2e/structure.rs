//! Rules for the shape of the host's source, apart from its tests.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use crate::support::repository;

/// What each module of the crate's root imports, among the others.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// The code of each file, by its path in host/src, without comments and tests.
fn sources() -> BTreeMap<PathBuf, String> {
    let root = repository().join("host/src");
    let (mut found, mut paths) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(path) = paths.pop() {
        let stem = path.file_stem().unwrap();
        if ["tests", "conformance", "template"].iter().any(|skipped| stem == *skipped) {
            continue;
        } else if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            let code = Vec::from_iter(code.filter(|line| !line.trim_start().starts_with("//")));
            found.insert(path.strip_prefix(&root).unwrap().into(), code.join("\n"));
        }
    }
    found
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The names that `code` takes from `parent`: a, c and D for `parent::{a::B, c::{E, F}, D}`.
fn names_from<'a>(parent: &str, code: &'a str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for path in code.split(&format!("{parent}::")).skip(1) {
        let mut depth = 0;
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            if at == 0 || (c == ',' && depth == 1 && !path[at + 1..].trim_start().starts_with('}'))
            {
                names.extend(words(&path[at..]).next());
            }
            if depth == 0 {
                break;
            }
        }
    }
    names
}

fn imports(sources: &BTreeMap<PathBuf, String>) -> Imports {
    let mut homes = BTreeMap::new();
    for export in sources[Path::new("lib.rs")].split(" use ").skip(1) {
        let path = export.split(';').next().unwrap();
        let module = words(path).next().unwrap();
        homes.extend(words(path.rsplit("::").next().unwrap()).map(|name| (name, module)));
    }
    let mut imports = Imports::new();
    for (path, code) in sources {
        let module = Path::new(path.iter().next().unwrap()).file_stem().unwrap().to_str().unwrap();
        // The crate's root is also so many `super`s away.
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        let names = ["crate", &vec!["super"; depth].join("::")].map(|root| names_from(root, code));
        let home = |name: &&str| homes.get(name).unwrap_or(name).to_string();
        let others = names.iter().flatten().map(home).filter(|other| other != module);
        imports.entry(module.into()).or_default().extend(others);
    }
    imports
}

/// The shortest way from a module back to itself.
fn circle<'a>(imports: &'a Imports, start: &'a str) -> Option<String> {
    let (mut ways, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(way) = ways.pop_front() {
        for next in imports.get(way[way.len() - 1]).into_iter().flatten() {
            let longer = [&way[..], &[next]].concat();
            if next == start {
                return Some(longer.join(" -> "));
            } else if seen.insert(next) {
                ways.push_back(longer);
            }
        }
    }
    None
}

fn circles(sources: &BTreeMap<PathBuf, String>) -> Vec<String> {
    let imports = imports(sources);
    imports.keys().filter_map(|module| circle(&imports, module)).collect()
}

#[test]
fn modules_import_each_other_in_no_circle() {
    let sources = sources();
    assert!(imports(&sources)["backend"].contains("plan"));
    let circles = circles(&sources);
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_circle_is_seen_through_exports_and_single_files() {
    let files = [
        ("lib.rs", "pub use backend::{Device, Kernels};\npub use stats::Stats;"),
        ("backend/cpu/mod.rs", "use crate::{\n    text::{self, count},\n    plan::Op,\n};"),
        ("plan/mod.rs", "fn stats() -> super::Stats;"),
        ("stats.rs", "use crate::Kernels;"),
        ("text.rs", ""),
    ];
    let found = circles(&files.map(|(path, code)| (path.into(), code.into())).into());
    assert_eq!(found[0], "backend -> plan -> stats -> backend");
    assert_eq!(found.len(), 3);
}

/// Private types count too. The two backends' own are left out: they are
/// named after the plan's op that they run, or after their twin in a kernel's source.
#[test]
fn no_two_types_share_a_name() {
    let sources = sources();
    let is_in_a_backend =
        |path: &Path| path.starts_with("backend/cpu") || path.starts_with("backend/cuda");
    let mut files = BTreeMap::<&str, Vec<&PathBuf>>::new();
    for (path, code) in sources.iter().filter(|(path, _)| !is_in_a_backend(path)) {
        let starts = ["pub", "struct", "enum", "trait", "type"];
        for line in code.lines().filter(|line| starts.iter().any(|start| line.starts_with(start))) {
            let is_other = |word: &&str| !["struct", "enum", "trait", "type"].contains(word);
            if let Some(name) = words(line).skip_while(is_other).nth(1) {
                files.entry(name).or_default().push(path);
            }
        }
    }
    assert!(files.contains_key("Reducer"));
    files.retain(|_, paths| paths.len() > 1);
    assert!(files.is_empty(), "{files:#?}");
}
