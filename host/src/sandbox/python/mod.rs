//! Hooks in Python. One runtime, CPython as a component, runs any `.py` file in the usual sandbox.

mod build;
mod cache;
mod script;

use std::io::Write;
use std::sync::{Mutex, PoisonError};

use wasmtime::Engine;
use wasmtime::component::{Component, HasSelf, Linker};

use super::session::Session;
use super::wit;
use cache::RuntimeCache;
pub use script::Script;

#[allow(unused_qualifications, clippy::undocumented_unsafe_blocks)]
mod bindings {
    wasmtime::component::bindgen!({ path: "src/sandbox/python/script.wit", world: "python", imports: { default: trappable } });
}

/// The runtime, ready to start. It is built if the user's cache doesn't hold it.
pub fn runtime(engine: &Engine) -> Result<wit::HookPre<Session>, String> {
    static LOADED: Mutex<Vec<wit::HookPre<Session>>> = Mutex::new(Vec::new());

    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(runtime) = loaded.iter().find(|runtime| Engine::same(runtime.engine(), engine)) {
        return Ok(runtime.clone());
    }
    let component = cached_or_built(engine)?;
    let mut linker = Linker::new(engine);
    let runtime = wit::Hook::add_to_linker::<_, HasSelf<_>>(&mut linker, |session| session)
        .and_then(|()| {
            bindings::Python::add_to_linker::<_, HasSelf<_>>(&mut linker, |session| session)
        })
        .and_then(|()| linker.instantiate_pre(&component))
        .and_then(wit::HookPre::new)
        .map_err(|error| format!("it doesn't fit this host ({error:#})"))?;
    loaded.push(runtime.clone());
    Ok(runtime)
}

fn cached_or_built(engine: &Engine) -> Result<Component, String> {
    let cache = RuntimeCache::open(engine, build::version())?;
    if let Ok(component) = cache.load() {
        return Ok(component);
    }
    let _lock = cache.lock(build::PATIENCE)?;
    // Another process may have built it meanwhile.
    let reason = match cache.load() {
        Ok(component) => return Ok(component),
        Err(reason) => reason,
    };
    let builder = build::Builder::find().map_err(|problem| format!("{reason}, and {problem}"))?;
    // No job, and so no logger, exists yet.
    let _ = writeln!(
        std::io::stderr(),
        "gradhook: building the runtime for Python hooks, since {reason}. This is done once, and may take a minute."
    );
    let wasm = builder.build(&cache)?;
    let component = super::load::on_compiler_threads(|| {
        Component::from_binary(engine, &wasm).map_err(|error| format!("{error:#}"))
    })
    .map_err(|problem| format!("what componentize-py made won't compile: {problem}"))?;
    cache.store(&component)?;
    Ok(component)
}
