//! A hook's source, and the calls by which the runtime gets it and reports on it.

use std::sync::Arc;

use super::bindings::gradhook::python::script;
use crate::sandbox::session::Session;
use crate::text::printable;
use crate::{Error, Result};

/// Of a longer traceback, the innermost are shown.
const MOST_FRAMES: usize = 20;

#[derive(Clone)]
pub struct Script {
    origin: String,
    source: Arc<str>,
    /// The error of a tensor call that has returned all the same.
    rejection: Option<Error>,
    pub skips_begin_step: bool,
}

impl Script {
    pub fn decode(origin: &str, bytes: &[u8]) -> Result<Self, String> {
        // A byte-order mark decides, since PowerShell's `>` writes UTF-16.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed || text.contains('\0') {
            return Err("is not UTF-8 text; save it as UTF-8".into());
        }
        let source = text.replace("\r\n", "\n").replace('\r', "\n").into();
        Ok(Self { origin: origin.into(), source, rejection: None, skips_begin_step: false })
    }

    /// The runtime is part of a Python hook's identity.
    pub fn full_version(own: &str) -> String {
        format!("{own}+python.{}", super::build::version())
    }

    /// Each line is made printable on its own, so a hook can't write one that isn't indented.
    fn traceback(&self, frames: &[(u32, String)]) -> String {
        if frames.is_empty() {
            return String::new();
        }
        let runs = Vec::from_iter(frames.chunk_by(|a, b| a == b));
        let (omitted, shown) = runs.split_at(runs.len().saturating_sub(MOST_FRAMES));
        let mut text = String::from("\nTraceback (most recent call last):\n");
        if !omitted.is_empty() {
            text += "  ...\n";
        }
        for run in shown {
            let (line, function) = &run[0];
            text +=
                &format!("  File \"{}\", line {line}, in {}\n", self.origin, printable(function));
            let code = line.checked_sub(1).and_then(|line| self.source.lines().nth(line as usize));
            text.extend(code.map(|code| format!("    {}\n", printable(code.trim()))));
            if run.len() > 1 {
                text += &format!("  [the same, {} times in all]\n", run.len());
            }
        }
        text.trim_end().into()
    }
}

impl Session {
    /// A trap would take Python's stack with it, so the first rejected call returns a placeholder.
    pub fn defer_in_python<T: Default>(&mut self, outcome: Result<T>) -> Result<T> {
        match (&mut self.script, outcome) {
            (Some(script), Err(error @ Error::Hook(_))) => {
                script.rejection = Some(error);
                Ok(T::default())
            }
            (_, outcome) => outcome,
        }
    }

    /// Fails from the first rejected call on, so that a hook can't carry on past one.
    pub fn check_rejection(&self) -> Result<()> {
        self.script.as_ref().and_then(|script| script.rejection.clone()).map_or(Ok(()), Err)
    }

    fn script(&self) -> wasmtime::Result<&Script> {
        Ok(self.script.as_ref().ok_or_else(|| Error::Hook("it is not a Python hook".into()))?)
    }
}

impl script::Host for Session {
    fn source(&mut self) -> wasmtime::Result<String> {
        Ok(self.script()?.source.to_string())
    }

    fn skip_begin_step(&mut self) -> wasmtime::Result<()> {
        self.script.iter_mut().for_each(|script| script.skips_begin_step = true);
        Ok(())
    }

    fn was_rejected(&mut self) -> wasmtime::Result<bool> {
        Ok(self.script()?.rejection.is_some())
    }

    fn crash(&mut self, frames: Vec<(u32, String)>, message: String) -> wasmtime::Result<()> {
        let script = self.script()?;
        let error = script.rejection.clone().unwrap_or_else(|| Error::Hook(printable(&message)));
        Err(error.reworded(|cause| format!("{cause}{}", script.traceback(&frames))).into())
    }
}
