//! From a file to compiled code.

use std::collections::VecDeque;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use sha2::{Digest, Sha256};
use wasmparser::{Parser, Payload};
use wasmtime::component::{Component, HasSelf, Linker};

use super::builtins::{builtin, builtin_names};
use super::python::{self, Script};
use super::session::Session;
use super::{engine, wit};
use crate::config::{Config, Source};
use crate::limits::{Limit, Limits, Peak, exceeded};
use crate::{Error, Result, hub, text};

pub(super) const WIT: &str = include_str!("../../../hooks-sdk/wit/hook.wit");
const PACKAGE: &str = "gradhook:hook/";
pub(super) const VERSION: &str = "1.0.0";
const REBUILD: &str = "build it with `cargo build --release --target wasm32-unknown-unknown`";
/// Ranks in one process compile a file once between them.
const CACHED_HOOKS: usize = 16;
/// Each takes memory and address space, and a usual hook compiles in a fraction of a second.
const MOST_COMPILER_THREADS: usize = 8;

/// A hook that is compiled and ready to start.
#[derive(Clone)]
pub struct HookFile {
    /// The built-in's name, the path, or the name on the Hub.
    pub origin: String,
    pub sha256: String,
    pub contents: Arc<[u8]>,
    /// In bytes.
    pub(super) longest_function: Peak,
    pub(super) compiled: wit::HookPre<Session>,
    /// For a hook in Python, where `compiled` is the runtime.
    pub(super) script: Option<Script>,
}

impl HookFile {
    pub fn load(config: &Config) -> Result<Self> {
        let _mode = crate::float_mode::standard();
        let origin = config.source.to_string();
        let refuse =
            |problem: String| Error::HookFile(format!("{}{problem}", config.cite_source()));
        let known = config.sha256.as_ref().and_then(|pin| config.contents.get(pin));
        let wasm = match &config.source {
            _ if let Some(contents) = known => contents.to_vec(),
            Source::Builtin(name) => builtin(name).map(Vec::from).ok_or_else(|| {
                let fix = text::suggest(name, builtin_names());
                refuse(format!(
                    "no built-in hook is called `{origin}`; {fix} (a file's name must end in .wasm or .py)"
                ))
            })?,
            Source::File(path) => read(path, config.limits.get(Limit::FileBytes))
                .map_err(|problem| refuse(format!("{origin} {problem}")))?,
            Source::Hub(name) => {
                let most_bytes = config.limits.get(Limit::FileBytes);
                hub::fetch(name, config.sha256.as_deref(), most_bytes as u64)
                    .and_then(|copy| read(&copy, most_bytes))
                    .map_err(|problem| refuse(format!("{origin} {problem}")))?
            }
        };
        let sha256 = format!("{:x}", Sha256::digest(&wasm));
        if let Some(pinned) = config.sha256.as_ref().filter(|&pinned| *pinned != sha256) {
            return Err(Error::HookFile(format!(
                "{}{origin} has the sha256 {sha256}, not {pinned}; get the pinned file, or if you trust this one, pin its digest",
                config.cite_pin()
            )));
        }
        if config.source.is_python() {
            return Self::python(config, &wasm, sha256)
                .map_err(|problem| refuse(format!("{origin} {problem}")));
        }
        let longest_function = longest_function(&wasm, &config.limits);
        if let Peak { used, allowed } = longest_function
            && used > allowed
        {
            return Err(refuse(format!(
                "{origin} has a function of {used} bytes, which is too long to compile: {}",
                exceeded(Limit::FunctionBytes, allowed)
            )));
        }
        let stack_bytes = config.limits.get(Limit::GuestStackBytes) as usize;
        let compiled = compile_once(&wasm, &sha256, stack_bytes)
            .map_err(|problem| refuse(format!("{origin} {problem}")))?;
        Ok(Self { origin, sha256, contents: wasm.into(), longest_function, compiled, script: None })
    }

    fn python(config: &Config, source: &[u8], sha256: String) -> Result<Self, String> {
        let origin = config.source.to_string();
        let script = Some(Script::decode(&origin, source)?);
        let engine = start_engine(config.limits.get(Limit::GuestStackBytes) as usize)?;
        let compiled = python::runtime(&engine)
            .map_err(|problem| format!("needs the runtime for Python hooks, but {problem}"))?;
        // None of the compiled code is the hook's.
        let longest_function = Peak { used: 0.0, allowed: config.limits.function_bytes(0) };
        Ok(Self { origin, sha256, contents: source.into(), longest_function, compiled, script })
    }
}

fn read(path: &Path, limit: f64) -> Result<Vec<u8>, String> {
    let mut wasm = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut wasm))
        .map_err(|error| {
        format!(
            "can't be read: {error}; check the path, which in a config is relative to that file"
        )
    })?;
    if wasm.len() as f64 > limit {
        return Err(format!("is too large: {}", exceeded(Limit::FileBytes, limit)));
    }
    Ok(wasm)
}

/// In all of a component's modules. It stops at any damage, which the compiler then reports.
fn longest_function(wasm: &[u8], limits: &Limits) -> Peak {
    let (mut longest, mut total) = (0, 0);
    for payload in Parser::new(0).parse_all(wasm).map_while(Result::ok) {
        if let Payload::CodeSectionEntry(body) = payload {
            longest = longest.max(body.range().len());
            total += body.range().len();
        }
    }
    Peak { used: longest as f64, allowed: limits.function_bytes(total) }
}

fn compile_once(
    wasm: &[u8],
    sha256: &str,
    stack_bytes: usize,
) -> Result<wit::HookPre<Session>, String> {
    type Entry = (String, usize, wit::HookPre<Session>);
    static CACHE: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());

    let engine = start_engine(stack_bytes)?;
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((.., compiled)) =
        cache.iter().find(|(digest, stack, _)| digest == sha256 && *stack == stack_bytes)
    {
        return Ok(compiled.clone());
    }
    let compiled = on_compiler_threads(|| compile(&engine, wasm))?;
    cache.push_front((sha256.into(), stack_bytes, compiled.clone()));
    cache.truncate(CACHED_HOOKS);
    Ok(compiled)
}

fn start_engine(stack_bytes: usize) -> Result<wasmtime::Engine, String> {
    engine::engine(stack_bytes)
        .map_err(|error| format!("can't run, as wasmtime won't start: {error:#}"))
}

pub(super) fn on_compiler_threads<T: Send>(
    compile: impl FnOnce() -> Result<T, String> + Send,
) -> Result<T, String> {
    // Rayon's global pool would hang in a forked process, and would outlast its use.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(cores.min(MOST_COMPILER_THREADS))
        .build()
        .map_err(|error| format!("can't be compiled: {error}"))?;
    let compile = std::panic::AssertUnwindSafe(|| pool.install(compile));
    std::panic::catch_unwind(compile).unwrap_or_else(|_| Err(damaged("the compiler gave up")))
}

fn compile(engine: &wasmtime::Engine, wasm: &[u8]) -> Result<wit::HookPre<Session>, String> {
    let component = if Parser::is_core_wasm(wasm) {
        Component::from_binary(engine, &wrap(wasm)?)
    } else if Parser::is_component(wasm) {
        Component::from_binary(engine, wasm)
    } else {
        return Err(format!(
            "is not a WebAssembly file; {REBUILD}, or if it is Python, end its name in .py"
        ));
    };
    let component = component.map_err(damaged)?;
    let mut linker = Linker::new(engine);
    wit::Hook::add_to_linker::<_, HasSelf<_>>(&mut linker, |session| session)
        .and_then(|()| linker.instantiate_pre(&component))
        .and_then(wit::HookPre::new)
        .map_err(misfit)
}

/// Makes a component of a core module. The module's own type section is replaced by the
/// host's, because the tools that decode that section abort on some damaged ones.
fn wrap(wasm: &[u8]) -> Result<Vec<u8>, String> {
    wasmparser::Validator::new().validate_all(wasm).map_err(damaged)?;
    let mut module = wasm_encoder::Module::new();
    let mut is_hook = false;
    for payload in Parser::new(0).parse_all(wasm) {
        let payload = payload.map_err(damaged)?;
        match &payload {
            Payload::CustomSection(section) if section.name() != "name" => continue,
            Payload::ImportSection(imports) => {
                for import in imports.clone().into_imports() {
                    let import = import.map_err(damaged)?;
                    check_import(import.module, import.name)?;
                }
            }
            Payload::ExportSection(exports) => {
                is_hook = exports
                    .clone()
                    .into_iter()
                    .flatten()
                    .any(|export| export.name.starts_with(PACKAGE));
            }
            _ => {}
        }
        if let Some((id, range)) = payload.as_section() {
            module.section(&wasm_encoder::RawSection { id, data: &wasm[range] });
        }
    }
    if !is_hook {
        return Err(
            "is WebAssembly, but not a hook; its crate must call `gradhook_sdk::hook!`".into()
        );
    }

    let mut module = module.finish();
    let mut resolve = wit_parser::Resolve::new();
    let package = resolve.push_str("hook.wit", WIT).map_err(misfit)?;
    let world = resolve.select_world(&[package], Some("hook")).map_err(misfit)?;
    wit_component::embed_component_metadata(
        &mut module,
        &resolve,
        world,
        wit_component::StringEncoding::UTF8,
    )
    .and_then(|()| {
        wit_component::ComponentEncoder::default().validate(true).module(&module)?.encode()
    })
    .map_err(misfit)
}

fn check_import(module: &str, name: &str) -> Result<(), String> {
    match module.strip_prefix(PACKAGE).and_then(|interface| interface.split_once('@')) {
        Some((_, VERSION)) => Ok(()),
        Some((_, version)) => Err(format!(
            "needs version {} of the hook interface, and this host has {VERSION}; upgrade gradhook",
            text::printable(version)
        )),
        None => Err(format!(
            "imports `{}`, and a hook may import only gradhook's interface; {REBUILD}",
            text::printable(&format!("{module}.{name}"))
        )),
    }
}

fn damaged(cause: impl std::fmt::Display) -> String {
    format!("is damaged ({}); copy or build it again", text::printable(&format!("{cause:#}")))
}

fn misfit(cause: impl std::fmt::Display) -> String {
    let cause = text::printable(&format!("{cause:#}"));
    format!(
        "doesn't fit version {VERSION} of the hook interface ({cause}); build it again with this gradhook's SDK"
    )
}
