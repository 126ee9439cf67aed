//! `#sha256=` after a hook's name. `tests/python/test_hub.py` fetches from a mock of the Hub.

use sha2::{Digest, Sha256};

use crate::{Folder, assert_mentions, builtin};

const MISMATCH: &str = "get the pinned file";

/// With `their.wasm`, its digest, and another.
fn with_a_file() -> (Folder, String, String) {
    let folder = Folder::new();
    folder.write("their.wasm", builtin("bf16"));
    (folder, format!("{:x}", Sha256::digest(builtin("bf16"))), "0".repeat(64))
}

#[test]
fn every_command_holds_a_hook_to_its_pin() {
    let (folder, right, wrong) = with_a_file();
    folder.write("other.toml", "[hook]\nuse = 'topk'");
    folder.write("same.toml", "[hook]\nuse = 'their.wasm'");
    for command in [
        "inspect their.wasm",
        "inspect bf16",
        "run --steps 1 their.wasm",
        "run --steps 1 --hook their.wasm",
        "run --steps 1 other.toml --hook their.wasm",
        "run --steps 1 same.toml --hook their.wasm",
        "compare --steps 1 their.wasm",
    ] {
        let report = folder.json(&format!("{command}#sha256={}", right.to_uppercase()));
        assert_mentions(report, &[&right]);
        folder.refuses(&format!("{command}#sha256={wrong}"), &[&right, MISMATCH]);
        folder.refuses(&format!("{command}#sha256={}", &right[1..]), &["64 hexadecimal digits"]);
    }
    let report = folder.failing(&format!("check their.wasm#sha256={wrong}"), 2);
    assert_mentions(&report["checks"][0]["reason"], &[MISMATCH]);
}

#[test]
fn options_may_follow_a_pin_in_a_comparison() {
    let digest = format!("{:x}", Sha256::digest(builtin("topk")));
    let report =
        Folder::new().json(&format!("compare --steps 1 topk#sha256={digest}:compress_ratio=0.5"));
    assert_eq!(report["hooks"][2]["options"]["compress_ratio"], 0.5);
}

#[test]
fn a_config_and_its_rules_take_a_pin_in_use() {
    let (folder, right, wrong) = with_a_file();
    for (start, cited) in [
        ("[hook]", "in/a.toml:2: hook.use"),
        ("[hook]\nuse = 'dense'\n[[rule]]\nmatch = '*weight'", "in/a.toml:5: rule.use"),
    ] {
        let write = |pin: &str, more: &str| {
            folder
                .write("in/a.toml", format!("{start}\nuse = '../their.wasm#sha256={pin}'\n{more}"))
        };
        let run = "run in/a.toml --steps 1";
        write(&right, &format!("sha256 = '{right}'"));
        folder.json(run);
        write(&wrong, "");
        folder.refuses(run, &[cited, MISMATCH]);
        write(&right, &format!("sha256 = '{wrong}'"));
        folder.refuses(run, &["differs from the pin in `use`"]);
        write("", "");
        folder.refuses(run, &["has a bad pin"]);
    }
    folder.refuses(&format!("run in/a.toml#sha256={right}"), &["only a hook can be pinned"]);
}

#[test]
fn a_name_on_the_hub_needs_its_parts_and_a_pin() {
    let (folder, pin, _) = with_a_file();
    folder.write("in/a.toml", "[hook]\nuse = 'hf://owner/repo@main/their.wasm'");
    for command in ["inspect", "run", "compare"] {
        for hook in ["hf://owner/repo@main/their.wasm", "in/a.toml"] {
            let complaint = ": hf://owner/repo@main/their.wasm needs a pin";
            folder.refuses(&format!("{command} {hook}"), &[complaint]);
        }
        for name in ["owner/repo/a.wasm", "repo@main/a.wasm", "o/r@main", "o/r@main/../a.wasm"] {
            folder.refuses(&format!("{command} hf://{name}#sha256={pin}"), &["is not of the form"]);
        }
    }
    folder.refuses("inspect hf://owner/repo@main/a.toml", &["is a config"]);
}
