//! `--device cuda` and `doctor`.

use serde_json::Value;

use crate::standin::{self, Mode, Options};
use crate::support::assert_mentions;

const RUN: &str = "run --hook powersgd -o start_powerSGD_iter=0 --ranks 2 --steps 10";

fn machine(devices: usize) -> Option<Options> {
    (!standin::is_real_gpu()).then(|| Options {
        mode: Mode::Checked,
        devices,
        ..Options::default()
    })
}

/// The exit status, and the report.
fn gradhook(machine: Option<Options>, arguments: &str) -> (i32, Value) {
    let mut command = standin::gradhook(env!("CARGO_BIN_EXE_gradhook"));
    if let Some(machine) = machine {
        machine.apply(&mut command);
    }
    let output = command.args(arguments.split_whitespace()).arg("--json").output().unwrap();
    let report = serde_json::from_slice(&output.stdout);
    let report = report.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    (output.status.code().unwrap(), report)
}

#[test]
fn training_on_gpus_follows_the_cpu_with_a_gpu_each_or_one_for_all() {
    let (_, on_cpu) = gradhook(None, RUN);
    for devices in [2, 1] {
        let (status, report) = gradhook(machine(devices), &format!("{RUN} --device cuda"));
        assert_eq!((status, &report["replicas_identical"]), (0, &true.into()), "{report}");
        assert_eq!([&on_cpu["kernels"], &report["kernels"]], ["cpu", "generated"]);
        assert_eq!(report["sent_bytes"], on_cpu["sent_bytes"]);
        let [loss, expected] = [&report, &on_cpu].map(|report| report["loss"].as_f64().unwrap());
        assert!((loss - expected).abs() < 1e-3 * expected, "{loss} is not {expected}");
    }
}

#[test]
fn without_a_driver_cuda_is_refused_by_name() {
    let (_, findings) = gradhook(None, "doctor");
    if !findings["cuda_driver"].is_null() {
        return standin::skip("this machine has a driver");
    }
    assert_mentions(&findings["cuda_problem"], &["libcuda.so.1"]);
    for command in [RUN, "check dense", "compare dense fp16"] {
        let (status, report) = gradhook(None, &format!("{command} --device cuda"));
        assert_eq!(status, 2, "{report}");
        assert_mentions(report, &["driver", "libcuda.so.1"]);
    }
}

#[test]
fn a_driver_with_no_gpu_is_refused() {
    let Some(machine) = machine(0) else { return standin::skip("it needs the stand-in") };
    let (status, report) = gradhook(Some(machine), &format!("{RUN} --device cuda"));
    assert_eq!(status, 2, "{report}");
    assert_mentions(report, &["finds none", "CUDA_VISIBLE_DEVICES"]);
}

#[test]
fn a_run_that_does_not_fit_on_the_gpu_fails() {
    let Some(machine) = machine(2) else { return standin::skip("it needs the stand-in") };
    let small = Options { memory: 100_000, ..machine };
    let (status, report) = gradhook(Some(small), &format!("{RUN} --device cuda"));
    assert_eq!(status, 1, "{report}");
    assert_mentions(report, &["ranks 0 and 1", "too little memory"]);
}

#[test]
fn doctor_finds_the_driver_the_gpus_and_nccl() {
    let (status, findings) = gradhook(machine(3), "doctor");
    assert_eq!((status, &findings["cuda_problem"]), (0, &Value::Null), "{findings}");
    assert!(findings["gpus"][0]["memory_bytes"].as_u64() > Some(0), "{findings}");
    if !standin::is_real_gpu() {
        assert_eq!(findings["cuda_driver"], "12.4");
        assert_eq!(findings["gpus"].as_array().unwrap().len(), 3);
        assert!(findings["nccl"].as_str().unwrap().starts_with("2."), "{findings}");
    }
}
