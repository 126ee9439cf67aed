//! GPUs, and what belongs to a GPU's context: modules and memory.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::CUresult::CUDA_SUCCESS;
use cudarc::driver::sys::{CUdevice, CUdevice_attribute, CUstreamCaptureMode};

use super::library::{self as cu, check, cuda_needs, describe};
use crate::{Error, Result};

/// Volta, which the embedded PTX targets.
const OLDEST_CAPABILITY: [i32; 2] = [7, 0];
const CAPABILITY_ATTRIBUTES: [CUdevice_attribute; 2] = [
    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
];

#[derive(Clone, Debug, serde::Serialize)]
pub struct Gpu {
    pub name: String,
    pub memory_bytes: usize,
    pub compute_capability: [i32; 2],
    #[serde(skip)]
    device: CUdevice,
}

/// At least one, or an error that says what is missing.
pub fn gpus() -> Result<Vec<Gpu>> {
    cu::load()?;
    let no_gpu = |cause: &str| {
        cuda_needs(&format!(
            "a GPU, and the driver finds none{cause}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ))
    };
    let mut count = 0;
    // SAFETY: neither call has requirements.
    let code = unsafe {
        match cu::cuInit(0) {
            CUDA_SUCCESS => cu::cuDeviceGetCount(&mut count),
            code => code,
        }
    };
    match (code, count) {
        (CUDA_SUCCESS, 1..) => (0..count).map(gpu).collect(),
        (CUDA_SUCCESS, _) => Err(no_gpu("")),
        _ => Err(no_gpu(&format!(": {}", describe(code)))),
    }
}

fn gpu(ordinal: c_int) -> Result<Gpu> {
    let check = |code| check(code, "describe itself");
    let (mut device, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
    let mut compute_capability = [0; 2];
    // SAFETY: the device is the driver's, and the name has the room that the driver is told.
    unsafe {
        check(cu::cuDeviceGet(&mut device, ordinal))?;
        check(cu::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
        check(cu::cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        for (part, attribute) in compute_capability.iter_mut().zip(CAPABILITY_ATTRIBUTES) {
            check(cu::cuDeviceGetAttribute(part, attribute, device))?;
        }
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
    Ok(Gpu { name, memory_bytes, compute_capability, device })
}

/// A GPU's primary context, which PyTorch uses too. It lasts as long as the process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Context {
    pub(super) handle: usize,
    capability: [i32; 2],
}

/// Makes a context the thread's current one, and puts the caller's back on drop.
pub struct Entered {
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Context {
    pub fn get(ordinal: usize) -> Result<Self> {
        static RETAINED: Mutex<BTreeMap<usize, Context>> = Mutex::new(BTreeMap::new());
        let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
        let context =
            retained.get(&ordinal).map_or_else(|| Self::retain(ordinal), |&known| Ok(known))?;
        retained.insert(ordinal, context);
        Ok(context)
    }

    fn retain(ordinal: usize) -> Result<Self> {
        let gpus = gpus()?;
        let Some(gpu) = gpus.get(ordinal) else {
            let last = gpus.len() - 1;
            return Err(Error::Usage(format!("there is no GPU {ordinal}; the last is {last}")));
        };
        let capability @ [major, minor] = gpu.compute_capability;
        if capability < OLDEST_CAPABILITY {
            return Err(cuda_needs(&format!(
                "a GPU of compute capability 7.0 or later, and {} has {major}.{minor}",
                gpu.name
            )));
        }
        let mut handle = null_mut();
        // SAFETY: the device is the driver's.
        check(unsafe { cu::cuDevicePrimaryCtxRetain(&mut handle, gpu.device) }, "start")?;
        Ok(Self { handle: handle as usize, capability })
    }

    /// The GPU's compute capability, as major and minor.
    pub fn capability(&self) -> [i32; 2] {
        self.capability
    }

    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is never released.
        check(unsafe { cu::cuCtxPushCurrent_v2(self.handle as _) }, "respond")?;
        Ok(Entered { _stays_on_its_thread: PhantomData })
    }

    /// For a thread of gradhook's own. While a trainer captures a CUDA graph, a query, a wait or
    /// an allocation on any thread in the default mode would invalidate that capture.
    pub fn relax_capture_mode(&self) -> Result<()> {
        let (_entered, mut mode) =
            (self.enter()?, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: it only swaps the mode with this thread's.
        check(unsafe { cu::cuThreadExchangeStreamCaptureMode(&mut mode) }, "respond")
    }

    /// Loads a whole cubin, or PTX that ends with a zero byte, for as long as the process lasts.
    pub fn load(&self, image: &[u8]) -> Result<Module> {
        // The driver is told no length.
        if !image.starts_with(b"\x7fELF") && image.last() != Some(&0) {
            return Err(Error::Device(
                "the kernels are neither a cubin nor complete PTX; install gradhook again".into(),
            ));
        }
        let (_entered, mut handle) = (self.enter()?, null_mut());
        // SAFETY: a cubin's header gives its length, and PTX ends at the zero byte.
        let code = unsafe { cu::cuModuleLoadData(&mut handle, image.as_ptr().cast()) };
        check(code, "load the kernels")?;
        Ok(Module { context: *self, handle: handle as usize })
    }

    /// Returns the address of new device memory.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let (_entered, mut address) = (self.enter()?, 0);
        // SAFETY: it only writes the address.
        let code = unsafe { cu::cuMemAlloc_v2(&mut address, bytes) };
        check(code, &format!("allocate {bytes} bytes")).map(|()| address as usize)
    }

    /// # Safety
    ///
    /// The address must come from `allocate`, and the work that used it must be over.
    pub unsafe fn free(&self, address: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the memory.
        check(unsafe { cu::cuMemFree_v2(address as _) }, "free memory")
    }

    /// Returns zeroed host memory that the device can copy to and from on its own.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        let (_entered, mut start) = (self.enter()?, null_mut());
        // SAFETY: on success the memory has this size.
        unsafe {
            let code = cu::cuMemHostAlloc(&mut start, bytes, 0);
            check(code, &format!("pin {bytes} bytes of main memory"))?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(start.cast())
    }

    /// # Safety
    ///
    /// The memory must come from `allocate_pinned`, and the copies that used it must be over.
    pub unsafe fn free_pinned(&self, start: *mut u8) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the memory.
        check(unsafe { cu::cuMemFreeHost(start.cast()) }, "free pinned memory")
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context.
        unsafe { cu::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

/// Loaded kernels. They are never unloaded, so their functions stay valid.
#[derive(Clone, Copy)]
pub struct Module {
    context: Context,
    handle: usize,
}

/// A kernel, for the streams of the context that loaded it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Function(pub(super) usize);

impl Module {
    pub fn function(&self, name: &CStr) -> Result<Function> {
        let (_entered, mut handle) = (self.context.enter()?, null_mut());
        // SAFETY: the module is never unloaded.
        let code = unsafe { cu::cuModuleGetFunction(&mut handle, self.handle as _, name.as_ptr()) };
        check(code, &format!("load the kernel {name:?}")).map(|()| Function(handle as usize))
    }
}
