use crate::{Folder, number};

const PARAMETERS: f64 = 85_002.0;

#[test]
fn compressed_training_is_as_accurate_as_dense_for_a_tenth_of_the_bytes() {
    let folder = Folder::new();
    let dense = folder.json("run --hook dense");
    assert!(number(&dense, "accuracy") > 0.95, "{dense}");
    assert_eq!(number(&dense, "sent_bytes"), 4.0 * PARAMETERS * 600.0);
    assert_eq!(dense["sent_bytes"], dense["dense_bytes"]);

    let default = folder.json("run");
    assert_eq!((&default["hook"], &default["ranks"]), (&"powersgd".into(), &4.into()));
    assert_eq!(default["options"]["matrix_approximation_rank"], 2);
    for report in [default, folder.json("run --hook dgc -o compress_ratio=0.01")] {
        assert!(number(&report, "accuracy") >= number(&dense, "accuracy") - 0.02, "{report}");
        assert!(10.0 * number(&report, "sent_bytes") <= number(&report, "dense_bytes"), "{report}");
        assert_eq!(report["replicas_identical"], true);
        assert!(number(&report, "received_bytes") > 0.0 && number(&report, "control_bytes") > 0.0);
    }
}

#[test]
fn a_seed_fixes_the_run() {
    let folder = Folder::new();
    let loss =
        |seed| number(&folder.json(&format!("run --hook dgc --steps 12 --seed {seed}")), "loss");
    assert_eq!(loss(1), loss(1));
    assert_ne!(loss(1), loss(2));
}

#[test]
fn any_number_of_ranks_keeps_identical_replicas() {
    for ranks in [1, 3, 64] {
        let report = Folder::new().json(&format!("run --ranks {ranks} --steps 13"));
        assert_eq!((&report["replicas_identical"], &report["steps"]), (&true.into(), &13.into()));
    }
}

#[test]
fn the_optimizer_follows_the_hooks_claims() {
    let folder = Folder::new();
    let sgd = |hook| {
        let report = folder.json(&format!("run --steps 1 --hook {hook}"));
        (number(&report, "lr"), number(&report, "momentum"))
    };
    assert_eq!(sgd("dense"), (0.05, 0.9));
    assert_eq!(sgd("dgc -o momentum=0.5"), (0.25, 0.0));
    assert_eq!(sgd("dgc -o momentum=0"), (0.05, 0.9));

    folder.write("twice.toml", "[hook]\nuse = 'dgc'\n[run]\nmomentum = 0.9\n");
    folder.refuses("run twice.toml", &["twice.toml:4", "run.momentum", "twice"]);
}

#[test]
fn epochs_advance_a_warm_up() {
    let ratio = |steps| {
        let report = Folder::new().json(&format!(
            "run --hook dgc -o warmup_epochs=2 -o warmup_coeff=[0.5,0.25] --steps {steps}"
        ));
        number(&report["metrics"], "compress_ratio")
    };
    assert_eq!([ratio(11), ratio(12), ratio(23)], [0.5, 0.25, 0.001]);
}

#[test]
fn a_run_that_ends_before_compression_starts_says_so() {
    let folder = Folder::new();
    let output = folder.run("run --hook powersgd --steps 3");
    assert_eq!(output.status, 0);
    assert!(
        output.stderr.contains("ended before compression starts, at step 1000"),
        "{}",
        output.stderr
    );
    assert!(output.stdout.contains("no saving"), "{}", output.stdout);
    assert_eq!(folder.json("run --steps 10")["notes"].as_array().unwrap().len(), 1);
    assert_eq!(folder.json("run --steps 11")["notes"].as_array().unwrap().len(), 0);
}

#[test]
fn divergence_fails_the_run() {
    let folder = Folder::new();
    folder.write("fast.toml", "[hook]\nuse = 'dense'\n[run]\nlr = 1e30\nsteps = 5\n");
    let output = folder.run("run fast.toml");
    assert_eq!(output.status, 1);
    assert!(output.stderr.contains("diverged"), "{}", output.stderr);
}

#[test]
fn a_hook_that_fails_gives_status_1_and_one_json_object() {
    let folder = Folder::new();
    folder.write("tight.toml", "[hook]\nuse = 'dense'\n[limits]\nops_per_bucket = 1\n");
    let output = folder.run("run tight.toml --json");
    assert_eq!(output.status, 1);
    let report: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
    assert!(report["error"].as_str().unwrap().contains("ops_per_bucket"), "{report}");
}
