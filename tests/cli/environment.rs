//! What the command inherits from the user's shell.

use std::process::{Command, Output};

use crate::assert_mentions;

fn in_shell(setup: &str, arguments: &str) -> Output {
    let script = format!("{setup} && exec \"$0\" {arguments}");
    Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_gradhook")]).output().unwrap()
}

#[test]
fn a_run_fits_in_4_gib_of_address_space() {
    // glibc allows itself this many heaps on 64 cores.
    let setup = "ulimit -v 4194304 && export MALLOC_ARENA_MAX=512";
    for ranks in [4, 64] {
        let output = in_shell(setup, &format!("run --steps 3 --ranks {ranks}"));
        assert!(output.status.success(), "{ranks}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn a_mistyped_simd_level_is_refused_with_the_choices() {
    for command in ["run --steps 1", "check dense", "doctor"] {
        let output = in_shell("export GRADHOOK_SIMD=avx-2", command);
        assert_eq!(output.status.code(), Some(2), "{command}");
        let parts = ["GRADHOOK_SIMD is \"avx-2\"", "portable, avx2 and avx512"];
        assert_mentions(String::from_utf8_lossy(&output.stderr), &parts);
    }
    let output = in_shell("export GRADHOOK_SIMD=Portable", "doctor");
    assert_mentions(String::from_utf8_lossy(&output.stdout), &["portable"]);
    assert!(in_shell("export GRADHOOK_SIMD=avx512", "run --steps 1").status.success());
}
