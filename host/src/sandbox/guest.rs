//! A running hook.

use std::collections::BTreeMap;

use wasmtime::{Store, Trap, UpdateDeadline, WasmBacktrace};

use super::description::to_wit;
use super::engine::TICK;
use super::python::Script;
use super::session::{Clock, LentContext, Open, Session};
use super::wit::{self, policy, types};
use super::{Claims, Description, HookFile, Host, Provenance, Recording, options};
use crate::job::context::HookContext;
use crate::limits::{Limit, Peak, Usage, exceeded};
use crate::plan::Gradient;
use crate::{Config, Error, Result, Value, text};

/// The most that one call may make the host copy out of the guest.
const CALL_BYTES: usize = 16 << 20;
/// Stack for the host's side of a call, which may run a whole plan, on top of the guest's.
const HOST_STACK_BYTES: usize = 1 << 20;
/// A function checks the stack only once it has its frame, so there must be room for one more. It
/// takes two bytes of code to make a value, which spills to at most 16.
const FRAME_BYTES_PER_CODE_BYTE: usize = 8;
/// For the host to raise a trap from there.
const TRAP_STACK_BYTES: usize = 256 << 10;
/// Python's system calls are stubs that trap.
const PYTHON_TRAP: &str = "Python stopped at `unreachable`: the hook aborted, or asked for something that the sandbox lacks, such as a file, a clock or a thread";

pub struct Guest {
    store: Store<Session>,
    exports: wit::Hook,
    pub description: Description,
    /// The options that the config sets.
    pub options: BTreeMap<String, Value>,
    pub claims: Claims,
}

impl Guest {
    /// Starts the hook and gives it its options.
    pub fn start(file: &HookFile, config: &Config, mut context: HookContext) -> Result<Self> {
        let broken = |error: Error| {
            Error::HookFile(format!(
                "{}{} fails as it starts: {error}",
                config.cite_source(),
                file.origin
            ))
        };
        let mut store = Store::new(
            file.compiled.engine(),
            Session::new(&context, file.origin.clone(), config.limits.clone()),
        );
        let largest_file = config.limits.get(Limit::FileBytes);
        store.data_mut().usage.note(Limit::FileBytes, file.contents.len() as f64, largest_file);
        let Peak { used, allowed } = file.longest_function;
        store.data_mut().usage.note(Limit::FunctionBytes, used, allowed);
        store.data_mut().largest_frame = FRAME_BYTES_PER_CODE_BYTE * used as usize;
        store.data_mut().script = file.script.clone();
        store.limiter(|session| session);
        store.set_hostcall_fuel(CALL_BYTES);
        store.epoch_deadline_callback(|mut store| {
            let session = store.data_mut();
            session.clock.ticks += 1;
            // Ticks pass during reads, and the clock runs while the process is suspended, so
            // the guest has used no more than the smaller of the two.
            let seconds = session.clock.seconds().min((TICK * session.clock.ticks).as_secs_f64());
            session.meter().reach(Limit::GuestSeconds, seconds)?;
            Ok(UpdateDeadline::Continue(1))
        });

        let exports = enter(&mut store, &mut context, |store| file.compiled.instantiate(store))
            .map_err(broken)?;
        let policy = exports.gradhook_hook_policy();
        let mut description = enter(&mut store, &mut context, |store| policy.call_describe(store))
            .and_then(Description::new)
            .map_err(broken)?;
        if file.script.is_some() {
            description.version = Script::full_version(&description.version);
        }
        store.data_mut().name = description.name.clone();

        let options = options::fit(config, &description)?;
        let setting = |(name, value): (&String, &Value)| types::Setting {
            name: name.clone(),
            value: to_wit(value.clone()),
        };
        let settings: Vec<_> = options.iter().map(setting).collect();
        let claims =
            enter(&mut store, &mut context, |store| policy.call_configure(store, &settings))
                .map_err(broken)?
                .map_err(|error| {
                    options::refusal(config, &error.name, &error.message, options.get(&error.name))
                })?;
        let description = Description { provenance: Provenance::new(&claims), ..description };
        Ok(Self { store, exports, description, options, claims: Claims::new(claims) })
    }

    pub fn usage(&self) -> &Usage {
        &self.store.data().usage
    }

    pub fn reads_values(&self) -> bool {
        self.store.data().reads_values
    }

    pub fn begin_step(
        &mut self,
        context: HookContext,
        recording: Recording,
        host: &mut dyn Host,
    ) -> Result<Recording> {
        self.store.data_mut().handles.revoke_all();
        if self.store.data().script.as_ref().is_some_and(|script| script.skips_begin_step) {
            return Ok(recording);
        }
        self.record(context, recording, host, |policy, store| policy.call_begin_step(store))
    }

    /// `gradients` go with their indices in the model.
    pub fn reduce(
        &mut self,
        context: HookContext,
        recording: Recording,
        host: &mut dyn Host,
        gradients: &[(usize, Gradient)],
    ) -> Result<Recording> {
        let handles = &mut self.store.data_mut().handles;
        handles.revoke_all();
        let lend = |(index, gradient): &(usize, Gradient)| policy::Gradient {
            parameter: context.visible().partition_point(|earlier| earlier < index) as u32,
            input: handles.issue(gradient.input.clone()),
            output: handles.issue(gradient.output.clone()),
        };
        let bucket: Vec<_> = gradients.iter().map(lend).collect();
        self.record(context, recording, host, |policy, store| policy.call_reduce(store, &bucket))
    }

    fn record(
        &mut self,
        mut context: HookContext,
        recording: Recording,
        host: &mut dyn Host,
        call: impl FnOnce(&policy::Guest, &mut Store<Session>) -> wasmtime::Result<()>,
    ) -> Result<Recording> {
        // SAFETY: it is taken back below. After a panic, the next call replaces it unused.
        self.store.data_mut().open = Some(unsafe { Open::new(recording, host) });
        let outcome = enter(&mut self.store, &mut context, |store| {
            call(self.exports.gradhook_hook_policy(), store)
        });
        let Session { open, clock, usage, .. } = self.store.data_mut();
        let Some(Open { mut recording, .. }) = open.take() else {
            unreachable!("only this function opens a bucket")
        };
        *context.guest_seconds += clock.seconds();
        recording.recorder.meter.observe(Limit::GuestSeconds, clock.seconds());
        usage.absorb(&recording.recorder.meter);
        outcome.map(|()| recording)
    }
}

/// Calls into the guest, on a stack that is known to be large enough.
fn enter<T>(
    store: &mut Store<Session>,
    context: &mut HookContext,
    call: impl FnOnce(&mut Store<Session>) -> wasmtime::Result<T>,
) -> Result<T> {
    let _mode = crate::float_mode::standard();
    let stack_limit = store.data().limits.get(Limit::GuestStackBytes);
    let spare = HOST_STACK_BYTES.max(store.data().largest_frame + TRAP_STACK_BYTES);
    let needed = stack_limit as usize + spare;
    store.data_mut().clock = Clock::start();
    store.set_epoch_deadline(1);
    // SAFETY: it is taken back below. After a panic, the next call replaces it unused.
    store.data_mut().context = unsafe { LentContext::new(context) };
    let outcome = stacker::maybe_grow(needed, needed, || call(store));
    store.data_mut().context = LentContext::default();
    let outcome = outcome.and_then(|value| Ok(store.data().check_rejection().map(|()| value)?));
    let is_python = store.data().script.is_some();

    outcome.map_err(|error| {
        let cause = match (error.downcast_ref::<Error>(), error.downcast_ref::<Trap>()) {
            (Some(cause), _) => cause.clone(),
            (_, Some(Trap::StackOverflow)) => exceeded(Limit::GuestStackBytes, stack_limit),
            (_, Some(Trap::UnreachableCodeReached)) if is_python => Error::Hook(PYTHON_TRAP.into()),
            _ => Error::Hook(text::printable(&error.root_cause().to_string())),
        };
        // In Python the functions are the interpreter's, and the runtime gives a traceback.
        match error.downcast_ref::<WasmBacktrace>().filter(|_| !is_python).and_then(culprit) {
            Some(function) => cause.reworded(|cause| format!("{cause} (in {function})")),
            None => cause,
        }
    })
}

/// The innermost function that is the hook's own.
fn culprit(backtrace: &WasmBacktrace) -> Option<String> {
    const LIBRARIES: [&str; 7] =
        ["gradhook_sdk", "wit_bindgen", "wit_component", "core", "std", "alloc", "dlmalloc"];
    let is_own = |name: &String| {
        let first_crate =
            name.trim_start_matches(['<', '&']).split("::").next().unwrap_or_default();
        name.contains("::") && !first_crate.starts_with('_') && !LIBRARIES.contains(&first_crate)
    };
    let names = backtrace.frames().iter().filter_map(|frame| frame.func_name());
    let names: Vec<_> = names.map(|name| format!("{:#}", rustc_demangle::demangle(name))).collect();
    // C has no paths, and its generated bindings have a prefix.
    let is_own_in_c = |name: &String| {
        !name.contains(':') && !name.starts_with('_') && !name.starts_with("gradhook_hook_")
    };
    let is_rust = names.iter().any(|name| name.contains("::"));
    let own = names.iter().find(|name| if is_rust { is_own(name) } else { is_own_in_c(name) });
    own.map(|name| text::printable(name))
}
