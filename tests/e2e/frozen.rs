//! A hook that was built against a released interface must run on every later host.

use std::collections::BTreeSet;

use crate::support::*;

const SHA256: &str = "86b34229eb16c44f5f5e88a51039befd0988c8de98a2f283c165a397408cf24c";
const FP8_SHA256: &str = "2e12b3c00b1b1c090d9434b6c7652ed032901694c8f5fc240c14c568f6cc0861";
const DITHER_SHA256: &str = "65f46de423119e28dc36d12465e2c899c96e543ebefdc3f3b4d3e859fbba4488";
const HADAMARD_SHA256: &str = "763ac726b630271d16223b43671446b1d7004ab57df5312fb1f150c500a996b7";

fn frozen() -> Config {
    let file = repository().join("tests/frozen/1.0.0.wasm");
    config_file(&format!("[hook]\nuse = {file:?}\nsha256 = {SHA256:?}\n"))
}

#[test]
fn the_hook_from_1_0_0_gets_the_results_that_it_was_built_to_expect() {
    let config = frozen()
        .option("flag", true)
        .option("count", 4)
        .option("number", 0.25)
        .option("text", "é")
        .option("list", vec![1.0, 0.5])
        .option("either", 2.5);
    for ranks in [1, 3] {
        let mut group = Group::new(&config, &model(MIXED), ranks);
        let claims = group.ranks[0].claims();
        assert!(claims.applies_momentum && claims.conserves);
        assert_eq!((claims.learning_rate, claims.first_compressed_step), (Some(0.25), 4));
        let options = ["text: \"é\", list: [1.0, 0.5], either: Some(Number(2.5))"];
        assert_mentions(&group.logged(0, Level::Debug)[0], &options);

        group.set_epoch(7);
        group.ranks[0].set_value("lr", 0.5);
        for step in 0..2 {
            let inputs = group.gradients(step);
            assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "output");
        }
        let metrics = group.stats().metrics;
        let names = ["checks", "steps_begun", "step", "epoch", "lr", "loss_scale", "model_claims"];
        assert_eq!(names.map(|name| metrics[name]), [198.0, 2.0, 1.0, 7.0, 0.5, 1.0, 2.0]);
    }
}

#[test]
fn so_do_those_with_later_codes() {
    for (name, sha256, checks) in [
        ("fp8", FP8_SHA256, 114.0),
        ("dither", DITHER_SHA256, 117.0),
        ("hadamard", HADAMARD_SHA256, 123.0),
    ] {
        let file = repository().join(format!("tests/frozen/1.0.0-{name}.wasm"));
        let config = config_file(&format!("[hook]\nuse = {file:?}\nsha256 = {sha256:?}\n"));
        let mut group = Group::new(&config, &model(MIXED), 3);
        let inputs = group.gradients(0);
        assert_close(&group.step(&inputs), &mean(&inputs), 2e-7, "output");
        assert_eq!(group.stats().metrics["checks"], checks);
    }
}

#[test]
fn it_can_still_refuse_an_option_and_fail() {
    let refusal = Group::refusal(&frozen().option("draw_below", 0));
    assert_mentions(refusal, &["`draw_below` must be at least 1"]);
    let mut group = Group::new(&frozen().option("misfit", "none"), &model(&[&[3]]), 2);
    assert_mentions(group.failing_step(0), &["the host took it"]);
}

/// A function that is added later needs a new version of the interface, and a new frozen file.
#[test]
fn the_file_for_the_current_interface_imports_all_of_it() {
    let mut wit = wit_parser::Resolve::new();
    let package = wit.push_str("hook.wit", include_str!("../../hooks-sdk/wit/hook.wit")).unwrap();
    let world = &wit.worlds[wit.select_world(&[package], Some("hook")).unwrap()];
    let mut offered = BTreeSet::new();
    for (key, item) in &world.imports {
        let wit_parser::WorldItem::Interface { id, .. } = item else { panic!("{item:?}") };
        let functions = wit.interfaces[*id].functions.keys();
        offered.extend(functions.map(|name| format!("{} {name}", wit.name_world_key(key))));
    }

    let version = wit.packages[package].name.version.as_ref().unwrap();
    let wasm = std::fs::read(repository().join(format!("tests/frozen/{version}.wasm"))).unwrap();
    let mut imported = BTreeSet::new();
    for payload in wasmparser::Parser::new(0).parse_all(&wasm) {
        if let wasmparser::Payload::ImportSection(imports) = payload.unwrap() {
            let imports = imports.into_imports().map(Result::unwrap);
            imported.extend(imports.map(|import| format!("{} {}", import.module, import.name)));
        }
    }
    assert_eq!(imported, offered);
}
