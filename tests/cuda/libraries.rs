//! Which driver, NVRTC and NCCL the command finds, as `doctor` tells it.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::standin::{self, Mode, Options};
use crate::support::assert_mentions;

/// Nothing needs to run for a library to be found.
fn on_standin(test: impl FnOnce(Options)) {
    if standin::is_real_gpu() {
        return standin::skip("it needs the stand-in");
    }
    test(Options { mode: Mode::CountOnly, ..Options::default() });
}

/// `python` is the folder of packages of the active Python. With none, there is no Python.
fn doctor(machine: Options, libraries: &[&Path], python: Option<&Path>) -> Value {
    let mut command = standin::gradhook(env!("CARGO_BIN_EXE_gradhook"));
    machine.apply(&mut command).env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    match python {
        Some(packages) => command.env("PYTHONPATH", packages),
        None => command.env("PATH", "/nowhere"),
    };
    serde_json::from_slice(&command.args(["doctor", "--json"]).output().unwrap().stdout).unwrap()
}

/// A folder with links to the stand-in's files, each as its place and its name in the stand-in.
fn linked(machine: Options, links: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (place, name) in links {
        let place = folder.path().join(place);
        std::fs::create_dir_all(place.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(machine.directory().join(name), place).unwrap();
    }
    folder
}

fn driver_alone(machine: Options) -> TempDir {
    let names = ["libcuda.so.1", "libcuda.so"].map(|place| (place, "libcuda.so.1"));
    linked(machine, &[names[0], names[1], ("kernels.so", "kernels.so")])
}

/// A folder with a library under each of these names, whose only function is `cuDriverGetVersion`.
fn stub(names: &[&str], body: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let [source, library] = ["stub.cc", "stub.so"].map(|name| folder.path().join(name));
    let code = format!(r#"extern "C" int cuDriverGetVersion(int* version) {{ {body} }}"#);
    std::fs::write(&source, code).unwrap();
    let mut compiler = Command::new("g++");
    assert!(compiler.args(["-shared", "-o"]).args([&library, &source]).status().unwrap().success());
    for name in names {
        std::os::unix::fs::symlink(&library, folder.path().join(name)).unwrap();
    }
    folder
}

#[test]
fn a_stub_or_an_incomplete_driver_is_named() {
    on_standin(|machine| {
        let both = ["libcuda.so", "libcuda.so.1"];
        for (names, body, words) in [
            (&both[..1], "return 34;", ["stub", "LD_LIBRARY_PATH"]),
            (&both[..], "return 34;", ["stub", "error 34"]),
            (&both[..], "*version = 12040; return 0;", ["complete driver", "undefined symbol"]),
        ] {
            let findings = doctor(machine, &[stub(names, body).path(), &machine.directory()], None);
            assert_mentions(&findings["cuda_problem"], &words);
        }
    });
}

/// As in most containers.
#[test]
fn the_driver_needs_no_link_for_developers() {
    on_standin(|machine| {
        if doctor(machine, &[], None)["cuda_driver"].is_string() {
            return standin::skip("this machine has a driver, whose link would be found");
        }
        let driver = driver_alone(machine);
        std::fs::remove_file(driver.path().join("libcuda.so")).unwrap();
        assert_eq!(doctor(machine, &[driver.path()], None)["cuda_problem"], Value::Null);
    });
}

#[test]
fn a_driver_for_cuda_12_0_loads_both_kinds_of_kernel_and_an_older_one_is_refused() {
    on_standin(|machine| {
        let with = |driver_version| {
            doctor(Options { driver_version, ..machine }, &[&machine.directory()], None)
        };
        assert_mentions(&with(11080)["cuda_problem"], &["12.0 or later", "11.8", "update"]);
        let findings = with(12000);
        assert_eq!(findings["nvrtc"], "12.4", "{findings}");
        assert_eq!(findings["cuda_problem"], Value::Null, "is the embedded PTX newer than 8.0?");
    });
}

#[test]
fn without_nvrtc_the_package_that_fits_the_driver_is_named() {
    on_standin(|machine| {
        for (driver_version, package) in [(12040, "nvrtc-cu12"), (13000, "nvrtc==13.*")] {
            let machine = Options { nvrtc: false, driver_version, ..machine };
            let findings = doctor(machine, &[&machine.directory()], None);
            assert!(
                findings["nvrtc"].is_null() && findings["cuda_problem"].is_null(),
                "{findings}"
            );
            assert_mentions(&findings["nvrtc_problem"], &["libnvrtc.so", "pip install", package]);
        }
    });
}

#[test]
fn pips_nvrtc_is_found_in_either_layout_unless_it_is_too_new_for_the_driver() {
    on_standin(|machine| {
        let driver = driver_alone(machine);
        for (place, driver_version, is_usable) in [
            ("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 12040, true),
            ("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 13000, true),
            ("nvidia/cu13/lib/libnvrtc.so.13", 13000, true),
            ("nvidia/cu13/lib/libnvrtc.so.13", 12040, false),
        ] {
            let packages = linked(machine, &[(place, "libnvrtc.so.12")]);
            let machine = Options { driver_version, ..machine };
            let findings = doctor(machine, &[driver.path()], Some(packages.path()));
            assert_eq!(findings["nvrtc"] == "12.4", is_usable, "{place}: {findings}");
        }
    });
}

#[test]
fn a_broken_nvrtc_is_named_or_passed_over() {
    on_standin(|machine| {
        let libraries = driver_alone(machine);
        let broken = libraries.path().join("libnvrtc.so.12");
        std::fs::write(&broken, "cut short").unwrap();
        let findings = doctor(machine, &[libraries.path()], None);
        assert_mentions(&findings["nvrtc_problem"], &[broken.to_str().unwrap(), "pip install"]);

        let whole = ("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "libnvrtc.so.12");
        let findings = doctor(machine, &[libraries.path()], Some(linked(machine, &[whole]).path()));
        assert_eq!(findings["nvrtc"], "12.4", "{findings}");
    });
}

#[test]
fn pytorchs_nccl_is_found_and_no_advice_would_overwrite_it() {
    on_standin(|machine| {
        let driver = driver_alone(machine);
        let findings = doctor(machine, &[driver.path()], None);
        let Some(problem) = findings["nccl_problem"].as_str() else {
            return standin::skip("this machine has NCCL");
        };
        assert!(problem.contains("PyTorch") && !problem.contains("pip install"), "{problem}");

        let packages = linked(machine, &[("nvidia/nccl/lib/libnccl.so.2", "libnccl.so.2")]);
        let findings = doctor(machine, &[driver.path()], Some(packages.path()));
        assert_eq!(findings["nccl"], "2.26.2", "{findings}");
    });
}

#[test]
fn an_nccl_before_2_26_is_refused() {
    on_standin(|machine| {
        let mut command = standin::gradhook(env!("CARGO_BIN_EXE_gradhook"));
        machine.apply(&mut command).env("STANDIN_NCCL_VERSION", "22501").env("PATH", "/nowhere");
        let output = command.args(["doctor", "--json"]).output().unwrap();
        let findings: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_mentions(&findings["nccl_problem"], &["22501", "2.26 or later"]);
    });
}
