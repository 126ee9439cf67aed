use std::process::ExitCode;

fn main() -> ExitCode {
    gradhook::cli::main(std::env::args_os()).into()
}
