//! `--ranks-per-node`.

use crate::{Folder, assert_mentions, number};

#[test]
fn a_node_sends_what_one_rank_would_and_the_model_learns() {
    let folder = Folder::new();
    let run = |flags: &str| folder.json(&format!("run --hook topk --steps 60 {flags}"));
    let (nodes, flat) = (run("--ranks 4 --ranks-per-node 2 --save saved"), run("--ranks 2"));
    for key in ["dense_bytes", "sent_bytes", "link_bytes"] {
        assert_eq!(nodes[key], flat[key], "{key}");
    }
    assert!(number(&nodes, "intra_node_bytes") > 0.0 && flat["intra_node_bytes"] == 0);
    assert!(nodes["replicas_identical"] == true && number(&nodes, "accuracy") > 0.7);
    assert_eq!(run("--ranks 3 --resume saved")["steps"], 120);
    folder
        .refuses("run --ranks 4 --ranks-per-node 3", &["4 ranks", "multiple of --ranks-per-node"]);
}

#[test]
fn a_comparison_estimates_for_nodes_and_a_clusters_config_can_be_checked() {
    let folder = Folder::new();
    let output = folder.run("compare topk --ranks 4 --ranks-per-node 2 --steps 5 --world-size 16");
    assert_mentions(output.stdout, &["4 ranks in 2 nodes", "Estimate for 16 nodes"]);
    folder.write("cluster.toml", "[hook]\nuse = 'topk'\nbetween = 'Nodes'\n");
    assert_eq!(folder.json("run cluster.toml --steps 2")["intra_node_bytes"], 0);
    folder.write("typo.toml", "[hook]\nuse = 'topk'\nbetween = 'node'\n");
    folder.refuses("run typo.toml", &["typo.toml:3", "nodes"]);
}
