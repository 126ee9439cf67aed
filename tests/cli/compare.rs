use serde_json::Value;

use crate::replay::{f32_tensor, folder_with, tensors};
use crate::{Folder, assert_mentions, number};

const SHORT: &str = "--ranks 2 --steps 8";
const DENSE_BYTES: f64 = 4.0 * 85_002.0;

fn row<'a>(comparison: &'a Value, label: &str) -> &'a Value {
    comparison["hooks"].as_array().unwrap().iter().find(|row| row["label"] == label).unwrap()
}

fn page(folder: &Folder) -> String {
    String::from_utf8(folder.read("report.html")).unwrap()
}

#[test]
fn each_row_is_what_run_gives() {
    let folder = Folder::new();
    folder.write("sparse.toml", "[hook]\nuse = 'dgc'\noptions.compress_ratio = 0.01");
    let comparison = folder.json(&format!("compare sparse.toml {SHORT}"));
    assert_eq!(comparison["hooks"].as_array().unwrap().len(), 3);
    for label in ["dense", "bf16", "sparse.toml"] {
        let (row, alone) = (row(&comparison, label), folder.json(&format!("run {label} {SHORT}")));
        for key in ["weights_sha256", "accuracy", "sent_bytes"] {
            assert_eq!(row[key], alone[key], "{key} of {label}");
        }
        let last = row["curve"].as_array().unwrap().last().unwrap();
        assert_eq!((&last["value"], &last["sent_bytes"]), (&alone["loss"], &alone["sent_bytes"]));
    }
    let error = |label| number(row(&comparison, label), "relative_error");
    assert!(error("dense") < 1e-7 && (1e-4..1e-2).contains(&error("bf16")), "{comparison}");
}

#[test]
fn link_traffic_follows_the_collective_and_the_world_size() {
    for world_size in [2.0, 256.0] {
        let arguments =
            format!("compare dgc -o compress_ratio=0.01 {SHORT} --world-size {world_size}");
        let comparison = Folder::new().json(&arguments);
        let link_bytes = |label| number(&row(&comparison, label)["per_step"], "link_bytes");
        assert_eq!(link_bytes("dense"), DENSE_BYTES * 2.0 * (world_size - 1.0) / world_size);
        assert_eq!(link_bytes("bf16"), link_bytes("dense") / 2.0);
        // An all-gather's traffic grows with the ranks.
        assert_eq!(link_bytes("dgc") > link_bytes("dense"), world_size > 2.0);
    }
}

/// `int8` gathers shards, which shrink as the ranks grow, so its traffic can't be extrapolated.
#[test]
fn the_estimate_for_more_ranks_is_the_traffic_of_a_run_on_that_many() {
    let folder = Folder::new();
    let comparison = folder.json(&format!("compare int8 signsgd {SHORT} --world-size 16"));
    for hook in ["int8", "signsgd"] {
        let estimate = number(&row(&comparison, hook)["per_step"], "link_bytes");
        let real = number(&folder.json(&format!("run {hook} --ranks 16 --steps 1")), "link_bytes");
        assert_eq!(estimate.floor(), real, "{hook}");
    }
}

#[test]
fn the_estimate_leaves_out_a_warm_up() {
    let link_bytes = |start| {
        let arguments = format!("compare powersgd -o start_powerSGD_iter={start} {SHORT}");
        number(&row(&Folder::new().json(&arguments), "powersgd")["per_step"], "link_bytes")
    };
    assert_eq!(link_bytes(5), link_bytes(0));
    assert!(link_bytes(0) < DENSE_BYTES / 10.0);
}

#[test]
fn both_steps_take_equally_long_at_the_break_even_speed() {
    let comparison = Folder::new().json(&format!("compare powersgd {SHORT}"));
    let cost = |label, key| number(&row(&comparison, label)["per_step"], key);
    for baseline in ["dense", "bf16"] {
        let beats = &row(&comparison, "powersgd")["beats"][baseline];
        // A busy machine can make either of them the slower to compute.
        if cost("powersgd", "local_seconds") <= cost(baseline, "local_seconds") {
            assert_eq!(beats["when"], "always");
            continue;
        }
        let speed = number(beats, "bits_per_second");
        let seconds =
            |label| cost(label, "local_seconds") + 8.0 * cost(label, "link_bytes") / speed;
        assert_eq!(beats["when"], "below");
        assert!((seconds("powersgd") / seconds(baseline) - 1.0).abs() < 1e-9);
    }
}

#[test]
fn the_table_and_the_page_say_that_speeds_are_estimates() {
    let folder = Folder::new();
    let output = folder.run(&format!("compare powersgd {SHORT} --report report.html"));
    for shown in [output.stdout, page(&folder)] {
        assert_mentions(shown, &["accuracy", "compute", "beats bf16", "overlap with backward"]);
    }
    assert_mentions(output.stderr, &["its defaults wait until step 1000", "trained with SGD"]);

    let page = page(&folder);
    assert_mentions(&page, &["loss against Steps", "loss against Bytes", "<th>fc2.weight</th>"]);
    assert_eq!(page.matches("<polyline").count(), 3 * 3);
    for fetches in ["<script", "<link", "src=", "href=", "url(", "@import"] {
        assert!(!page.contains(fetches), "{fetches}");
    }
}

#[test]
fn a_trace_is_compared_by_error_which_momentum_would_swamp() {
    let folder = folder_with(&tensors(), &[]);
    let comparison = folder.json("compare dgc --replay trace.safetensors --report report.html");
    assert_eq!(number(row(&comparison, "dense"), "relative_error"), 0.0);
    let page = page(&folder);
    assert_mentions(&page, &["Error of the sum of outputs against Steps", "dgc is not drawn"]);
    assert_eq!(page.matches("<polyline").count(), 2 + 2 + 3);
}

#[test]
fn names_stay_text_on_the_page() {
    const NAME: &str = "</th><u>&\"'\x1b";
    let mut tensors = tensors();
    for (step, rank) in (0..3).flat_map(|step| [(step, 0), (step, 1)]) {
        tensors.insert(format!("{step}/{rank}/{NAME}"), f32_tensor(&[1], [1.0]));
    }
    let folder = folder_with(&tensors, &[]);
    folder.write("<u>.safetensors", folder.read("trace.safetensors"));
    folder.write("\"><u>.wasm", Folder::with_test_hook("markup").read("markup.wasm"));
    let comparison =
        folder.json("compare \"><u>.wasm --replay <u>.safetensors --report report.html");
    assert_mentions(&row(&comparison, "\"><u>.wasm")["hook"], &["</td><u>"]);

    let page = page(&folder);
    assert!(!page.contains("<u>") && !page.contains('\x1b'));
    assert_mentions(
        page,
        &[r"&#60;/th&#62;&#60;u&#62;&#38;&#34;&#39;\u{1b}", "&#34;&#62;&#60;u&#62;.wasm"],
    );
}

#[test]
fn a_hook_that_fails_does_not_cost_the_others_results() {
    let folder = Folder::with_test_hook("misbehaving");
    let arguments = format!("compare misbehaving.wasm -o fault=panic {SHORT} --report report.html");
    let comparison = folder.failing(&arguments, 1);
    assert_mentions(&row(&comparison, "misbehaving.wasm")["error"], &["on purpose"]);
    assert_eq!(row(&comparison, "bf16")["steps"], 8);
    assert_mentions(page(&folder), &["on purpose", "<td>failed</td>"]);
}

#[test]
fn mistakes_are_refused() {
    let folder = Folder::new();
    folder.write("a.toml", "[hook]\nuse = 'dense'\n[run]\nsteps = 2");
    folder.write("b.toml", "[hook]\nuse = 'fp16'\n[run]\nsteps = 3");
    folder.refuses("compare a.toml b.toml", &["differ in `run.steps`", "--steps"]);
    assert_eq!(folder.json("compare a.toml b.toml --steps 1")["steps"], 1);
    folder.refuses("compare dgc -o compres_ratio=1", &["did you mean `compress_ratio`?"]);
    folder.refuses("compare powersdg", &["did you mean `powersgd`?"]);
    folder.refuses("compare --report a.toml b.toml", &["a.toml", "ends in .html"]);
    folder.refuses("compare fp16 --report a.toml/report.html", &["can't be written"]);
}

#[test]
fn each_candidate_can_have_options_and_compression_counts_bytes_on_the_links() {
    let (low, high) = (
        "powersgd:matrix_approximation_rank=1",
        "powersgd:matrix_approximation_rank=8:warm_start=false",
    );
    let folder = Folder::new();
    let comparison = folder.json(&format!(
        "compare {low} {high} topk --steps 3 --latency-ms 20 -o matrix_approximation_rank=2"
    ));
    let rank = |label| &row(&comparison, label)["options"]["matrix_approximation_rank"];
    assert_eq!([rank(low), rank(high)], [1, 8]);

    let of = |label, key| number(row(&comparison, label), key);
    let on_links = of("dense", "link_bytes") / of("topk", "link_bytes");
    assert!((of("topk", "compression") / on_links - 1.0).abs() < 1e-4);
    let latency = |label| number(&row(&comparison, label)["per_step"], "latency_seconds");
    assert!((latency(low) - latency("topk") - 0.02).abs() < 1e-9, "one more collective");
    folder.refuses("compare topk:ratio=1", &["ratio", "compress_ratio"]);
    folder.refuses("compare topk --latency-ms=-1", &["from 0"]);
}
