//! The CUDA driver: finding it, its GPUs, and a stream with the kernels loaded.
//!
//! This uses cudarc's `result` layer. Its safe layer owns streams and memory, and ours may be
//! PyTorch's.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

use super::kernel::{Kernel, Launch, PTX};
use crate::{Error, Result};

/// CUDA 12.1, the first that reads the embedded PTX.
const OLDEST_DRIVER: i32 = 12010;
/// Volta, which the PTX targets.
const OLDEST_CAPABILITY: [i32; 2] = [7, 0];

pub trait Explain<T> {
    /// `action` completes "the GPU failed to".
    fn or_fail_to(self, action: &str) -> Result<T>;
}

impl<T> Explain<T> for Result<T, DriverError> {
    fn or_fail_to(self, action: &str) -> Result<T> {
        self.map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory(format!(
                "the GPU has too little memory to {action}; free some, or use a hook with less state"
            )),
            _ => Error::Device(format!("the GPU failed to {action}: {}", describe(error))),
        })
    }
}

fn describe(error: DriverError) -> String {
    match (error.error_string(), error.error_name()) {
        (Ok(words), Ok(name)) => {
            format!("{} ({})", words.to_string_lossy(), name.to_string_lossy())
        }
        _ => format!("CUDA error {}", error.0 as u32),
    }
}

/// The newest CUDA version that the driver supports, as 1000 major + 10 minor.
pub fn driver_version() -> Option<i32> {
    static VERSION: OnceLock<Option<i32>> = OnceLock::new();
    *VERSION.get_or_init(|| {
        let mut version = 0;
        // SAFETY: the driver has no requirements on being loaded, and cudarc would panic
        // without it.
        let is_known = unsafe {
            sys::is_culib_present() && sys::cuDriverGetVersion(&mut version).result().is_ok()
        };
        is_known.then_some(version)
    })
}

pub fn version_text(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Gpu {
    pub name: String,
    pub memory_bytes: usize,
    pub compute_capability: [i32; 2],
}

/// At least one, or an error that says what is missing.
pub fn gpus() -> Result<Vec<Gpu>> {
    let missing = |what: String| Error::Usage(format!("CUDA needs {what}"));
    let version = driver_version().ok_or_else(|| {
        missing("NVIDIA's driver, and libcuda.so.1 was not found; install the driver".into())
    })?;
    if version < OLDEST_DRIVER {
        let [needed, found] = [OLDEST_DRIVER, version].map(version_text);
        return Err(missing(format!(
            "a driver for version {needed} or later, and this one is for {found}; update it"
        )));
    }
    let no_gpu = |cause: String| {
        missing(format!(
            "a GPU, and the driver finds none{cause}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ))
    };
    let count = result::init().and_then(|()| result::device::get_count());
    match count.map_err(|error| no_gpu(format!(": {}", describe(error))))? {
        0 => Err(no_gpu(String::new())),
        count => (0..count).map(|ordinal| gpu(ordinal).or_fail_to("describe itself")).collect(),
    }
}

fn gpu(ordinal: i32) -> Result<Gpu, DriverError> {
    let device = result::device::get(ordinal)?;
    // SAFETY: the device is the driver's.
    let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
    Ok(Gpu {
        name: result::device::get_name(device)?,
        // SAFETY: as above.
        memory_bytes: unsafe { result::device::total_mem(device) }?,
        compute_capability: [
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ],
    })
}

/// A GPU's primary context, which PyTorch uses too. It lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Context {
    handle: usize,
    functions: [usize; Kernel::ALL.len()],
}

/// Makes a context the thread's current one, and puts the caller's back on drop.
pub struct Entered(std::marker::PhantomData<*const ()>);

impl Context {
    pub fn get(ordinal: usize) -> Result<Self> {
        static LOADED: Mutex<BTreeMap<usize, Context>> = Mutex::new(BTreeMap::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let context =
            loaded.get(&ordinal).map_or_else(|| Self::load(ordinal), |&known| Ok(known))?;
        loaded.insert(ordinal, context);
        Ok(context)
    }

    fn load(ordinal: usize) -> Result<Self> {
        let gpus = gpus()?;
        let Some(Gpu { name, compute_capability: [major, minor], .. }) = gpus.get(ordinal) else {
            let last = gpus.len() - 1;
            return Err(Error::Usage(format!("there is no GPU {ordinal}; the last is {last}")));
        };
        if [*major, *minor] < OLDEST_CAPABILITY {
            return Err(Error::Usage(format!(
                "CUDA needs a GPU of compute capability 7.0 or later, and {name} has {major}.{minor}"
            )));
        }
        let handle = result::device::get(ordinal as i32)
            // SAFETY: the device is the driver's.
            .and_then(|device| unsafe { result::primary_ctx::retain(device) })
            .or_fail_to("start")?;
        let mut context = Self { handle: handle as usize, functions: [0; _] };
        let _entered = context.enter()?;
        // SAFETY: the PTX ends with a zero byte.
        let module = unsafe { result::module::load_data(PTX.as_ptr().cast()) };
        let module = module.or_fail_to("load the kernels")?;
        for (function, kernel) in context.functions.iter_mut().zip(Kernel::ALL) {
            // SAFETY: the module is never unloaded.
            let found = unsafe { result::module::get_function(module, kernel.name().into()) };
            *function = found.or_fail_to("load the kernels")? as usize;
        }
        Ok(context)
    }

    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is never released.
        unsafe { sys::cuCtxPushCurrent_v2(self.handle as _) }.result().or_fail_to("respond")?;
        Ok(Entered(std::marker::PhantomData))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context.
        let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
    }
}

/// The queue for all of a backend's work. Its methods need the context to be entered.
///
/// # Safety
///
/// Device addresses that its unsafe methods get must be valid for the sizes that come with
/// them until the stream has passed the call. So must host memory.
pub struct Stream {
    pub context: Context,
    pub handle: usize,
    is_borrowed: bool,
}

impl Stream {
    pub fn open(ordinal: usize, borrowed: Option<usize>) -> Result<Self> {
        let context = Context::get(ordinal)?;
        let _entered = context.enter()?;
        let handle = match borrowed {
            Some(handle) => handle,
            None => result::stream::create(result::stream::StreamKind::NonBlocking)
                .or_fail_to("create a stream")? as usize,
        };
        Ok(Self { context, handle, is_borrowed: borrowed.is_some() })
    }

    fn raw(&self) -> sys::CUstream {
        self.handle as _
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { result::stream::synchronize(self.raw()) }.or_fail_to("finish its work")
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        is_done(unsafe { sys::cuStreamQuery(self.raw()) })
    }

    pub unsafe fn zero(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { result::memset_d8_async(address as _, 0, bytes, self.raw()) }
            .or_fail_to("clear memory")
    }

    pub unsafe fn set_word(&self, address: usize, word: u32) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        let status = unsafe { sys::cuMemsetD32Async(address as _, word, 1, self.raw()) };
        status.result().or_fail_to("set memory")
    }

    pub unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { result::memcpy_dtod_async(to as _, from as _, bytes, self.raw()) }
            .or_fail_to("copy memory")
    }

    /// This may wait for the stream, unless `from` is pinned.
    pub unsafe fn upload(&self, to: usize, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { result::memcpy_htod_async(to as _, from, self.raw()) }.or_fail_to("take data")
    }

    /// This may wait for the stream, unless `to` is pinned.
    pub unsafe fn download(&self, to: &mut [u8], from: usize) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { result::memcpy_dtoh_async(to, from as _, self.raw()) }.or_fail_to("return data")
    }

    /// The launch's jobs, and all that they point to, must be on the device.
    pub unsafe fn launch(&self, launch: &Launch, control: usize) -> Result<()> {
        let &Launch { kernel, mut jobs, mut ends, mut count, blocks, threads } = launch;
        let mut control = control;
        let mut arguments: [*mut c_void; 4] = [
            (&raw mut jobs).cast(),
            (&raw mut ends).cast(),
            (&raw mut count).cast(),
            (&raw mut control).cast(),
        ];
        let function = self.context.functions[kernel as usize] as _;
        let (grid, block) = ((blocks, 1, 1), (threads, 1, 1));
        // SAFETY: every kernel takes these arguments, which a test checks against the PTX.
        unsafe { result::launch_kernel(function, grid, block, 0, self.raw(), &mut arguments) }
            .or_fail_to("launch a kernel")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let (false, Ok(_entered)) = (self.is_borrowed, self.context.enter()) {
            // SAFETY: it is this value's own. The driver lets queued work finish.
            let _ = unsafe { result::stream::destroy(self.raw()) };
        }
    }
}

fn is_done(status: CUresult) -> Result<bool> {
    match status {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => status.result().map(|()| true).or_fail_to("finish its work"),
    }
}

/// A place in a stream. Its methods need the context to be entered.
pub struct Event(usize);

impl Event {
    pub fn new() -> Result<Self> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        Ok(Self(event.or_fail_to("create an event")? as usize))
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.record_on(stream.handle) }
    }

    /// # Safety
    ///
    /// `stream` must be a live `CUstream`.
    pub unsafe fn record_on(&self, stream: usize) -> Result<()> {
        // SAFETY: the event is live, and the caller vouches for the stream.
        unsafe { result::event::record(self.0 as _, stream as _) }.or_fail_to("record an event")
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: it is live.
        is_done(unsafe { sys::cuEventQuery(self.0 as _) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it is live.
        unsafe { result::event::synchronize(self.0 as _) }.or_fail_to("finish its work")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is this value's own.
        let _ = unsafe { result::event::destroy(self.0 as _) };
    }
}
