use sha2::{Digest, Sha256};

use crate::{Folder, assert_mentions, builtin, builtin_names, hooks};

#[test]
fn inspect_lists_every_built_in_with_its_files_digest() {
    let listing = Folder::new().json("inspect");
    let hooks = listing["hooks"].as_array().unwrap();
    assert_eq!(hooks.len(), builtin_names().len());
    for hook in hooks {
        assert_eq!(
            hook["sha256"],
            format!("{:x}", Sha256::digest(builtin(hook["name"].as_str().unwrap())))
        );
    }
}

#[test]
fn inspect_shows_options_with_types_defaults_and_a_configs_values() {
    let folder = Folder::new();
    folder.write("gradhook.toml", "[hook]\nuse = 'dgc'\noptions.momentum = 0\n");
    let text = folder.run("inspect gradhook.toml").stdout;
    for part in [
        "compress_ratio (number, default 0.001)",
        "clip_norm (number, no default)",
        "momentum = 0.0 (number, default 0.9)",
    ] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    assert_eq!(folder.json("inspect gradhook.toml")["claims"]["conserves"], true);
    assert_eq!(folder.json("inspect dgc")["claims"]["conserves"], false);
}

#[test]
fn inspect_shows_all_claims() {
    let shown = Folder::new().run("inspect powersgd").stdout;
    let shown = Vec::from_iter(shown.split_whitespace()).join(" ");
    let claims = ["linear yes", "small residual no", "may gather no", "first compressed step 1000"];
    assert_mentions(shown, &claims);
    let shown = Folder::new().run("inspect dgc").stdout;
    assert!(shown.lines().any(|line| line.starts_with("learning rate") && line.ends_with(" 0.05")));
}

#[test]
fn inspect_shows_who_a_hook_says_has_made_it() {
    let folder = Folder::with_test_hook("flawed");
    let (author, source) = ("First Author, Second Author", "https://example.com/flawed");
    assert_eq!(
        folder.json("inspect flawed.wasm")["provenance"],
        serde_json::json!({ "author": author, "license": "Apache-2.0", "source": source })
    );
    assert_mentions(folder.run("inspect flawed.wasm").stdout, &[author, "Apache-2.0", source]);

    let released = hooks::repository().join("tests/frozen/1.0.0.wasm");
    folder.write("released.wasm", std::fs::read(released).unwrap());
    assert!(folder.json("inspect released.wasm")["provenance"]["license"].is_null());
    assert!(!folder.run("inspect released.wasm").stdout.contains("stated"));

    let shown = Folder::with_test_hook("markup").run("inspect markup.wasm").stdout;
    let stated = shown.lines().filter(|line| line.starts_with("stated "));
    assert_eq!(stated.filter(|line| line.ends_with(r"\u{1b}[2J\r\u{9b}\u{202e}")).count(), 3);
}

#[test]
fn quality_is_listed_and_says_how_to_get_it() {
    let folder = Folder::new();
    assert_mentions(folder.run("--help").stdout, &["quality", "needs the Python package"]);
    folder.refuses("quality topk --optimizer muon", &["pip install '.[quality]'"]);
}

#[test]
fn doctor_reports_this_machine() {
    let findings = Folder::new().json("doctor");
    assert_eq!(findings["cores"], std::thread::available_parallelism().unwrap().get());
    #[cfg(target_arch = "x86_64")]
    if std::env::var_os("GRADHOOK_SIMD").is_none() {
        assert_eq!(findings["simd"] != "portable", is_x86_feature_detected!("avx2"));
    }
    assert!(findings["gpus"].is_array());
    let interfaces = findings["interfaces"].as_object().unwrap();
    assert!(interfaces.values().any(|addresses| addresses[0] == "127.0.0.1"), "{interfaces:?}");
}

#[test]
fn inspect_reads_checkpoints_and_traces() {
    let folder = Folder::new();
    folder.json("run --hook topk --ranks 4 --ranks-per-node 2 --steps 3 --save saved");
    let saved = folder.json("inspect saved");
    let counts = ["step", "ranks", "replicas"].map(|key| saved[key].as_u64().unwrap());
    assert_eq!((counts, &saved["hook"]["name"]), ([3, 4, 2], &"topk".into()));
    assert_eq!(saved["state_bytes"]["residual"], 2 * 4 * 85_002);
    assert_mentions(folder.run("inspect saved").stdout, &["step 3", "residual, 680.02 kB"]);
    folder.write("saved/gradhook-1-rank-3.safetensors", "cut");
    folder.refuses("inspect saved", &["rank-3", "damaged"]);

    folder.write("topk/notes.txt", "");
    assert_eq!(folder.json("inspect topk")["name"], "topk");
    folder.refuses("inspect topk/", &["holds no checkpoint"]);

    let frozen = hooks::repository().join("tests/frozen/trace-1.safetensors");
    folder.write("trace.safetensors", std::fs::read(frozen).unwrap());
    assert_eq!(folder.json("inspect trace.safetensors")["parameters"][0]["shape"][1], 20);
    assert_mentions(
        folder.run("inspect trace.safetensors").stdout,
        &["2 steps on 2 ranks", "fc.bias"],
    );
}
