//! Reads its option `program`, a list of bytes, as calls to the host. It uses the bare interface,
//! so it can make calls that the SDK can't.
#![cfg(target_family = "wasm")]

mod calls;
mod tape;
mod tensors;

use std::sync::Mutex;

use bindings::exports::gradhook::hook::policy::{self, Description, OptionError, OptionSpec};
use bindings::gradhook::hook as host;
use gradhook_sdk::bindings;
use host::types::{Setting, Value};
use tape::Tape;
use tensors::Tensors;

static TAPE: Mutex<Tape> = Mutex::new(Tape::new(Vec::new()));

struct RandomCalls;

bindings::export_policy!(RandomCalls with_types_in bindings);

impl policy::Guest for RandomCalls {
    fn describe() -> Description {
        let program =
            OptionSpec { name: "program".into(), kind: 4, default: None, help: String::new() };
        Description {
            name: "random-calls".into(),
            version: "1".into(),
            summary: String::new(),
            options: vec![program],
            trial_options: Vec::new(),
        }
    }

    fn configure(options: Vec<Setting>) -> Result<Vec<Setting>, OptionError> {
        if let [Setting { value: Value::Numbers(bytes), .. }] = &options[..] {
            *TAPE.lock().unwrap() = Tape::new(bytes.iter().map(|&byte| byte as u8).collect());
        }
        Ok(Vec::new())
    }

    fn begin_step() {}

    fn reduce(bucket: Vec<policy::Gradient>) {
        let mut tape = TAPE.lock().unwrap();
        let mut tensors = Tensors::new(&mut tape, &bucket);
        for _ in 0..tensors.tape.below(16) {
            tensors.call();
        }
        bucket.iter().for_each(|gradient| tensors.add_to(gradient.output));
    }
}
