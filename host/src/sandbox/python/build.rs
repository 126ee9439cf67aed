//! Has componentize-py join CPython and the SDK. No hook's source takes part.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, io};

use sha2::{Digest, Sha256};

use super::cache::RuntimeCache;
use crate::interpreter;
use crate::sandbox::load::{VERSION, WIT};
use crate::text::printable;

/// It fixes CPython's version, and so how a hook behaves. pyproject.toml names it too.
const COMPONENTIZE_PY: &str = "0.25.1";
/// A build takes about 20 s of one core.
pub const PATIENCE: Duration = Duration::from_secs(15 * 60);
const SCRIPT_WIT: &str = include_str!("script.wit");

macro_rules! sdk_files {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../../../python/gradhook_sdk/", $name)))),*]
    };
}

const SDK: &[(&str, &str)] = &sdk_files![
    "__init__.py",
    "_arguments.py",
    "_bucket.py",
    "_collectives.py",
    "_context.py",
    "_dtype.py",
    "_environment.py",
    "_hook.py",
    "_host.py",
    "_opcodes.py",
    "_options.py",
    "_random.py",
    "_rows.py",
    "_runtime.py",
    "_slicing.py",
    "_state.py",
    "_tensor.py",
];

/// A digest of what the runtime is made from. Its own bytes differ from build to build.
pub fn version() -> &'static str {
    static DIGEST: LazyLock<String> = LazyLock::new(|| {
        let sources = SDK.iter().map(|&(_, source)| source);
        let parts = sources.chain([COMPONENTIZE_PY, WIT, SCRIPT_WIT]);
        format!("{:x}", parts.fold(Sha256::new(), Sha256::chain_update).finalize())[..12].into()
    });
    &DIGEST
}

/// Proof that the right componentize-py is installed.
pub struct Builder(());

impl Builder {
    pub fn find() -> Result<Self, String> {
        let wanted = format!("componentize-py {COMPONENTIZE_PY}");
        let output = componentize_py().arg("--version").output();
        let found = match output.ok().filter(|output| output.status.success()) {
            Some(output) => printable(String::from_utf8_lossy(&output.stdout).trim()),
            None => "none".into(),
        };
        if found == wanted {
            return Ok(Self(()));
        }
        Err(format!(
            "building it takes {wanted} (found: {found}); run `pip install componentize-py=={COMPONENTIZE_PY}`"
        ))
    }

    pub fn build(self, cache: &RuntimeCache) -> Result<Vec<u8>, String> {
        let build = || {
            let folder = cache.workspace()?;
            let folder = folder.path();
            write_sources(folder)?;
            let log = File::create(folder.join("log"))?;
            let mut command = componentize_py();
            command
                .current_dir(folder)
                // It would take modules and settings from every installed package.
                .env("VIRTUAL_ENV", folder.join("empty"))
                .args(["-d", "hook.wit", "-d", "script.wit", "-d", "runtime.wit"])
                .args(["-w", "gradhook:runtime/runtime", "componentize", "--stub-wasi"])
                .args(["-p", "modules", "-o", "runtime.wasm", "gradhook_sdk._runtime"])
                .stdout(log.try_clone()?)
                .stderr(log);
            let status = finish(command)?;
            if !status.success() {
                let log = printable(String::from_utf8_lossy(&fs::read(folder.join("log"))?).trim());
                return Err(io::Error::other(format!(
                    "componentize-py ended with {status}: {log}"
                )));
            }
            fs::read(folder.join("runtime.wasm"))
        };
        build().map_err(|error| format!("it can't be built in the cache: {error}"))
    }
}

fn componentize_py() -> Command {
    let mut command = match interpreter::path() {
        Some(python) => {
            interpreter::running(python, "import componentize_py; componentize_py.script()")
        }
        None => Command::new("componentize-py"),
    };
    // A relative `PYTHONPATH` must not lead into the user's folder.
    command.current_dir("/").stdin(Stdio::null());
    command
}

fn write_sources(folder: &Path) -> io::Result<()> {
    let sdk = folder.join("modules/gradhook_sdk");
    fs::create_dir_all(&sdk)?;
    fs::create_dir_all(folder.join("empty/lib/python3/site-packages"))?;
    SDK.iter().try_for_each(|(name, source)| fs::write(sdk.join(name), source))?;
    fs::write(folder.join("hook.wit"), WIT)?;
    fs::write(folder.join("script.wit"), SCRIPT_WIT)?;
    let world = format!("include gradhook:hook/hook@{VERSION}; import gradhook:python/script;");
    fs::write(
        folder.join("runtime.wit"),
        format!("package gradhook:runtime; world runtime {{ {world} }}"),
    )
}

fn finish(mut command: Command) -> io::Result<std::process::ExitStatus> {
    let (mut child, started) = (command.spawn()?, Instant::now());
    while started.elapsed() < PATIENCE {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    child.kill().and_then(|()| child.wait())?;
    Err(io::Error::other(format!("componentize-py took over {} s", PATIENCE.as_secs())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_of_the_sdk_is_embedded() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("python/gradhook_sdk");
        let names = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let mut names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
        names.retain(|name| name.ends_with(".py"));
        names.sort();
        assert_eq!(names, Vec::from_iter(SDK.iter().map(|&(name, _)| name)));
    }
}
