//! GPUs, and what belongs to a GPU's context: modules and memory.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use super::api::{Api, SUCCESS, cuda_needs};
use crate::{Error, Result};

/// Volta, which the embedded PTX targets.
const OLDEST_CAPABILITY: [i32; 2] = [7, 0];
/// `CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR` and `_MINOR`.
const CAPABILITY_ATTRIBUTES: [c_int; 2] = [75, 76];

#[derive(Clone, Debug, serde::Serialize)]
pub struct Gpu {
    pub name: String,
    pub memory_bytes: usize,
    pub compute_capability: [i32; 2],
    #[serde(skip)]
    device: c_int,
}

/// At least one, or an error that says what is missing.
pub fn gpus() -> Result<Vec<Gpu>> {
    let api = Api::get()?;
    let no_gpu = |cause: &str| {
        cuda_needs(&format!(
            "a GPU, and the driver finds none{cause}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ))
    };
    let mut count = 0;
    // SAFETY: neither call has requirements.
    let code = unsafe {
        match (api.init)(0) {
            SUCCESS => (api.device_count)(&mut count),
            code => code,
        }
    };
    match (code, count) {
        (SUCCESS, 1..) => (0..count).map(|ordinal| gpu(api, ordinal)).collect(),
        (SUCCESS, _) => Err(no_gpu("")),
        _ => Err(no_gpu(&format!(": {}", api.describe(code)))),
    }
}

fn gpu(api: &Api, ordinal: c_int) -> Result<Gpu> {
    let check = |code| api.check(code, "describe itself");
    let (mut device, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
    let mut compute_capability = [0; 2];
    // SAFETY: the device is the driver's, and the name has the room that the driver is told.
    unsafe {
        check((api.device)(&mut device, ordinal))?;
        check((api.device_name)(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
        check((api.device_memory)(&mut memory_bytes, device))?;
        for (part, attribute) in compute_capability.iter_mut().zip(CAPABILITY_ATTRIBUTES) {
            check((api.device_attribute)(part, attribute, device))?;
        }
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
    Ok(Gpu { name, memory_bytes, compute_capability, device })
}

/// A GPU's primary context, which PyTorch uses too. It lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Context {
    pub(super) api: &'static Api,
    pub(super) handle: usize,
    capability: [i32; 2],
}

/// Makes a context the thread's current one, and puts the caller's back on drop.
pub struct Entered {
    api: &'static Api,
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
        let (api, gpus) = (Api::get()?, gpus()?);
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
        let mut handle = 0;
        // SAFETY: the device is the driver's.
        api.check(unsafe { (api.retain_context)(&mut handle, gpu.device) }, "start")?;
        Ok(Self { api, handle, capability })
    }

    /// The GPU's compute capability, as major and minor.
    pub fn capability(&self) -> [i32; 2] {
        self.capability
    }

    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is never released.
        self.api.check(unsafe { (self.api.push_context)(self.handle) }, "respond")?;
        Ok(Entered { api: self.api, _stays_on_its_thread: PhantomData })
    }

    /// Loads a whole cubin, or PTX that ends with a zero byte, for as long as the process lasts.
    pub fn load(&self, image: &[u8]) -> Result<Module> {
        // The driver is told no length.
        if !image.starts_with(b"\x7fELF") && image.last() != Some(&0) {
            return Err(Error::Device(
                "the kernels are neither a cubin nor complete PTX; install gradhook again".into(),
            ));
        }
        let (_entered, mut handle) = (self.enter()?, 0);
        // SAFETY: a cubin's header gives its length, and PTX ends at the zero byte.
        let code = unsafe { (self.api.load_module)(&mut handle, image.as_ptr()) };
        self.api.check(code, "load the kernels")?;
        Ok(Module { context: *self, handle })
    }

    /// Returns the address of new device memory.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let (_entered, mut address) = (self.enter()?, 0);
        // SAFETY: it only writes the address.
        let code = unsafe { (self.api.allocate)(&mut address, bytes) };
        self.api.check(code, &format!("allocate {bytes} bytes")).map(|()| address)
    }

    /// # Safety
    ///
    /// The address must come from `allocate`, and the work that used it must be over.
    pub unsafe fn free(&self, address: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the memory.
        self.api.check(unsafe { (self.api.free)(address) }, "free memory")
    }

    /// Returns zeroed host memory that the device can copy to and from on its own.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        let (_entered, mut start) = (self.enter()?, std::ptr::null_mut());
        // SAFETY: on success the memory has this size.
        unsafe {
            let code = (self.api.allocate_pinned)(&mut start, bytes, 0);
            self.api.check(code, &format!("pin {bytes} bytes of main memory"))?;
            start.write_bytes(0, bytes);
        }
        Ok(start)
    }

    /// # Safety
    ///
    /// The memory must come from `allocate_pinned`, and the copies that used it must be over.
    pub unsafe fn free_pinned(&self, start: *mut u8) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the memory.
        self.api.check(unsafe { (self.api.free_pinned)(start) }, "free pinned memory")
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

impl Eq for Context {}

impl Hash for Context {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.handle.hash(state);
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context.
        unsafe { (self.api.pop_context)(&mut 0) };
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
        let (api, _entered, mut handle) = (self.context.api, self.context.enter()?, 0);
        // SAFETY: the module is never unloaded.
        let code = unsafe { (api.function)(&mut handle, self.handle, name.as_ptr()) };
        api.check(code, &format!("load the kernel {name:?}")).map(|()| Function(handle))
    }
}
