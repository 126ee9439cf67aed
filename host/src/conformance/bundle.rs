//! The GPU bundle picks from this crate's tests by name, so a module that moves can leave a step empty.

use std::process::Command;

#[test]
fn each_of_the_bundles_filters_matches_some_tests() {
    let script = include_str!("../../../tests/gpu/run.py");
    let filters = Vec::from_iter(script.split('"').filter(|text| text.contains("::")));
    assert!(!filters.is_empty());
    for filter in filters {
        let mut list = Command::new(std::env::current_exe().unwrap());
        let listed = list.args(["--list", filter]).output().unwrap().stdout;
        assert!(String::from_utf8_lossy(&listed).contains(": test\n"), "no test is in {filter}");
    }
}
