//! The `gradhook` command. It is in the library so that the Python package can ship it too.

mod arguments;
mod check;
mod checkpoints;
mod compare;
mod curve;
mod digits;
mod doctor;
mod flat;
mod gauge;
mod inspect;
mod mirror;
mod new;
mod output;
mod quality;
mod ranks;
mod replay;
mod run;
mod stored;
mod workload;

use std::ffi::OsString;

use clap::Parser;

use crate::Error;
use arguments::{CommandLine, Subcommand};

const SUCCESS: u8 = 0;
const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;

/// Runs the command with these arguments, the program's name first, and returns its exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let _mode = crate::float_mode::standard();
    spare_address_space();
    let arguments: Vec<OsString> = arguments.into_iter().collect();
    let CommandLine { command, json } = match CommandLine::try_parse_from(&arguments) {
        Ok(arguments) => arguments,
        Err(error) => {
            // Nothing more can be done if the terminal is gone.
            let _ = error.print();
            if error.use_stderr() && arguments.iter().any(|argument| argument == "--json") {
                output::print_error_as_json(&error.render().to_string());
            }
            return if error.use_stderr() { BAD_INPUT } else { SUCCESS };
        }
    };
    match execute(command, json) {
        Ok(status) => status,
        Err(error) => {
            let message = format!("{error:#}");
            output::tell("error", &message);
            if json {
                output::print_error_as_json(&message);
            }
            match error.downcast_ref() {
                Some(
                    Error::Config(_) | Error::HookFile(_) | Error::Usage(_) | Error::Checkpoint(_),
                ) => BAD_INPUT,
                _ => FAILED,
            }
        }
    }
}

fn execute(command: Subcommand, json: bool) -> anyhow::Result<u8> {
    // Found later, a mistyped level would be blamed on the hook.
    crate::backend::cpu::Level::best()?;
    let status = |succeeded| if succeeded { SUCCESS } else { FAILED };
    match command {
        Subcommand::Run(arguments) => run::run(&arguments, json).map(status),
        Subcommand::Compare(arguments) => compare::compare(&arguments, json).map(status),
        Subcommand::Check(arguments) => check::check(&arguments, json),
        Subcommand::Quality(arguments) => quality::quality(&arguments, json),
        Subcommand::Inspect { hook } => inspect::inspect(hook.as_deref(), json).map(|()| SUCCESS),
        Subcommand::New { path, python: true } => new::new_python(&path, json).map(|()| SUCCESS),
        Subcommand::New { path, python: false } => new::new(&path, json).map(|()| SUCCESS),
        Subcommand::Doctor => doctor::doctor(json).map(|()| SUCCESS),
    }
}

/// glibc reserves 64 MiB for each thread's heap, so on many cores those alone would pass a
/// `ulimit -v`. Under one, threads share a few heaps.
fn spare_address_space() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        const HEAPS: i32 = 8;
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the first call writes only `limit`, and the second takes plain numbers.
        unsafe {
            libc::getrlimit(libc::RLIMIT_AS, &mut limit);
            if limit.rlim_cur != libc::RLIM_INFINITY {
                libc::mallopt(libc::M_ARENA_MAX, HEAPS);
            }
        }
    }
}
