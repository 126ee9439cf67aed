//! Loads the driver through cudarc, and puts its result codes into words.
//!
//! cudarc panics if it finds no library, or if a function is missing when it is first called. So
//! nothing calls one before [`load`] has succeeded, and only those that are named here.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use crate::{Error, Result, nvidia};

/// The name that PyTorch and NCCL load the driver by.
const LIBRARY: &str = "libcuda.so.1";
/// CUDA 12.0, or R525: the oldest that PyTorch for CUDA 12 accepts. The embedded PTX must be no
/// newer.
const OLDEST: c_int = 12000;

macro_rules! functions {
    ($($name:ident),* $(,)?) => {
        pub use cudarc::driver::sys::{$($name),*};
        const FUNCTIONS: &[&str] = &[$(stringify!($name)),*];
    };
}

// CUDA 12.0 must have each of these.
functions! {
    cuCtxPopCurrent_v2, cuCtxPushCurrent_v2, cuDeviceGet, cuDeviceGetAttribute, cuDeviceGetCount,
    cuDeviceGetName, cuDevicePrimaryCtxRetain, cuDeviceTotalMem_v2, cuEventCreate,
    cuEventDestroy_v2, cuEventQuery, cuEventRecord, cuEventSynchronize, cuGraphAddKernelNode_v2,
    cuGraphAddMemsetNode, cuGraphCreate, cuGraphDestroy, cuGraphExecDestroy,
    cuGraphInstantiateWithFlags, cuGraphLaunch, cuGraphUpload, cuInit, cuLaunchKernel,
    cuMemAlloc_v2, cuMemFreeHost, cuMemFree_v2, cuMemHostAlloc, cuMemcpyDtoDAsync_v2,
    cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2, cuMemsetD32Async, cuMemsetD8Async,
    cuModuleGetFunction, cuModuleLoadData, cuStreamCreate, cuStreamDestroy_v2, cuStreamQuery,
    cuStreamSynchronize, cuThreadExchangeStreamCaptureMode,
}
/// What [`DriverError`] calls.
const FOR_ERRORS: &[&str] = &["cuGetErrorName", "cuGetErrorString"];

/// Succeeds if there is a driver that is new enough and has every function.
pub fn load() -> Result<()> {
    static LOADED: OnceLock<Result<()>> = OnceLock::new();
    let check_driver = || {
        let version = open()?;
        if version < OLDEST {
            let [needed, found] = [OLDEST, version].map(version_text);
            return Err(cuda_needs(&format!(
                "a driver for version {needed} or later, and this one is for {found}; update it"
            )));
        }
        // SAFETY: `open` has loaded it.
        let driver = unsafe { sys::culib() };
        FUNCTIONS.iter().chain(FOR_ERRORS).try_for_each(|name| address(driver, name).map(drop))
    };
    LOADED.get_or_init(check_driver).clone()
}

/// Has cudarc load the driver, and returns its version.
fn open() -> Result<c_int> {
    const GET_VERSION: &str = "cuDriverGetVersion";
    // SAFETY: the driver has no requirements on being loaded.
    let driver = unsafe { nvidia::open(LIBRARY.as_ref()) }.map_err(|_| {
        cuda_needs(&format!("NVIDIA's driver, and {LIBRARY} was not found; install the driver"))
    })?;
    let expected = address(driver, GET_VERSION)?;
    // SAFETY: as above. This name is among those that cudarc tries, so it finds a library.
    if address(unsafe { sys::culib() }, GET_VERSION).ok() != Some(expected) {
        return Err(cuda_needs(&format!(
            "libcuda.so to be the same driver as {LIBRARY}, and it is another library, such as the toolkit's stub; take its folder off LD_LIBRARY_PATH, or link libcuda.so to the driver in a folder before it"
        )));
    }
    let mut version = 0;
    // SAFETY: the function is there, and only writes the version.
    match unsafe { sys::cuDriverGetVersion(&mut version) } {
        CUresult::CUDA_SUCCESS => Ok(version),
        code => Err(cuda_needs(&format!(
            "NVIDIA's driver, and {LIBRARY} gives CUDA error {} for its version, as the toolkit's stub does; install the driver, and keep stubs off LD_LIBRARY_PATH",
            code as u32
        ))),
    }
}

fn address(driver: &Library, function: &str) -> Result<*const c_void> {
    // SAFETY: any symbol has an address.
    unsafe { driver.get(function) }.map(|symbol| *symbol).map_err(|error| {
        let cause = nvidia::cause(&error);
        cuda_needs(&format!("a complete driver ({cause}); install the driver again"))
    })
}

/// The newest CUDA version that the driver supports, as 1000 major + 10 minor.
pub fn driver_version() -> Option<i32> {
    static VERSION: OnceLock<Option<i32>> = OnceLock::new();
    *VERSION.get_or_init(|| open().ok())
}

pub fn version_text(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

pub fn cuda_needs(what: &str) -> Error {
    Error::Usage(format!("CUDA needs {what}"))
}

/// `action` completes "the GPU failed to".
pub fn check(code: CUresult, action: &str) -> Result<()> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(format!(
            "the GPU has too little memory to {action}; free some, or use a hook with less state"
        ))),
        _ => Err(Error::Device(format!("the GPU failed to {action}: {}", describe(code)))),
    }
}

/// In the driver's own words, since it may have codes that are newer than cudarc.
pub fn describe(code: CUresult) -> String {
    let error = DriverError(code);
    match [error.error_string(), error.error_name()].map(|text| text.map(CStr::to_string_lossy)) {
        [Ok(words), Ok(name)] => format!("{words} ({name})"),
        _ => format!("CUDA error {}", code as u32),
    }
}
