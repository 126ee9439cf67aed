//! The process's wasmtime engines, and the clock that lets them interrupt a guest.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use wasmtime::{Config, Engine, WasmBacktraceDetails};

pub const TICK: Duration = Duration::from_millis(20);

struct Engines {
    /// The stack limit is fixed per engine.
    by_stack: Vec<(usize, Engine)>,
    /// A forked child inherits the engines, but not the clock's thread.
    clock_process: Option<u32>,
}

fn engines() -> MutexGuard<'static, Engines> {
    static ENGINES: Mutex<Engines> =
        Mutex::new(Engines { by_stack: Vec::new(), clock_process: None });
    ENGINES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn engine(stack_bytes: usize) -> wasmtime::Result<Engine> {
    let mut engines = engines();
    if engines.clock_process != Some(std::process::id()) {
        std::thread::Builder::new().name("gradhook-clock".into()).spawn(tick)?;
        engines.clock_process = Some(std::process::id());
    }
    if let Some((_, engine)) = engines.by_stack.iter().find(|(stack, _)| *stack == stack_bytes) {
        return Ok(engine.clone());
    }
    let mut config = Config::new();
    config
        .epoch_interruption(true)
        .max_wasm_stack(stack_bytes)
        .async_stack_size(stack_bytes)
        .wasm_backtrace_details(WasmBacktraceDetails::Disable)
        // A hook must decide alike on all ranks, whatever their processors.
        .cranelift_nan_canonicalization(true)
        .relaxed_simd_deterministic(true);
    let engine = Engine::new(&config)?;
    engines.by_stack.push((stack_bytes, engine.clone()));
    Ok(engine)
}

fn tick() {
    loop {
        std::thread::sleep(TICK);
        engines().by_stack.iter().for_each(|(_, engine)| engine.increment_epoch());
    }
}
