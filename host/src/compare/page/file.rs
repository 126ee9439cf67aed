use std::io::Write;
use std::path::{Path, PathBuf};

use crate::{Error, Result, files, text};

/// Opened before the runs, so that a bad path costs no wait, and put in place only when whole.
pub struct PageFile {
    path: PathBuf,
    draft: tempfile::NamedTempFile,
}

impl PageFile {
    /// Fails unless a page can be written there.
    pub fn new(path: &Path) -> Result<Self> {
        // `--report a.toml b.toml`, with the page's name forgotten, must not overwrite a config.
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if path.is_dir() || !(extension == "html" || extension == "htm") {
            return Err(unwritable(path, "give a file whose name ends in .html"));
        }
        let draft = files::temporary_beside(path)
            .map_err(|error| unwritable(path, &format!("{}; check its folder", error.kind())))?;
        Ok(Self { path: path.into(), draft })
    }

    pub(crate) fn write(mut self, page: &str) -> Result<()> {
        let written = self.draft.write_all(page.as_bytes());
        written
            .and_then(|()| files::commit(self.draft, &self.path))
            .map_err(|error| unwritable(&self.path, &error.to_string()))
    }
}

fn unwritable(path: &Path, cause: &str) -> Error {
    Error::Usage(text::printable(&format!(
        "the report can't be written to {}: {cause}",
        path.display()
    )))
}
