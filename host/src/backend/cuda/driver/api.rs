//! The part of the CUDA driver's C interface that the backend calls, found at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::{Error, Result};

/// Never `libcuda.so`, which can be the toolkit's stub that fails every call.
const LIBRARY: &str = "libcuda.so.1";
/// CUDA 12.0, or R525: the oldest that PyTorch for CUDA 12 accepts. The embedded PTX must be no
/// newer.
const OLDEST: c_int = 12000;

/// An integer, since each new driver may add result codes.
pub type Code = c_int;
pub const SUCCESS: Code = 0;
const OUT_OF_MEMORY: Code = 2;
pub const NOT_READY: Code = 600;

/// A device address, or a context, module, function, stream, event, graph or node.
type Pointer = usize;

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct KernelNodeParams {
    pub function: Pointer,
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub arguments: *mut *mut c_void,
    pub extra: *mut *mut c_void,
    /// These two are read only if there is no `function`.
    pub kernel: Pointer,
    pub context: Pointer,
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
pub struct MemsetNodeParams {
    pub address: Pointer,
    pub pitch: usize,
    pub value: c_uint,
    pub element_bytes: c_uint,
    pub width: usize,
    pub height: usize,
}

macro_rules! api {
    ($($field:ident = $symbol:literal ($($parameter:ty),*);)*) => {
        pub struct Api {
            $(pub $field: unsafe extern "C" fn($($parameter),*) -> Code,)*
        }

        impl Api {
            fn bind(driver: &'static Driver) -> Result<Self, libloading::Error> {
                // SAFETY: these are the signatures in cuda.h, and the library stays loaded.
                Ok(unsafe { Self { $($field: *driver.library.get($symbol)?,)* } })
            }
        }
    };
}

api! {
    init = "cuInit"(c_uint);
    error_name = "cuGetErrorName"(Code, *mut *const c_char);
    error_string = "cuGetErrorString"(Code, *mut *const c_char);
    device_count = "cuDeviceGetCount"(*mut c_int);
    device = "cuDeviceGet"(*mut c_int, c_int);
    device_name = "cuDeviceGetName"(*mut c_char, c_int, c_int);
    device_memory = "cuDeviceTotalMem_v2"(*mut usize, c_int);
    device_attribute = "cuDeviceGetAttribute"(*mut c_int, c_int, c_int);
    retain_context = "cuDevicePrimaryCtxRetain"(*mut Pointer, c_int);
    push_context = "cuCtxPushCurrent_v2"(Pointer);
    pop_context = "cuCtxPopCurrent_v2"(*mut Pointer);
    load_module = "cuModuleLoadData"(*mut Pointer, *const u8);
    function = "cuModuleGetFunction"(*mut Pointer, Pointer, *const c_char);
    launch = "cuLaunchKernel"(
        Pointer, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Pointer,
        *mut *mut c_void, *mut *mut c_void
    );
    create_graph = "cuGraphCreate"(*mut Pointer, c_uint);
    destroy_graph = "cuGraphDestroy"(Pointer);
    add_kernel = "cuGraphAddKernelNode_v2"(
        *mut Pointer, Pointer, *const Pointer, usize, *const KernelNodeParams
    );
    add_memset = "cuGraphAddMemsetNode"(
        *mut Pointer, Pointer, *const Pointer, usize, *const MemsetNodeParams, Pointer
    );
    instantiate = "cuGraphInstantiateWithFlags"(*mut Pointer, Pointer, u64);
    upload_graph = "cuGraphUpload"(Pointer, Pointer);
    launch_graph = "cuGraphLaunch"(Pointer, Pointer);
    destroy_instance = "cuGraphExecDestroy"(Pointer);
    create_stream = "cuStreamCreate"(*mut Pointer, c_uint);
    destroy_stream = "cuStreamDestroy_v2"(Pointer);
    query_stream = "cuStreamQuery"(Pointer);
    synchronize_stream = "cuStreamSynchronize"(Pointer);
    create_event = "cuEventCreate"(*mut Pointer, c_uint);
    destroy_event = "cuEventDestroy_v2"(Pointer);
    record_event = "cuEventRecord"(Pointer, Pointer);
    query_event = "cuEventQuery"(Pointer);
    synchronize_event = "cuEventSynchronize"(Pointer);
    allocate = "cuMemAlloc_v2"(*mut Pointer, usize);
    free = "cuMemFree_v2"(Pointer);
    allocate_pinned = "cuMemHostAlloc"(*mut *mut u8, usize, c_uint);
    free_pinned = "cuMemFreeHost"(*mut u8);
    set_bytes = "cuMemsetD8Async"(Pointer, u8, usize, Pointer);
    set_words = "cuMemsetD32Async"(Pointer, u32, usize, Pointer);
    copy = "cuMemcpyDtoDAsync_v2"(Pointer, Pointer, usize, Pointer);
    upload = "cuMemcpyHtoDAsync_v2"(Pointer, *const u8, usize, Pointer);
    download = "cuMemcpyDtoHAsync_v2"(*mut u8, Pointer, usize, Pointer);
}

struct Driver {
    library: Library,
    version: c_int,
}

impl Driver {
    fn get() -> Option<&'static Self> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref()
    }

    fn load() -> Option<Self> {
        let mut version = 0;
        // SAFETY: the driver has no requirements on being loaded, and this is the signature in
        // cuda.h.
        unsafe {
            let library = Library::new(LIBRARY).ok()?;
            let get_version: unsafe extern "C" fn(*mut c_int) -> Code =
                *library.get("cuDriverGetVersion").ok()?;
            (get_version(&mut version) == SUCCESS).then_some(Self { library, version })
        }
    }
}

/// The newest CUDA version that the driver supports, as 1000 major + 10 minor.
pub fn driver_version() -> Option<i32> {
    Driver::get().map(|driver| driver.version)
}

pub fn version_text(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

pub fn cuda_needs(what: &str) -> Error {
    Error::Usage(format!("CUDA needs {what}"))
}

impl Api {
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let driver = Driver::get().ok_or_else(|| {
            cuda_needs(&format!("NVIDIA's driver, and {LIBRARY} was not found; install the driver"))
        })?;
        if driver.version < OLDEST {
            let [needed, found] = [OLDEST, driver.version].map(version_text);
            return Err(cuda_needs(&format!(
                "a driver for version {needed} or later, and this one is for {found}; update it"
            )));
        }
        Self::bind(driver).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            cuda_needs(&format!("a complete driver ({cause}); install the driver again"))
        })
    }

    /// `action` completes "the GPU failed to".
    pub fn check(&self, code: Code, action: &str) -> Result<()> {
        match code {
            SUCCESS => Ok(()),
            OUT_OF_MEMORY => Err(Error::OutOfMemory(format!(
                "the GPU has too little memory to {action}; free some, or use a hook with less state"
            ))),
            _ => Err(Error::Device(format!("the GPU failed to {action}: {}", self.describe(code)))),
        }
    }

    pub fn describe(&self, code: Code) -> String {
        let texts = [self.error_string, self.error_name].map(|look_up| {
            let mut text = std::ptr::null();
            // SAFETY: on success it gives a string that the driver keeps.
            unsafe {
                (look_up(code, &mut text) == SUCCESS && !text.is_null())
                    .then(|| CStr::from_ptr(text).to_string_lossy())
            }
        });
        match texts {
            [Some(words), Some(name)] => format!("{words} ({name})"),
            _ => format!("CUDA error {code}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMSET_NODE_PARAMS};

    use super::*;

    macro_rules! assert_same_layout {
        ($ours:ty, $theirs:ty, $($field:ident = $their_field:ident),*) => {
            assert_eq!(size_of::<$ours>(), size_of::<$theirs>());
            $(assert_eq!(offset_of!($ours, $field), offset_of!($theirs, $their_field));)*
        };
    }

    /// The stand-in could share a mistake. cudarc's bindings are generated from cuda.h.
    #[test]
    fn the_structs_are_laid_out_as_in_cuda_12_0() {
        assert_same_layout! {
            KernelNodeParams, CUDA_KERNEL_NODE_PARAMS_v2, function = func, grid = gridDimX,
            block = blockDimX, shared_bytes = sharedMemBytes, arguments = kernelParams,
            extra = extra, kernel = kern, context = ctx
        }
        assert_same_layout! {
            MemsetNodeParams, CUDA_MEMSET_NODE_PARAMS, address = dst, pitch = pitch,
            value = value, element_bytes = elementSize, width = width, height = height
        }
    }
}
