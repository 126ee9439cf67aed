//! Compiles generated kernels with NVRTC, each once in a process, and decides when to stop.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::driver::{Context, Function};
use super::generate::{KernelKey, MOST_OPERANDS, MOST_STATEMENTS, Needed, render};
use super::nvrtc::Nvrtc;
use crate::{Error, Result, text};

const CHOICE: &str = "GRADHOOK_KERNELS";
/// Distinct kernels for one hook. The built-ins need a few dozen at most, so a hook that passes
/// this keeps changing its formulas, and compiling them would cost more than it saves.
const MOST_KERNELS: usize = 256;
/// In all of those together, since a long kernel takes as long to compile as many short ones.
const MOST_STATEMENTS_IN_ALL: usize = 4096;

/// A key's name and cubin, and that cubin on each GPU that has loaded it.
#[derive(Default)]
struct Cached {
    compiled: OnceLock<Result<(CString, Vec<u8>)>>,
    loaded: Mutex<HashMap<Context, Function>>,
}

pub struct Compiler {
    context: Context,
    nvrtc: Option<&'static Nvrtc>,
    /// The user has ruled the interpreter out.
    insists: bool,
    /// Until the next hook.
    has_given_up: bool,
    hooks_kernels: HashMap<KernelKey, Function, Xxh3DefaultBuilder>,
    hooks_statements: usize,
    warning: Option<String>,
}

impl Compiler {
    pub fn new(context: Context) -> Result<Self> {
        let choice = std::env::var_os(CHOICE).unwrap_or_default();
        let find = || Nvrtc::find(context.capability());
        let (nvrtc, warning) = match &*choice.to_string_lossy() {
            "" => find()
                .map_or_else(|cause| (None, Some(slower(&cause))), |found| (Some(found), None)),
            "generated" => (Some(find().map_err(|cause| refusal(&cause))?), None),
            "interpreted" => (None, None),
            other => {
                return Err(Error::Usage(format!(
                    "{CHOICE} is `{}`; set it to `generated` or `interpreted`, or unset it",
                    text::printable(other)
                )));
            }
        };
        let (insists, hooks_kernels) = (choice == "generated", HashMap::default());
        Ok(Self {
            context,
            nvrtc,
            insists,
            has_given_up: false,
            hooks_kernels,
            hooks_statements: 0,
            warning,
        })
    }

    pub fn is_on(&self) -> bool {
        self.nvrtc.is_some() && !self.has_given_up
    }

    pub fn give_up(&mut self, cause: &str) {
        if self.is_on() {
            (self.has_given_up, self.warning) = (true, Some(slower(cause)));
        }
    }

    pub fn forget_hook(&mut self) {
        self.has_given_up = false;
        self.hooks_kernels.clear();
        self.hooks_statements = 0;
    }

    pub fn take_warning(&mut self) -> Option<String> {
        self.warning.take()
    }

    /// None if the plan must be interpreted. Ranks should all change to that at the same plan, so
    /// one that isn't agreed on gets more room.
    pub fn functions(
        &mut self,
        Needed { keys, lacks_large_ones }: Needed,
        is_agreed_on: bool,
    ) -> Result<Option<Vec<Function>>> {
        let Some(nvrtc) = self.nvrtc.filter(|_| self.is_on()) else { return Ok(Some(Vec::new())) };
        if lacks_large_ones {
            let cause = format!(
                "a run of the hook's ops is too long for one kernel, which has at most {MOST_STATEMENTS} statements and {MOST_OPERANDS} operands; use shorter formulas in it"
            );
            if self.insists {
                return Err(refusal(&cause));
            }
            self.warning = Some(format!("some {}", slower(&cause)));
        }
        let new: Vec<&KernelKey> =
            keys.iter().filter(|key| !self.hooks_kernels.contains_key(key)).collect();
        let statements =
            self.hooks_statements + new.iter().map(|key| key.statements.len()).sum::<usize>();
        let room = if is_agreed_on { 1 } else { 2 };
        let cause = if self.hooks_kernels.len() + new.len() > room * MOST_KERNELS {
            format!(
                "the hook has needed over {MOST_KERNELS} different kernels; use fewer different formulas in it"
            )
        } else if statements > room * MOST_STATEMENTS_IN_ALL {
            format!(
                "the hook's kernels have needed over {MOST_STATEMENTS_IN_ALL} statements in all; use fewer or shorter formulas in it"
            )
        } else {
            match self.load(nvrtc, &new) {
                Ok(()) => {
                    self.hooks_statements = statements;
                    return Ok(Some(keys.iter().map(|key| self.hooks_kernels[key]).collect()));
                }
                Err(Error::Device(cause)) => cause,
                Err(error) => return Err(error),
            }
        };
        if self.insists {
            return Err(refusal(&cause));
        }
        self.give_up(&cause);
        Ok(None)
    }

    fn load(&mut self, nvrtc: &Nvrtc, keys: &[&KernelKey]) -> Result<()> {
        let (context, capability) = (self.context, self.context.capability());
        let compile = |key: &KernelKey| {
            let (name, source) = render(key);
            Ok((name, nvrtc.compile(&source, capability)?))
        };
        let entries: Vec<_> = keys.iter().map(|&key| (key, cached(key, capability))).collect();
        if !entries.is_empty() {
            entries.par_iter().for_each(|(key, cached)| {
                cached.compiled.get_or_init(|| compile(key));
            });
        }
        // Not on the pool's threads, whose calls to the driver could invalidate a trainer's capture.
        for (key, cached) in entries {
            let compiled = cached.compiled.get_or_init(|| compile(key));
            let (name, cubin) = compiled.as_ref().map_err(Error::clone)?;
            let mut loaded = cached.loaded.lock().unwrap_or_else(PoisonError::into_inner);
            let function = match loaded.get(&context) {
                Some(&function) => function,
                None => context.load(cubin)?.function(name)?,
            };
            loaded.insert(context, function);
            self.hooks_kernels.insert(key.clone(), function);
        }
        Ok(())
    }
}

fn cached(key: &KernelKey, capability: [i32; 2]) -> Arc<Cached> {
    type Cache = HashMap<(KernelKey, [i32; 2]), Arc<Cached>>;
    static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    cache.entry((key.clone(), capability)).or_default().clone()
}

fn slower(cause: &str) -> String {
    format!("GPU kernels are interpreted, which is slower, because {cause}")
}

fn refusal(cause: &str) -> Error {
    Error::Usage(format!("{CHOICE} asks for generated kernels, but {cause}"))
}
