//! `gradhook new --python`.

use std::io::ErrorKind;
use std::path::Path;

use serde::Serialize;

use super::{crate_name, shown, write_new};
use crate::Error;
use crate::cli::output::print;

const TEMPLATE: &str = include_str!("template/hook.py");
const TEMPLATES_NAME: &str = "every_nth";

/// Python's keywords in lower case, and the names that the template uses.
const TAKEN: &str = "and as assert async await break class continue def del elif else except \
    finally for from global if import in is lambda nonlocal not or pass raise return try while \
    with yield configure gh int slice";

#[derive(Serialize)]
struct CreatedScript {
    file: String,
    name: String,
}

pub fn new_python(given: &Path, json: bool) -> anyhow::Result<()> {
    let refuse = |path, problem: &str| Error::Usage(format!("{} {problem}", shown(path)));
    let path = match given.extension() {
        None if !given.is_dir() => &given.with_extension("py"),
        Some(extension) if extension.eq_ignore_ascii_case("py") => given,
        _ => return Err(refuse(given, "is no Python file; name one such as my_hook.py").into()),
    };
    let mut name =
        crate_name(&path.file_stem().unwrap_or_default().to_string_lossy()).replace('-', "_");
    if TAKEN.split(' ').any(|taken| taken == name) {
        name.insert_str(0, "hook_");
    }
    write_new(path, &TEMPLATE.replace(TEMPLATES_NAME, &name)).map_err(|error| {
        match error.kind() {
            ErrorKind::AlreadyExists if path.exists() => refuse(path, "exists; name a new file"),
            _ => refuse(path, &format!("can't be written: {error}")),
        }
    })?;
    let file = shown(path);
    print(&CreatedScript { file: path.to_string_lossy().into(), name }, json, |created| {
        format!(
            "Created the hook `{}` in {file}. To test it, run:\n\n    gradhook check {file}",
            created.name
        )
    })
}
