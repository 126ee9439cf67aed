//! NVRTC, NVIDIA's compiler as a library, found at run time.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr::null;
use std::sync::{Mutex, PoisonError};

use libloading::Library;

use super::driver::driver_version;
use crate::{Error, Result, nvidia};

/// The CUDA majors that have been tried. A newer driver brings its own major into the search.
const OLDEST_MAJOR: i32 = 12;
const NEWEST_MAJOR: i32 = 13;
/// Turing. CUDA 13 compiles for nothing older.
const OLDEST_CAPABILITY_OF_13: [i32; 2] = [7, 5];
/// Without contraction, arithmetic rounds as it does on the CPU.
const OPTIONS: [&CStr; 3] =
    [c"--std=c++17", c"--fmad=false", c"--device-as-default-execution-space"];

/// An integer, since each new NVRTC may add result codes.
type Code = c_int;
const SUCCESS: Code = 0;
/// An `nvrtcProgram`.
type Handle = usize;
type Texts = *const *const c_char;

/// The two functions that give one of a program's outputs.
#[derive(Clone, Copy)]
struct Output {
    size: unsafe extern "C" fn(Handle, *mut usize) -> Code,
    bytes: unsafe extern "C" fn(Handle, *mut u8) -> Code,
}

pub struct Nvrtc {
    version: [i32; 2],
    /// Such as 90 for sm_90.
    architectures: Vec<c_int>,
    create: unsafe extern "C" fn(
        *mut Handle,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> Code,
    compile: unsafe extern "C" fn(Handle, c_int, Texts) -> Code,
    destroy: unsafe extern "C" fn(*mut Handle) -> Code,
    error_string: unsafe extern "C" fn(Code) -> *const c_char,
    log: Output,
    cubin: Output,
}

impl Nvrtc {
    /// An NVRTC that compiles for such a GPU, and whose cubins the driver loads. The error is one
    /// sentence that says what to install.
    pub fn find(capability: [i32; 2]) -> Result<&'static Self, String> {
        type Outcome = Result<&'static Nvrtc, String>;
        static FOUND: Mutex<BTreeMap<[i32; 2], Outcome>> = Mutex::new(BTreeMap::new());
        let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
        found.entry(capability).or_insert_with(|| Self::search(capability)).clone()
    }

    fn search(capability: [i32; 2]) -> Result<&'static Self, String> {
        let newest = newest_major(driver_version(), capability);
        let majors = (OLDEST_MAJOR..=newest).rev();
        let names: Vec<_> = majors.map(|major| format!("libnvrtc.so.{major}")).collect();
        let accept = |library, path: &Path| Self::try_out(library, path, capability);
        // SAFETY: NVRTC has no requirements on being loaded.
        match unsafe { nvidia::find(&names, accept) } {
            Ok(nvrtc) => Ok(Box::leak(Box::new(nvrtc))),
            Err(problem) => Err(format!(
                "{problem}; install NVRTC with `pip install --upgrade {}`",
                package(newest)
            )),
        }
    }

    fn try_out(
        library: &'static Library,
        path: &Path,
        capability: [i32; 2],
    ) -> Result<Self, String> {
        // SAFETY: the library is NVRTC.
        let nvrtc = unsafe { Self::bind(library) }.map_err(|error| nvidia::cause(&error))?;
        let architecture = architecture(capability);
        if !nvrtc.architectures.contains(&architecture) {
            return Err(format!("version {} has no sm_{architecture}", nvrtc.version()));
        }
        // NVRTC opens this by name, and some of pip's copies don't look in their own folder.
        let [major, minor] = nvrtc.version;
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: it only holds data. If NVRTC needs it and it is absent, the trial says so.
        let _ = unsafe { nvidia::open(&builtins) };
        match nvrtc.cubin(c"", capability) {
            Ok(_) => Ok(nvrtc),
            Err(log) => Err(log.split_whitespace().collect::<Vec<_>>().join(" ")),
        }
    }

    /// # Safety
    ///
    /// The library must be NVRTC.
    unsafe fn bind(library: &'static Library) -> Result<Self, libloading::Error> {
        type Query = unsafe extern "C" fn(*mut c_int) -> Code;
        type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> Code;
        // SAFETY: these are the signatures in nvrtc.h, and the list has the length that NVRTC
        // asks for. A query that fails leaves zeros, which match no GPU.
        unsafe {
            let (mut major, mut minor, mut count) = (0, 0, 0);
            library.get::<Version>("nvrtcVersion")?(&mut major, &mut minor);
            library.get::<Query>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count.max(1) as usize];
            library.get::<Query>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            Ok(Self {
                version: [major, minor],
                architectures,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                error_string: *library.get("nvrtcGetErrorString")?,
                log: Output {
                    size: *library.get("nvrtcGetProgramLogSize")?,
                    bytes: *library.get("nvrtcGetProgramLog")?,
                },
                cubin: Output {
                    size: *library.get("nvrtcGetCUBINSize")?,
                    bytes: *library.get("nvrtcGetCUBIN")?,
                },
            })
        }
    }

    /// Such as "12.4".
    pub fn version(&self) -> String {
        format!("{}.{}", self.version[0], self.version[1])
    }

    /// Compiles source that includes nothing. The result is a cubin and not PTX, because a driver
    /// refuses PTX from an NVRTC that is newer than itself. Threads may call this at once.
    pub fn compile(&self, source: &str, capability: [i32; 2]) -> Result<Vec<u8>> {
        let source = CString::new(source).map_err(|error| error.to_string());
        source.and_then(|source| self.cubin(&source, capability)).map_err(|log| {
            Error::Device(format!(
                "NVRTC {} could not compile a kernel for sm_{}; please report this, with its log:\n{log}",
                self.version(),
                architecture(capability)
            ))
        })
    }

    /// The error is NVRTC's own account.
    fn cubin(&self, source: &CStr, capability: [i32; 2]) -> Result<Vec<u8>, String> {
        let target = format!("--gpu-architecture=sm_{}\0", architecture(capability));
        let mut options = OPTIONS.map(CStr::as_ptr).to_vec();
        options.push(target.as_ptr().cast());
        let (mut program, name) = (0, c"kernel.cu".as_ptr());
        // SAFETY: all texts end with a zero byte. The program is this thread's own, and is live
        // until the last call.
        unsafe {
            self.check((self.create)(&mut program, source.as_ptr(), name, 0, null(), null()))?;
            let code = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let cubin = self.check(code).and_then(|()| self.read(program, self.cubin));
            let cubin = cubin.map_err(|failure| {
                let log = self.read(program, self.log).unwrap_or_default();
                let log = String::from_utf8_lossy(&log);
                format!("{failure}: {}", log.trim_end_matches(['\0', '\n']))
            });
            (self.destroy)(&mut program);
            cubin
        }
    }

    /// # Safety
    ///
    /// The program must be live, and no other thread may be using it.
    unsafe fn read(&self, program: Handle, output: Output) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the caller vouches for the program, and the bytes have the size that NVRTC gave.
        unsafe {
            self.check((output.size)(program, &mut size))?;
            let mut bytes = vec![0; size];
            self.check((output.bytes)(program, bytes.as_mut_ptr())).map(|()| bytes)
        }
    }

    fn check(&self, code: Code) -> Result<(), String> {
        if code == SUCCESS {
            return Ok(());
        }
        // SAFETY: for any code it gives a string that NVRTC keeps.
        Err(unsafe { CStr::from_ptr((self.error_string)(code)) }.to_string_lossy().into())
    }
}

fn architecture([major, minor]: [i32; 2]) -> c_int {
    10 * major + minor
}

/// A driver loads cubins from any NVRTC of its own major version, and from older ones.
fn newest_major(driver: Option<i32>, capability: [i32; 2]) -> i32 {
    if capability < OLDEST_CAPABILITY_OF_13 {
        return OLDEST_MAJOR;
    }
    driver.map_or(NEWEST_MAJOR, |version| version / 1000).max(OLDEST_MAJOR)
}

/// NVIDIA dropped the suffix from this package's name with CUDA 13.
fn package(major: i32) -> String {
    match major {
        12 => "nvidia-cuda-nvrtc-cu12".into(),
        _ => format!("'nvidia-cuda-nvrtc=={major}.*'"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Context;
    use super::*;
    use crate::standin;

    #[test]
    fn the_advice_fits_the_driver_and_the_gpu() {
        let advice = |driver, capability| package(newest_major(Some(driver), capability));
        assert_eq!(advice(12080, [9, 0]), "nvidia-cuda-nvrtc-cu12");
        assert_eq!(advice(13000, [9, 0]), "'nvidia-cuda-nvrtc==13.*'");
        assert_eq!(advice(13000, [7, 0]), "nvidia-cuda-nvrtc-cu12");
    }

    #[test]
    fn threads_compile_at_once_and_each_gets_its_own_kernel_or_log() {
        standin::load();
        let context = Context::get(0).unwrap();
        let nvrtc = Nvrtc::find(context.capability()).unwrap();
        let compile = |name: &CStr, body: &str| {
            let name = name.to_str().unwrap();
            let source = format!(r#"extern "C" __global__ void {name}() {{ {body} }}"#);
            nvrtc.compile(&source, context.capability())
        };
        std::thread::scope(|scope| {
            for (name, other) in [(c"left", c"right"), (c"right", c"left")] {
                scope.spawn(move || {
                    let module = context.load(&compile(name, "").unwrap()).unwrap();
                    assert!(module.function(name).is_ok() && module.function(other).is_err());
                    let undeclared = format!("{}_undeclared", name.to_str().unwrap());
                    let error = compile(name, &format!("{undeclared};")).unwrap_err().to_string();
                    assert!(error.contains(&undeclared), "{error}");
                });
            }
        });
    }

    #[test]
    fn a_gpu_that_no_nvrtc_knows_is_named() {
        standin::load();
        let problem = Nvrtc::find([99, 9]).err().unwrap();
        assert!(problem.contains("has no sm_999") && problem.contains("pip install"), "{problem}");
    }
}
