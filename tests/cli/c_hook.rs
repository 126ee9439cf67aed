//! The hook in examples/c-hook, which uses the WIT interface without the SDK.

use std::process::Command;

use crate::Folder;
use crate::hooks::repository;

#[test]
#[ignore = "installs clang and wit-bindgen if they are missing; tests/run includes it"]
fn a_hook_in_c_passes_check_and_trains_as_the_built_in_does() {
    assert!(Command::new(repository().join("examples/c-hook/build")).status().unwrap().success());
    let folder = Folder::new();
    folder.write("c.wasm", std::fs::read(repository().join("target/c-hook/topk.wasm")).unwrap());
    assert_eq!(folder.json("check c.wasm")["passed"], true);

    let [in_c, built_in] = ["c.wasm", "topk"]
        .map(|hook| folder.json(&format!("run --hook {hook} -o compress_ratio=0.05 --steps 30")));
    assert_eq!((&in_c["loss"], &in_c["sent_bytes"]), (&built_in["loss"], &built_in["sent_bytes"]));

    folder.refuses("run --hook c.wasm -o compress_ratio=2", &["`compress_ratio` must be above 0"]);
    folder.write("tight.toml", "[hook]\nuse = 'c.wasm'\n[limits]\nops_per_bucket = 1\n");
    let output = folder.run("run tight.toml");
    assert!(output.stderr.contains("(in send_largest)"), "{}", output.stderr);
}
