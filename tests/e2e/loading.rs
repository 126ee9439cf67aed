//! Files that are not the hook that they should be.

use std::path::PathBuf;

use rand::Rng;
use sha2::{Digest, Sha256};

use crate::support::*;

fn dense_path() -> PathBuf {
    repository().join("host/builtins/dense.wasm")
}

fn dense_wasm() -> Vec<u8> {
    std::fs::read(dense_path()).unwrap()
}

fn load(wasm: &[u8]) -> Result<Group, Error> {
    let file = tempfile::Builder::new().suffix(".wasm").tempfile().unwrap();
    std::fs::write(&file, wasm).unwrap();
    let config = limited(file.path(), "guest_seconds = 1");
    Group::with_settings(&config, &model(&[&[2]]), 2, Settings::default())
}

#[track_caller]
fn refusal(wasm: &[u8]) -> String {
    match load(wasm).err() {
        Some(Error::HookFile(message)) => message,
        other => panic!("expected a refused file, and got {other:?}"),
    }
}

#[test]
fn a_ready_made_component_loads() {
    let mut encoder = wit_component::ComponentEncoder::default().module(&dense_wasm()).unwrap();
    let mut group = load(&encoder.encode().unwrap()).unwrap();
    assert_eq!(group.step(&[vec![1.0, 2.0], vec![3.0, 6.0]]), [2.0, 4.0]);
}

#[test]
fn other_files_are_refused_for_what_they_are() {
    let cases: [(&[u8], &str); 4] = [
        (b"", "is not a WebAssembly file"),
        (b"version https://git-lfs.github.com/spec/v1", "is not a WebAssembly file"),
        (&wasm_encoder::Module::new().finish(), "is WebAssembly, but not a hook"),
        (&wasm_encoder::Component::new().finish(), "doesn't fit version 1.0.0"),
    ];
    for (bytes, cause) in cases {
        assert_mentions(refusal(bytes), &[".wasm", cause]);
    }
}

#[test]
fn a_forbidden_import_is_refused_even_with_a_fallback() {
    for on_failure in [OnFailure::Raise, OnFailure::Dense] {
        let config = Config::new(test_hook("forbidden-import")).unwrap().on_failure(on_failure);
        assert_mentions(Group::refusal(&config), &["`wasi_snapshot_preview1.clock_time_get`"]);
    }
}

#[test]
fn a_misspelled_built_in_gets_a_suggestion() {
    let error = Group::refusal(&Config::new("powersdg").unwrap());
    assert_mentions(error, &["did you mean `powersgd`?"]);
}

#[test]
fn a_built_ins_name_works_in_any_letter_case() {
    for config in [Config::new("Dense").unwrap(), config_file("[hook]\nuse = 'DENSE'")] {
        assert_eq!(Group::new(&config, &model(&[&[1]]), 2).step(&[vec![1.0], vec![3.0]]), [2.0]);
    }
}

/// A valid module that is no hook, with functions of these sizes.
fn module_with(function_bytes: &[usize]) -> wasm_encoder::Module {
    use wasm_encoder::{CodeSection, FunctionSection, Module, TypeSection};
    const NOP: u8 = 0x01;
    const END: u8 = 0x0b;
    let mut types = TypeSection::new();
    types.ty().function([], []);
    let (mut functions, mut code) = (FunctionSection::new(), CodeSection::new());
    for &bytes in function_bytes {
        functions.function(0);
        code.raw(&[&[0][..], &vec![NOP; bytes - 2], &[END]].concat());
    }
    let mut module = Module::new();
    module.section(&types).section(&functions).section(&code);
    module
}

#[test]
fn a_huge_function_is_refused_before_it_is_compiled() {
    let module = module_with(&[500_000]);
    let mut component = wasm_encoder::Component::new();
    component.section(&wasm_encoder::ModuleSection(&module));
    for wasm in [module.finish(), component.finish()] {
        assert_mentions(
            refusal(&wasm),
            &["a function of 500000 bytes", "function_bytes", "[limits]"],
        );
    }
}

#[test]
fn function_bytes_leaves_room_for_twice_the_longest_of_a_hook_in_python() {
    let sizes = [vec![2 * 426_843], vec![1000; 6000]].concat();
    assert_mentions(refusal(&module_with(&sizes).finish()), &["but not a hook"]);
}

#[test]
fn function_bytes_also_holds_for_a_file_that_is_already_compiled() {
    Group::new(&limited("dense", "function_bytes = 100_000"), &model(&[&[1]]), 1);
    let error = Group::refusal(&limited("dense", "function_bytes = 1000"));
    assert_mentions(error, &["function_bytes = 1000;"]);
}

#[test]
fn a_pinned_digest_admits_only_its_file() {
    let digest = format!("{:x}", Sha256::digest(dense_wasm()));
    let pinned =
        |hook: PathBuf| config_file(&format!("[hook]\nuse = {hook:?}\nsha256 = {digest:?}"));
    for same in [dense_path(), "dense".into()] {
        let mut group = Group::new(&pinned(same), &model(&[&[1]]), 2);
        assert_eq!(group.step(&[vec![1.0], vec![3.0]]), [2.0]);
    }
    assert_mentions(Group::refusal(&pinned("fp16".into())), &["hook.sha256", &digest]);
}

#[test]
fn a_truncated_file_is_refused() {
    let wasm = dense_wasm();
    for length in (1..wasm.len()).step_by(509) {
        assert_mentions(refusal(&wasm[..length]), &[".wasm is"]);
    }
}

/// A flip may be harmless, or make a hook that runs and is wrong. Neither may split the ranks.
#[test]
fn flipped_bits_never_panic_or_split_the_ranks() {
    let original = dense_wasm();
    let mut refused = 0;
    for seed in 0..60 {
        let (mut wasm, mut random) = (original.clone(), random(seed));
        for _ in 0..=seed % 6 {
            wasm[random.random_range(0..original.len())] ^= 1 << random.random_range(0..8);
        }
        match load(&wasm) {
            Ok(mut group) => {
                let (outcomes, _) = group.try_step(&group.gradients(0));
                assert_eq!(outcomes[0], outcomes[1], "seed {seed}");
            }
            Err(error) => {
                assert!(matches!(error, Error::HookFile(_)), "seed {seed}: {error:?}");
                refused += 1;
            }
        }
    }
    assert!((1..60).contains(&refused), "{refused} of 60 were refused");
}
