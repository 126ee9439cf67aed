//! Loads hooks, and runs them in wasmtime, where their calls are recorded as a plan.

mod builtins;
mod decode;
mod description;
mod engine;
mod guest;
mod imports;
mod load;
mod options;
mod provenance;
mod python;
mod recording;
mod session;

pub use builtins::builtin_names;
pub use description::{Claims, Description};
pub use guest::Guest;
pub use load::HookFile;
pub use provenance::Provenance;
pub use recording::{Effects, Host, Recording};

#[allow(unused_qualifications, clippy::undocumented_unsafe_blocks)]
mod wit {
    wasmtime::component::bindgen!({ path: "../hooks-sdk/wit", world: "hook", imports: { default: trappable } });

    pub use self::gradhook::hook::{collectives, context, ops, tensors, types};
    pub use exports::gradhook::hook::policy;
}
