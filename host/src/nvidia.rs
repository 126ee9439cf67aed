//! Finds NVIDIA's libraries, such as NVRTC and NCCL, also where pip has put them for PyTorch.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use libloading::Library;

/// Gives `accept` each copy of a library that goes by one of these names, until it takes one. The
/// error tells of the first copy that was turned down, or that there is none.
///
/// # Safety
///
/// Libraries of these names must be safe to load.
pub unsafe fn find<T>(
    names: &[String],
    accept: impl Fn(&'static Library, &Path) -> Result<T, String>,
) -> Result<T, String> {
    let mut first_problem = None;
    for path in candidates(names) {
        let shown = path.display();
        // SAFETY: the caller vouches for the library.
        let problem = match unsafe { open(&path) }.and_then(|library| accept(library, &path)) {
            Ok(accepted) => return Ok(accepted),
            Err(problem) => problem,
        };
        // The loader blames a bare name only if it has found no such file.
        if path.is_absolute() || !problem.starts_with(&format!("{shown}:")) {
            first_problem.get_or_insert_with(|| format!("{shown} can't be used ({problem})"));
        }
    }
    Err(first_problem.unwrap_or_else(|| format!("{} was not found", names.join(" or "))))
}

/// Best first: the copies that the process has loaded, the bare names for the loader to look up,
/// and then pip's copies. Python is only started once all else has been turned down.
fn candidates(names: &[String]) -> impl Iterator<Item = PathBuf> {
    let loaded = loaded_libraries();
    let is_wanted = |path: &&PathBuf| names.iter().any(|name| is_named(path, name));
    let copies: Vec<_> = loaded.iter().filter(is_wanted).cloned().collect();
    // Inside Python these come from the running environment, even if that was never activated.
    let own: Vec<_> = loaded.iter().filter_map(|path| site_packages(path)).collect();
    let folders = own.into_iter().chain(std::iter::once_with(python_path).flatten().cloned());
    let (mut searched, mut tried) = (BTreeSet::new(), BTreeSet::new());
    let folders = folders.filter(move |folder| searched.insert(folder.clone()));
    copies
        .into_iter()
        .chain(names.iter().map(PathBuf::from))
        .chain(folders.flat_map(|folder| installed(&folder, names)))
        .filter(move |path| tried.insert(path.clone()))
}

/// Loads a library for as long as the process lasts, since NVIDIA's start threads of their own.
///
/// # Safety
///
/// The library's initialisers must be safe to run.
pub unsafe fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the caller vouches for the library.
    let library = unsafe { Library::new(path) }.map_err(|error| cause(&error))?;
    Ok(Box::leak(Box::new(library)))
}

/// The loader's own words.
pub fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}

/// A file may have more of its version after the name, as in `libnccl.so.2.21.5`.
fn is_named(path: &Path, name: &str) -> bool {
    let rest = path.file_name().and_then(|file| file.as_bytes().strip_prefix(name.as_bytes()));
    matches!(rest, Some([] | [b'.', ..]))
}

/// In the order that they were loaded.
fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader gives a valid entry, and passes on the list from below.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                let path = OsStr::from_bytes(CStr::from_ptr((*info).dlpi_name).to_bytes());
                (*paths.cast::<Vec<PathBuf>>()).push(path.into());
            }
        }
        0
    }
    let mut paths: Vec<PathBuf> = Vec::new();
    // SAFETY: `add` gets the list that it expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths
}

/// The folder of Python packages that holds a file, if one does.
fn site_packages(file: &Path) -> Option<PathBuf> {
    let holds_packages =
        |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    file.ancestors().find(holds_packages).map(Path::to_owned)
}

/// Where the `python3` on `PATH` looks for packages. Only it knows the rules of virtual
/// environments, conda, pyenv and each distribution.
fn python_path() -> &'static Vec<PathBuf> {
    const SCRIPT: &str = "import sys; print(*sys.path, sep='\\n')";
    static FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();
    FOLDERS.get_or_init(|| {
        let output = Command::new("python3").args(["-c", SCRIPT]).stdin(Stdio::null()).output();
        let lines = output.map(|output| output.stdout).unwrap_or_default();
        let folders = lines.split(|&byte| byte == b'\n').map(OsStr::from_bytes).map(PathBuf::from);
        // Python lists the working directory too, which is no place to load code from.
        folders.filter(|folder| folder.is_absolute()).collect()
    })
}

/// CUDA 12's wheels each have a folder, as in `nvidia/cuda_nvrtc/lib`. Most of CUDA 13's share
/// `nvidia/cu13/lib`.
fn installed(site_packages: &Path, names: &[String]) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(site_packages.join("nvidia")).into_iter().flatten().flatten();
    let folders: BTreeSet<_> = entries.map(|entry| entry.path().join("lib")).collect();
    let paths = names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    paths.filter(|path| path.is_file()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loaded_copy_comes_before_the_loaders_even_of_a_better_name() {
        let names = ["libc.so.7", "libc.so"].map(String::from);
        let found: Vec<_> = candidates(&names).take(3).collect();
        assert!(found[0].is_absolute() && found[0].ends_with("libc.so.6"), "{found:?}");
        assert_eq!(found[1..], names.map(PathBuf::from));
    }

    #[test]
    fn a_longer_number_is_another_library() {
        assert!(is_named("/lib/libnccl.so.2.21.5".as_ref(), "libnccl.so.2"));
        assert!(!is_named("/lib/libnccl.so.21".as_ref(), "libnccl.so.2"));
    }
}
