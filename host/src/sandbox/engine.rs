//! The process's wasmtime engines, and the clocks that let them interrupt a guest.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use wasmtime::{Config, Engine, WasmBacktraceDetails};

pub const TICK: Duration = Duration::from_millis(20);
/// Address space for a guest's memory, which moves when it outgrows that. wasmtime's default is
/// over 4 GiB, which `ulimit -v` may forbid. A hook in Rust starts with 1.1 MB.
const RESERVED_BYTES: u64 = 4 << 20;
/// Added at each move, so that a guest reaches its default limit in a few.
const GROWTH_BYTES: u64 = 64 << 20;
/// Every access is checked, so this only guards against a bug in the compiler.
const GUARD_BYTES: u64 = 64 << 10;

struct Engines {
    /// The stack limit is fixed per engine.
    by_stack: Vec<(usize, Engine)>,
    /// A forked child inherits the engines, but not their clocks' threads.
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
        engines.by_stack.iter().try_for_each(|(_, engine)| start_clock(engine.clone()))?;
        engines.clock_process = Some(std::process::id());
    }
    if let Some((_, engine)) = engines.by_stack.iter().find(|(stack, _)| *stack == stack_bytes) {
        return Ok(engine.clone());
    }
    let mut config = Config::new();
    config
        .epoch_interruption(true)
        // Signal handlers belong to the user's process, where any library may replace them.
        .signals_based_traps(false)
        .memory_reservation(RESERVED_BYTES)
        .memory_reservation_for_growth(GROWTH_BYTES)
        .memory_guard_size(GUARD_BYTES)
        .max_wasm_stack(stack_bytes)
        .async_stack_size(stack_bytes)
        .wasm_backtrace_details(WasmBacktraceDetails::Disable)
        // A hook must decide alike on all ranks, whatever their processors.
        .cranelift_nan_canonicalization(true)
        .relaxed_simd_deterministic(true);
    let engine = Engine::new(&config)?;
    start_clock(engine.clone())?;
    engines.by_stack.push((stack_bytes, engine.clone()));
    Ok(engine)
}

/// The thread takes no lock, which would stay taken in a child that is forked during a tick.
fn start_clock(engine: Engine) -> std::io::Result<()> {
    let tick = move || {
        loop {
            std::thread::sleep(TICK);
            engine.increment_epoch();
        }
    };
    std::thread::Builder::new().name("gradhook-clock".into()).spawn(tick).map(drop)
}
