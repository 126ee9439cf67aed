//! The built-ins beyond PowerSGD and DGC on the digits, and the page that lists them all.

use crate::{Folder, number};

#[test]
fn each_trains_the_digits_to_within_three_points_of_dense() {
    let folder = Folder::new();
    let dense = number(&folder.json("run --hook dense"), "accuracy");
    let adaptive = "powersgd-adaptive -o start_powerSGD_iter=0";
    for hook in [
        "topk",
        "signsgd",
        "int8",
        "demo",
        adaptive,
        "quantize",
        "powersgd-quantized",
        "sparseloco",
    ] {
        let report = folder.json(&format!("run --hook {hook}"));
        let accuracy = number(&report, "accuracy");
        println!("{hook}: {accuracy:.4} against {dense:.4}");
        assert!(accuracy >= dense - 0.03, "{report}");
        assert!(2.0 * number(&report, "sent_bytes") < number(&report, "dense_bytes"), "{report}");
        assert_eq!(report["replicas_identical"], true);
    }
}

#[test]
fn the_manual_gives_every_option_with_its_default() {
    const PAGE: &str = include_str!("../../docs/hooks.md");
    for hook in Folder::new().json("inspect")["hooks"].as_array().unwrap() {
        let name = hook["name"].as_str().unwrap();
        let is_its_own = |section: &&str| {
            section.lines().next().is_some_and(|title| title.split(", ").any(|part| part == name))
        };
        let section = PAGE.split("\n## ").find(is_its_own).expect(name);
        let rows = Vec::from_iter(section.lines().filter(|line| line.starts_with("| `")));
        let options = hook["options"].as_array().unwrap();
        assert_eq!(rows.len(), options.len(), "{name}");
        for (row, option) in rows.iter().zip(options) {
            let default = match &option["default"] {
                serde_json::Value::Null => "none".into(),
                serde_json::Value::String(text) => text.clone(),
                value => value.as_f64().map_or(value.to_string(), |number| number.to_string()),
            };
            let start = format!("| `{}` | {default} |", option["name"].as_str().unwrap());
            assert!(row.starts_with(&start), "{name}: {row} should start with {start}");
        }
    }
}
