//! The part of NCCL's C interface that the transport calls, found at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::message::Operator;
use crate::{DType, Error, Result, nvidia, text};

/// Before 2.26, a communicator that doesn't block keeps a pointer into the thread that last used
/// it, so closing it after that thread has ended uses freed memory.
const OLDEST: c_int = 2_26_00;

/// An integer, since each new NCCL may add result codes.
pub type Code = c_int;
pub const SUCCESS: Code = 0;
pub const INVALID_USAGE: Code = 5;
pub const IN_PROGRESS: Code = 7;

/// An `ncclComm_t`, a `CUstream` or a device address.
type Pointer = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

impl UniqueId {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let garbled = "rank 0 sent no NCCL id; all ranks must run the same gradhook version";
        bytes.try_into().map(Self).map_err(|_| Error::Transport(garbled.into()))
    }
}

/// `ncclConfig_t` as of 2.14. Later versions give the fields after `size` bytes their defaults.
#[repr(C)]
pub struct NcclConfig {
    size: usize,
    magic: c_uint,
    version: c_int,
    blocking: c_int,
    /// Padding in 2.14 and a field later on, so it holds NCCL's "not set".
    unset: c_int,
}

pub const NON_BLOCKING: NcclConfig = NcclConfig {
    size: size_of::<NcclConfig>(),
    magic: 0xcafe_beef,
    version: 2_14_00,
    blocking: 0,
    unset: c_int::MIN,
};

macro_rules! api {
    ($($field:ident = $symbol:literal ($($parameter:ty),*) -> $result:ty;)*) => {
        pub struct Api {
            version: c_int,
            $(pub $field: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Api {
            /// The library must be NCCL, and stay loaded.
            unsafe fn bind(library: &Library, version: c_int) -> Result<Self, libloading::Error> {
                // SAFETY: these are the signatures in nccl.h.
                Ok(unsafe { Self { version, $($field: *library.get($symbol)?,)* } })
            }
        }
    };
}

api! {
    get_unique_id = "ncclGetUniqueId"(*mut UniqueId) -> Code;
    init_rank = "ncclCommInitRankConfig"(*mut Pointer, c_int, UniqueId, c_int, *const NcclConfig) -> Code;
    async_error = "ncclCommGetAsyncError"(Pointer, *mut Code) -> Code;
    finalize = "ncclCommFinalize"(Pointer) -> Code;
    destroy = "ncclCommDestroy"(Pointer) -> Code;
    abort = "ncclCommAbort"(Pointer) -> Code;
    all_reduce = "ncclAllReduce"(Pointer, Pointer, usize, c_int, c_int, Pointer, Pointer) -> Code;
    all_gather = "ncclAllGather"(Pointer, Pointer, usize, c_int, Pointer, Pointer) -> Code;
    broadcast = "ncclBroadcast"(Pointer, Pointer, usize, c_int, c_int, Pointer, Pointer) -> Code;
    send = "ncclSend"(Pointer, usize, c_int, c_int, Pointer, Pointer) -> Code;
    receive = "ncclRecv"(Pointer, usize, c_int, c_int, Pointer, Pointer) -> Code;
    group_start = "ncclGroupStart"() -> Code;
    group_end = "ncclGroupEnd"() -> Code;
    error_string = "ncclGetErrorString"(Code) -> *const c_char;
    last_error = "ncclGetLastError"(*mut c_void) -> *const c_char;
}

/// The version of the NCCL that a transport would use, such as "2.26.2".
pub fn nccl_version() -> Result<String> {
    let code = Api::get()?.version;
    Ok(format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100))
}

impl Api {
    /// Finds the copy that the process has loaded, such as PyTorch's, before any other.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(|| Self::load("libnccl.so.2")).as_ref().map_err(Error::clone)
    }

    pub fn load(name: &str) -> Result<Self> {
        let accept = |library: &Library, _: &_| {
            let (mut version, cause) = (0, |error| nvidia::cause(&error));
            // SAFETY: the library is NCCL, and is never unloaded.
            unsafe {
                let get_version: unsafe extern "C" fn(*mut c_int) -> Code =
                    *library.get("ncclGetVersion").map_err(cause)?;
                if get_version(&mut version) != SUCCESS || version < OLDEST {
                    return Err(format!("it has the version code {version}"));
                }
                Self::bind(library, version).map_err(cause)
            }
        };
        // SAFETY: NCCL has no requirements on being loaded.
        unsafe { nvidia::find(&[name.into()], accept) }.map_err(|problem| {
            // No pip package is named, since the wrong one would overwrite PyTorch's copy.
            Error::Usage(format!(
                "{problem}; activate a Python environment that has PyTorch for CUDA, or install NCCL 2.26 or later and put its folder on LD_LIBRARY_PATH"
            ))
        })
    }

    /// Starts NCCL's own listener, whose address the id holds.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the id has the size in nccl.h.
        self.check(unsafe { (self.get_unique_id)(&mut id) }, "making an id").map(|()| id)
    }

    /// Takes a call that is still in progress as a success.
    pub fn check(&self, code: Code, doing: &str) -> Result<()> {
        if matches!(code, SUCCESS | IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: both give a string that NCCL keeps, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.error_string)(code), (self.last_error)(std::ptr::null_mut())]
                .map(|text| if text.is_null() { c"" } else { CStr::from_ptr(text) })
                .map(|text| text::printable(text.to_string_lossy().trim()))
        };
        let detail = if detail.is_empty() { detail } else { format!(" ({detail})") };
        let fix = match code {
            INVALID_USAGE => "check that each rank has a GPU of its own",
            _ => "set NCCL_DEBUG=WARN to see more",
        };
        Err(Error::Transport(format!("NCCL failed while {doing}: {kind}{detail}; {fix}")))
    }
}

pub fn dtype(dtype: DType) -> c_int {
    match dtype {
        DType::I8 => 0,
        DType::U8 => 1,
        DType::I32 => 2,
        DType::I64 => 4,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::BF16 => 9,
        DType::F8E4M3 => 10,
        DType::F8E5M2 => 11,
    }
}

pub fn operator(operator: Operator) -> c_int {
    match operator {
        Operator::Sum => 0,
        Operator::Max => 2,
    }
}
