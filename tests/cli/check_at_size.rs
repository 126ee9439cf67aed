//! What `check` finds in large tensors, on many ranks and over many steps.

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::check::{assert_fails, findings};
use crate::{Folder, assert_mentions, number};

#[test]
fn indices_of_16_bits_are_found_whatever_the_hook_claims() {
    assert_fails("short_indices", &[("conservation", "first at element 65535")]);
    assert_fails(
        "short_indices_unclaimed",
        &[("averaging", "at element 1052650 comes back at element 65535")],
    );
}

#[test]
fn other_faults_of_large_buckets_are_found() {
    assert_fails("overflows_when_large", &[("finiteness", "`large` of shape [1031, 1021]")]);
    assert_fails("disagrees_when_large", &[("agreement", "`large` of shape [1031, 1021]")]);
    assert_fails("numbers_tensors_in_a_byte", &[("finishing", "starts with `small_0`")]);
}

#[test]
fn faults_on_many_ranks_are_found() {
    assert_fails("sums_in_a_byte", &[("averaging", "times the mean on 64 ranks")]);
    assert_fails("needs_few_ranks", &[("finishing", "on 64 ranks")]);
}

fn weights(tensors: &[(&str, Dtype, &[usize])]) -> Vec<u8> {
    let zeros = vec![0; 1 << 16];
    let views = tensors.iter().map(|&(name, dtype, shape)| {
        let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorView::new(dtype, shape.to_vec(), &zeros[..bytes]).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

#[test]
fn a_fault_that_only_the_users_model_shows_is_found() {
    let folder = Folder::with_test_hook("flawed");
    let check = "check flawed.wasm -o flaw=leaks_in_experts --shapes";
    let plain = [("fc", Dtype::F32, &[8, 8][..]), ("counts", Dtype::I64, &[2, 2, 2])];
    folder.write("model/1.safetensors", weights(&plain));
    folder.write("model/2.safetensors", weights(&[("experts", Dtype::BF16, &[4, 8, 16])]));
    folder.write("model/config.json", "{}");
    folder.write("shapes.json", r#"{"experts": [4, 8, 16], "gain": []}"#);

    let passed = folder.json(&format!("{check} model/1.safetensors"));
    assert_mentions(findings(&passed, "pass")[1].1, &["1 different bucket of your model"]);
    for (model, dtype) in [("model", "in bf16"), ("shapes.json", "in f32")] {
        let report = folder.failing(&format!("{check} {model}"), 1);
        assert_eq!(report["error"], "flawed fails conservation");
        assert_mentions(findings(&report, "fail")[0].1, &["`experts` of shape [4, 8, 16]", dtype]);
    }
}

#[test]
fn bad_shapes_are_refused() {
    let folder = Folder::new();
    let one = weights(&[("fc", Dtype::F32, &[8])]);
    for (file, contents, complaint) in [
        ("model.pt", &b"PK"[..], "give a .safetensors file"),
        ("empty.safetensors", b"", "not a whole safetensors file"),
        ("cut.safetensors", &one[..one.len() - 1], "not a whole safetensors file"),
        ("config.json", br#"{"hidden_size": 8}"#, "not an object of names and shapes"),
        ("none.json", b"{}", "no floating-point tensors"),
        ("vast.json", br#"{"w": [1000000, 1000000]}"#, "takes about 100.00 TB of memory"),
        ("wraps.json", br#"{"w": [4294967296, 4294967296, 2]}"#, "too large"),
    ] {
        folder.write(file, contents);
        folder.refuses(&format!("check dense --shapes {file}"), &[file, complaint]);
    }
    folder.refuses("check dense --shapes absent.json", &["can't be read"]);
    folder.write("two/a.safetensors", &one);
    folder.write("two/b.safetensors", &one);
    folder.refuses("check dense --shapes two", &["has `fc` twice"]);
}

#[test]
fn bias_starved_elements_and_moving_zero_rows_are_told_apart() {
    let folder = Folder::with_test_hook("flawed");
    let measure = |flaw: &str, status| {
        let report = folder.failing(&format!("check flawed.wasm -o flaw={flaw}"), status);
        ["bias", "starved_share", "zero_row_output"].map(|key| number(&report, key))
    };
    assert_eq!(measure("is_unbiased", 0), [0.0; 3]);
    assert!(matches!(measure("too_small", 1), [0.199..0.201, 0.0, 0.0]));
    let noisy = measure("adds_noise", 0);
    assert!(matches!(noisy, [0.0, 0.0, 0.1..1.0]), "{noisy:?}");

    let output = folder.run("check flawed.wasm -o flaw=drops_small").stdout;
    let parts = ["of the gradient's norm over 128 steps", "% got no gradient", "stay zero"];
    assert_mentions(output, &parts);
}
