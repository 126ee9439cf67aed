//! No folder of the host imports itself by way of others.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::support::repository;

fn source_under(path: &Path) -> String {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source_under(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => {
            std::fs::read_to_string(path).unwrap()
        }
        Err(_) => String::new(),
    }
}

#[test]
fn folders_import_each_other_in_no_circle() {
    let entries = std::fs::read_dir(repository().join("host/src")).unwrap();
    let folders = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let name = |path: &Path| path.file_name().unwrap().to_str().unwrap().to_owned();
    let sources: BTreeMap<_, _> = folders.map(|path| (name(&path), source_under(&path))).collect();
    let imports = |from: &String, to: &String| {
        from != to && sources[from].contains(&format!("crate::{to}::"))
    };
    let mut left: BTreeSet<_> = sources.keys().collect();
    assert!(imports(&"step".into(), &"route".into()));
    while let Some(leaf) =
        left.iter().copied().find(|from| !left.iter().any(|to| imports(from, to)))
    {
        left.remove(leaf);
    }
    assert!(left.is_empty(), "these are in a circle, or import one: {left:?}");
}
