//! `#sha256=...` after a hook's name.

use std::ffi::OsString;
use std::path::Path;

const MARK: &str = "#sha256=";
pub const DIGEST: &str = "the 64 hexadecimal digits that `gradhook inspect` shows";

/// The name, and its pin as written. A name's ending counts only once this is off.
pub fn split(given: &Path) -> (&Path, Option<&str>) {
    match given.to_str().and_then(|text| text.rsplit_once(MARK)) {
        Some((name, pin)) => (Path::new(name), Some(pin)),
        None => (given, None),
    }
}

/// The name with this pin, in place of any that it has. One that is not UTF-8 can't take a pin.
pub fn pinned(given: &Path, sha256: &str) -> OsString {
    let name = split(given).0.to_str();
    name.map_or_else(|| given.into(), |name| format!("{name}{MARK}{sha256}").into())
}

/// In the form that digests are compared in.
pub fn digest(pin: &str) -> Option<String> {
    let pin = pin.trim().to_lowercase();
    let digest = pin.trim_start_matches("sha256:");
    (digest.len() == 64 && digest.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| digest.into())
}
