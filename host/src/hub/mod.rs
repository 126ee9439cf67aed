//! Hook files on the Hugging Face Hub. `huggingface_hub` gets them, since it knows the user's
//! token, mirror and cache. It runs in a process of its own, so the command alone can use it too.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Mutex, PoisonError};

use crate::interpreter;
use crate::text::printable;

const SCHEME: &str = "hf://";
const FORM: &str = "hf://owner/repo@revision/file#sha256=...";

/// `given` as text, if it names a file on the Hub.
pub fn name(given: &Path) -> Option<&str> {
    given.to_str().filter(|text| text.starts_with(SCHEME))
}

/// Returns the file's place in the user's cache, or a problem that can follow its name.
pub fn fetch(name: &str, pin: Option<&str>, most_bytes: u64) -> Result<PathBuf, String> {
    // A command loads its hook many times, and Python is slow to start.
    static FETCHED: Mutex<BTreeMap<[String; 2], PathBuf>> = Mutex::new(BTreeMap::new());

    let parts = parts(name).ok_or_else(|| format!("is not of the form {FORM}"))?;
    let pin = pin.ok_or(
        "needs a pin, since its owner can change the file; add #sha256= and the digest that its author gives",
    )?;
    let key = [name, pin].map(String::from);
    let mut fetched = FETCHED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(path) = fetched.get(&key).filter(|path| path.exists()) {
        return Ok(path.clone());
    }
    let path = download(parts, pin, most_bytes)?;
    fetched.insert(key, path.clone());
    Ok(path)
}

/// The repository, the revision and the file.
fn parts(name: &str) -> Option<[&str; 3]> {
    let (repository, rest) = name.strip_prefix(SCHEME)?.split_once('@')?;
    let (revision, file) = rest.split_once('/')?;
    let parts = [repository, revision, file];
    let mut levels = parts.iter().flat_map(|part| part.split('/'));
    let is_plain = levels.all(|level| !["", ".", ".."].contains(&level));
    (is_plain && repository.matches('/').count() == 1).then_some(parts)
}

fn download(parts: [&str; 3], pin: &str, most_bytes: u64) -> Result<PathBuf, String> {
    let python = interpreter::path().unwrap_or(Path::new("python3"));
    let output = interpreter::running(python, include_str!("fetch.py"))
        .args(parts)
        .args([pin, &most_bytes.to_string()])
        .stdin(Stdio::null())
        .output()
        .map_err(|error| {
            format!(
                "needs Python with huggingface_hub, and {} won't start ({error}); install both, or download the file yourself",
                python.display()
            )
        })?;
    // Libraries may have printed before the script's own line.
    let last_line = |bytes: &[u8]| {
        bytes.trim_ascii_end().rsplit(|&byte| byte == b'\n').next().unwrap_or_default().to_vec()
    };
    let [answer, complaint] = [output.stdout, output.stderr].map(|bytes| last_line(&bytes));
    let shown = |bytes: &[u8]| printable(&String::from_utf8_lossy(bytes));
    match output.status.code() {
        Some(0) => Ok(OsString::from_vec(answer).into()),
        Some(2) if !answer.is_empty() => Err(shown(&answer)),
        _ => Err(format!(
            "can't be fetched, as Python failed ({}: {}); mend it, or download the file yourself",
            output.status,
            shown(&complaint)
        )),
    }
}
