//! Replaces files so that a kill or a power cut leaves either the old one or the new one.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;

use tempfile::NamedTempFile;

const PARTIAL: &str = ".partial-";

/// Makes the folders on the way too.
pub fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = folder_of(path);
    std::fs::create_dir_all(folder)?;
    // Opened here to get the usual permissions, where a temporary file's are private.
    let create = |path: &Path| OpenOptions::new().write(true).create_new(true).open(path);
    let prefix = format!(".{}{PARTIAL}", path.file_name().unwrap_or_default().display());
    tempfile::Builder::new().prefix(&prefix).make_in(folder, create)
}

/// For a temporary file's name, the name that it was to get.
pub fn intended_name(name: &str) -> Option<&str> {
    Some(name.strip_prefix('.')?.rsplit_once(PARTIAL)?.0)
}

pub fn commit(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    // Some file systems can't sync a folder, and the rename is atomic without that.
    let _ = File::open(folder_of(path)).and_then(|folder| folder.sync_all());
    Ok(())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
