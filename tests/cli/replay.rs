use std::collections::BTreeMap;

use gradhook::half::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{Folder, number};

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub fn f32_tensor(
    shape: &[usize],
    values: impl IntoIterator<Item = f32>,
) -> (Dtype, Vec<usize>, Vec<u8>) {
    (Dtype::F32, shape.into(), values.into_iter().flat_map(f32::to_le_bytes).collect())
}

/// Three steps on two ranks. The weight's mean over ranks is diag(4, 3, 0, ...).
pub fn tensors() -> Tensors {
    let mut tensors = Tensors::new();
    for (step, rank) in (0..3).flat_map(|step| [(step, 0), (step, 1)]) {
        let weight = (0..64).map(|at| match (at, rank) {
            (0, 0) => 8.0,
            (9, 1) => 6.0,
            _ => 0.0,
        });
        tensors.insert(format!("{step}/{rank}/fc/weight"), f32_tensor(&[8, 8], weight));
        tensors.insert(
            format!("{step}/{rank}/bias"),
            (Dtype::BF16, vec![3], [bf16::ZERO.to_le_bytes(); 3].concat()),
        );
    }
    tensors
}

pub fn folder_with(tensors: &Tensors, metadata: &[(&str, &str)]) -> Folder {
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    let metadata = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let folder = Folder::new();
    folder.write(
        "trace.safetensors",
        safetensors::serialize(views, (!tensors.is_empty()).then_some(metadata)).unwrap(),
    );
    folder
}

#[test]
fn dense_replays_with_no_error() {
    let report = folder_with(&tensors(), &[]).json("run --hook dense --replay trace.safetensors");
    assert_eq!(
        (&report["ranks"], &report["steps"], &report["replicas_identical"]),
        (&2.into(), &3.into(), &true.into())
    );
    assert_eq!(number(&report, "relative_error"), 0.0);
    assert_eq!(number(&report, "sent_bytes"), 3.0 * (256.0 + 6.0));
    assert!(report["loss"].is_null() && number(&report["seconds"], "compute") > 0.0);
}

#[test]
fn the_error_is_against_the_exact_mean() {
    // A clamp to 4 leaves diag(2, 2), which misses by (2, 1) in a norm of 5.
    let arguments = "run --hook dgc -o clip_value=4 -o momentum=0 -o compress_ratio=0.5 --replay trace.safetensors";
    let report =
        folder_with(&tensors(), &[("parameters", r#"["fc/weight", "bias"]"#)]).json(arguments);
    for error in [
        &report["relative_error"],
        &report["cumulative_error"],
        &report["error_by_step"][2],
        &report["error_by_parameter"]["fc/weight"],
    ] {
        assert!((error.as_f64().unwrap() - 5f64.sqrt() / 5.0).abs() < 1e-12, "{report}");
    }
}

#[test]
fn a_non_finite_step_is_left_out() {
    let mut tensors = tensors();
    tensors.insert("1/1/fc/weight".into(), f32_tensor(&[8, 8], [f32::INFINITY; 64]));
    let report = folder_with(&tensors, &[]).json("run --hook dense --replay trace.safetensors");
    assert_eq!(report["error_by_step"], serde_json::json!([0.0, null, 0.0]));
    assert!(report["notes"][0].as_str().unwrap().contains("non-finite"));
}

#[test]
fn a_trace_that_does_not_fit_is_refused() {
    let refuses = |change: fn(&mut Tensors), part: &str| {
        let mut tensors = tensors();
        change(&mut tensors);
        folder_with(&tensors, &[])
            .refuses("run --replay trace.safetensors", &["trace.safetensors", part]);
    };
    refuses(|tensors| drop(tensors.remove("2/1/bias")), "lacks the tensor `2/1/bias`");
    refuses(
        |tensors| drop(tensors.insert("weight".into(), f32_tensor(&[], [0.0]))),
        "<step>/<rank>/<parameter>",
    );
    refuses(
        |tensors| drop(tensors.insert("1/0/bias".into(), f32_tensor(&[1], [0.0]))),
        "`1/0/bias` as f32 [1]",
    );
    refuses(
        |tensors| drop(tensors.insert("0/0/bias".into(), (Dtype::F64, vec![], vec![0; 8]))),
        "F32, F16 or BF16",
    );
    refuses(Tensors::clear, "holds no tensors");

    let folder = folder_with(&tensors(), &[]);
    folder.refuses(
        "run --replay trace.safetensors --ranks 4",
        &["has 2 ranks, and 4 were asked for"],
    );
    folder.refuses("run --replay trace.safetensors --steps 4", &["has 3 steps"]);
    folder.write("cut.safetensors", &folder.read("trace.safetensors")[..1500]);
    folder.refuses(
        "run --replay cut.safetensors",
        &["cut.safetensors is not a whole safetensors file"],
    );
    let newer = folder_with(&tensors(), &[("format", "gradhook-trace"), ("version", "2")]);
    newer.refuses("run --replay trace.safetensors", &["version 2", "upgrade gradhook"]);
}
