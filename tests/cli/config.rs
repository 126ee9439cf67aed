use crate::{Folder, builtin, number};

const CONFIG: &str = "\
# Rank 4 from the start.
[hook]
use = \"powersgd\"

[hook.options]
matrix_approximation_rank = 4
start_powerSGD_iter = 0

[run]
ranks = 2
steps = 2
";

/// What a step sends at rank 4: P and Q for three weights, and the biases.
const ELEMENTS_SENT: f64 = 4.0 * (320.0 + 512.0 + 266.0) + 522.0;

#[test]
fn files_work_as_people_save_them() {
    let utf16: Vec<u8> =
        format!("\u{feff}{CONFIG}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        CONFIG.into(),
        format!("\u{feff}{CONFIG}").into_bytes(),
        CONFIG.replace('\n', "\r\n").into_bytes(),
        CONFIG.replace("= 4", "= 4.0").replace("= 2", "= 2.0").into_bytes(),
        CONFIG.replace("= 4", "= \"4\"").into_bytes(),
        utf16,
    ];
    for variant in variants {
        let folder = Folder::new();
        folder.write("gradhook.toml", variant);
        let report = folder.json("run gradhook.toml");
        assert_eq!(
            (number(&report, "sent_bytes"), number(&report, "ranks")),
            (8.0 * ELEMENTS_SENT, 2.0)
        );
    }
}

#[test]
fn flags_override_the_file() {
    let folder = Folder::new();
    folder.write("gradhook.toml", CONFIG);
    let report = folder.json("run gradhook.toml --steps 1 -o matrix_approximation_rank=1");
    assert_eq!(number(&report, "sent_bytes"), 4.0 * (1098.0 + 522.0));
    let report = folder.json("run gradhook.toml --hook bf16");
    assert_eq!((&report["hook"], &report["steps"]), (&"bf16".into(), &2.into()));
}

#[test]
fn excluded_parameters_are_sent_whole() {
    let folder = Folder::new();
    folder.write("gradhook.toml", CONFIG.replace("[hook]", "[hook]\nexclude = ['fc3.*', 'typo']"));
    let report = folder.json("run gradhook.toml");
    assert_eq!(number(&report, "sent_bytes"), 8.0 * (ELEMENTS_SENT - 4.0 * 266.0 + 2560.0));
    assert_eq!(
        folder.run("run gradhook.toml").stderr.matches("`typo` matches no parameter").count(),
        1
    );
}

#[test]
fn a_hook_file_is_found_beside_its_config_and_can_be_pinned() {
    let folder = Folder::new();
    folder.write("job/policy.wasm", builtin("bf16"));
    let digest = folder.json("inspect job/policy.wasm")["sha256"].as_str().unwrap().to_uppercase();
    folder
        .write("job/gradhook.toml", format!("[hook]\nuse = 'policy.wasm'\nsha256 = '{digest}'\n"));
    assert_eq!(folder.json("run job/gradhook.toml --steps 1")["hook"], "bf16");

    folder.write("job/policy.wasm", builtin("fp16"));
    folder.refuses(
        "run job/gradhook.toml",
        &["job/gradhook.toml:3", "hook.sha256", "policy.wasm", "pin its digest"],
    );
}

#[test]
fn mistakes_name_the_file_the_key_and_the_fix() {
    let cases: [(&str, &str, &[&str]); 14] = [
        ("use =", "uses =", &["bad.toml:3", "hook.uses", "did you mean `use`?"]),
        ("use = \"powersgd\"", "", &["bad.toml", "`hook.use` is missing"]),
        ("\"powersgd\"", "\"powersdg\"", &["bad.toml:3", "hook.use", "did you mean `powersgd`?"]),
        (
            "\"powersgd\"",
            "\"gone.wasm\"",
            &["bad.toml:3", "gone.wasm can't be read", "check the path"],
        ),
        ("\"powersgd\"", "“powersgd”", &["bad.toml:3", "straight quotes"]),
        ("_rank =", "_rnak =", &["bad.toml:6", "did you mean `matrix_approximation_rank`?"]),
        ("= 4", "= 0", &["bad.toml:6", "`matrix_approximation_rank` must be at least 1, and is 0"]),
        ("= 4", "= -4", &["bad.toml:6", "must not be negative"]),
        ("= 4", "= 4.5", &["bad.toml:6", "must be a whole number, and is 4.5"]),
        ("iter = 0", "iter = 0\nwarm_start = True", &["bad.toml:8", "lower case"]),
        ("iter = 0", "iter = 0\nexclude = ['a']", &["bad.toml:8", "move it under [hook]"]),
        (
            "ranks = 2",
            "ranks = 65",
            &["bad.toml:10", "`run.ranks` must be a whole number from 1 to 64"],
        ),
        ("[run]", "[runs]", &["bad.toml:9", "did you mean `run`?"]),
        (
            "[run]",
            "[limits]\nguest_second = 1\n[run]",
            &["bad.toml:10", "did you mean `guest_seconds`?"],
        ),
    ];
    for (right, wrong, parts) in cases {
        let folder = Folder::new();
        folder.write("bad.toml", CONFIG.replace(right, wrong));
        folder.refuses("run bad.toml", parts);
    }
}

#[test]
fn bad_flags_and_files_are_refused() {
    let folder = Folder::new();
    folder.write("half.wasm", &builtin("dgc")[..20_000]);
    folder.write("text.wasm", "<html>");
    folder.refuses("run gone.toml", &["gone.toml can't be read"]);
    folder.refuses("run --hook half.wasm", &["half.wasm is damaged", "again"]);
    folder.refuses("run --hook text.wasm", &["text.wasm is not a WebAssembly file"]);
    folder.refuses("run --hook dgc -o ratio=0.1", &["no option `ratio`", "did you mean"]);
    folder.refuses("run --hook dgc -o compress_ratio=0,01", &["must be a finite number"]);
    folder.refuses("run --hook dgc -o momentum=1", &["`momentum` must be at least 0 and below 1"]);
    folder.refuses("run -o rank", &["KEY=VALUE"]);
    folder.refuses("run --ranks 0", &["--ranks"]);

    let output = folder.run("run --ranks 0 --json");
    assert!(
        serde_json::from_str::<serde_json::Value>(&output.stdout).unwrap()["error"].is_string()
    );
}

#[test]
fn a_second_config_brings_all_but_the_run() {
    let folder = Folder::new();
    folder.write("a.toml", "[hook]\nuse = 'dense'\n[run]\nsteps = 2\nranks = 2");
    folder.write("b.toml", "[hook]\nuse = 'topk'\nexclude = ['*']\n[run]\nsteps = 5");
    let report = folder.json("run a.toml --hook b.toml");
    assert_eq!((report["hook"].as_str(), number(&report, "steps")), (Some("topk"), 2.0));
    assert_eq!(report["sent_bytes"], report["dense_bytes"]);
}
