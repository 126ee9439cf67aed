//! Keeps the compiled runtime. That is native code, so only this user may be able to change it.

use std::fs::{DirBuilder, File, Metadata, OpenOptions, Permissions, TryLockError};
use std::hash::{Hash, Hasher};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use wasmtime::Engine;
use wasmtime::component::Component;
use xxhash_rust::xxh3::Xxh3;

use crate::text::printable;

const VARIABLE: &str = "GRADHOOK_CACHE_DIR";
/// The runtime has about 50 MB.
const MOST_BYTES: u64 = 512 << 20;

/// One file: a checksum of its own name and of the code, then the code.
pub struct RuntimeCache<'a> {
    engine: &'a Engine,
    folder: PathBuf,
    name: String,
}

impl<'a> RuntimeCache<'a> {
    pub fn open(engine: &'a Engine, version: &str) -> Result<Self, String> {
        let folder = usual_folder().ok_or(format!("there is no home folder; set {VARIABLE}"))?;
        let refuse = |problem: String| {
            let folder = shown(&folder);
            format!("the cache {folder} {problem}, or set {VARIABLE} to a folder of your own")
        };
        let metadata = (DirBuilder::new().recursive(true).mode(0o700).create(&folder))
            .and_then(|()| folder.metadata())
            .map_err(|error| refuse(format!("can't be made ({error}); mend that")))?;
        if let Some(problem) = exposure(&metadata) {
            return Err(refuse(format!("{problem}; remove it")));
        }
        // Machines with different processors may share a home folder.
        let mut target = Xxh3::new();
        engine.precompile_compatibility_hash().hash(&mut target);
        Ok(Self { engine, folder, name: format!("python-{version}-{:016x}", target.finish()) })
    }

    /// The error says why it must be built.
    pub fn load(&self) -> Result<Component, String> {
        let path = self.path("bin");
        let unusable = |problem: &str| format!("{} {problem}", shown(&path));
        let unreadable = |error: std::io::Error| match error.kind() {
            ErrorKind::NotFound => unusable("doesn't exist yet"),
            _ => unusable(&format!("can't be read ({error})")),
        };
        // What is checked and run is one copy of one open file, so nothing can be swapped in.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file =
            File::options().read(true).custom_flags(flags).open(&path).map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if let Some(problem) = exposure(&metadata) {
            return Err(unusable(problem));
        }
        let mut bytes = Vec::with_capacity(metadata.len().min(MOST_BYTES) as usize);
        file.take(MOST_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
        match bytes.split_first_chunk() {
            Some((checksum, code)) if *checksum == self.checksum(code) => {
                // SAFETY: only this user could write it, and it is what `store` wrote under this name.
                unsafe { Component::deserialize(self.engine, code) }
                    .map_err(|_| unusable("is for another machine"))
            }
            _ => Err(unusable("is damaged")),
        }
    }

    pub fn store(&self, component: &Component) -> Result<(), String> {
        let path = self.path("bin");
        let store = || {
            let code = component.serialize().map_err(std::io::Error::other)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&self.checksum(&code)).and_then(|()| file.write_all(&code))?;
            crate::files::commit(file, &path)
        };
        store().map_err(|error| unwritable(&path, error))
    }

    /// Waits for any other process that builds. The lock also ends if this process is killed.
    pub fn lock(&self, patience: Duration) -> Result<BuildLock, String> {
        let (path, started) = (self.path("lock"), Instant::now());
        let file = (OpenOptions::new().append(true).create(true).mode(0o600).open(&path))
            .map_err(|error| unwritable(&path, error))?;
        // On a file system without locks, each process builds, which is only slower.
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if started.elapsed() > patience {
                return Err(format!(
                    "another process has held {} for {} s; end that process, or remove the file",
                    shown(&path),
                    patience.as_secs()
                ));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(BuildLock(file))
    }

    /// A new private folder to build in. Those that killed builds have left are removed.
    pub fn workspace(&self) -> std::io::Result<TempDir> {
        const PREFIX: &str = "python-build-";
        const ABANDONED: Duration = Duration::from_secs(24 * 60 * 60);
        for entry in self.folder.read_dir()?.flatten() {
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            let is_old = modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED));
            if is_old && entry.file_name().to_string_lossy().starts_with(PREFIX) {
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        let private = Permissions::from_mode(0o700);
        tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(&self.folder)
    }

    fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.name))
    }

    fn checksum(&self, code: &[u8]) -> [u8; 16] {
        let mut hash = Xxh3::new();
        hash.update(self.name.as_bytes());
        hash.update(code);
        hash.digest128().to_le_bytes()
    }
}

pub struct BuildLock(File);

impl Drop for BuildLock {
    /// Closing the file would not do, if a forked child has it open too.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn usual_folder() -> Option<PathBuf> {
    let set = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let caches = || {
        let chosen = set("XDG_CACHE_HOME").filter(|path| path.is_absolute());
        chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")))
    };
    std::path::absolute(set(VARIABLE).or_else(|| Some(caches()?.join("gradhook")))?).ok()
}

/// Why someone else could have changed it.
fn exposure(metadata: &Metadata) -> Option<&'static str> {
    // SAFETY: it takes nothing, and can't fail.
    if metadata.uid() != unsafe { libc::geteuid() } {
        Some("belongs to another user")
    } else if metadata.mode() & 0o022 != 0 {
        Some("can be written by other users")
    } else {
        None
    }
}

fn unwritable(path: &Path, error: std::io::Error) -> String {
    format!("{} can't be written ({error}); set {VARIABLE} to another folder", shown(path))
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
