use sha2::{Digest, Sha256};

use crate::{Folder, builtin, builtin_names};

#[test]
fn inspect_lists_every_built_in_with_its_files_digest() {
    let listing = Folder::new().json("inspect");
    let hooks = listing["hooks"].as_array().unwrap();
    assert_eq!(hooks.len(), builtin_names().len());
    for hook in hooks {
        assert_eq!(
            hook["sha256"],
            format!("{:x}", Sha256::digest(builtin(hook["name"].as_str().unwrap())))
        );
    }
}

#[test]
fn inspect_shows_options_with_types_defaults_and_a_configs_values() {
    let folder = Folder::new();
    folder.write("gradhook.toml", "[hook]\nuse = 'dgc'\noptions.momentum = 0\n");
    let text = folder.run("inspect gradhook.toml").stdout;
    for part in [
        "compress_ratio (number, default 0.001)",
        "clip_norm (number, no default)",
        "momentum = 0.0 (number, default 0.9)",
    ] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    assert_eq!(folder.json("inspect gradhook.toml")["claims"]["conserves"], true);
    assert_eq!(folder.json("inspect dgc")["claims"]["conserves"], false);
}

#[test]
fn doctor_reports_this_machine() {
    let findings = Folder::new().json("doctor");
    assert_eq!(findings["cores"], std::thread::available_parallelism().unwrap().get());
    #[cfg(target_arch = "x86_64")]
    if std::env::var_os("GRADHOOK_SIMD").is_none() {
        assert_eq!(findings["simd"] != "portable", is_x86_feature_detected!("avx2"));
    }
    assert!(findings["gpus"].is_array());
}
