//! `gradhook doctor`.

use std::ffi::{CStr, c_char, c_int, c_uint};

use libloading::Library;
use serde::Serialize;

use super::output::{print, table};
use crate::backend::cpu;

#[derive(Serialize)]
struct Findings {
    version: &'static str,
    simd: &'static str,
    cores: usize,
    /// The newest CUDA version that the driver supports.
    cuda_driver: Option<String>,
    gpus: Vec<String>,
    nccl: Option<String>,
}

pub fn doctor(json: bool) -> anyhow::Result<()> {
    // SAFETY: NVIDIA's libraries have no requirements on being loaded.
    let [driver, nccl] =
        ["libcuda.so.1", "libnccl.so.2"].map(|name| unsafe { Library::new(name) }.ok());
    let findings = Findings {
        version: env!("CARGO_PKG_VERSION"),
        simd: cpu::Level::best().name(),
        cores: super::ranks::cores(),
        cuda_driver: driver
            .as_ref()
            .and_then(|driver| version(driver, "cuDriverGetVersion"))
            .map(|v| format!("{}.{}", v / 1000, v % 1000 / 10)),
        gpus: driver.as_ref().and_then(gpus).unwrap_or_default(),
        nccl: nccl
            .as_ref()
            .and_then(|nccl| version(nccl, "ncclGetVersion"))
            .map(|v| format!("{}.{}.{}", v / 10000, v % 10000 / 100, v % 100)),
    };
    // The driver starts threads, whose code must stay loaded.
    std::mem::forget((driver, nccl));

    print(&findings, json, |findings| {
        let or_missing = |found: &Option<String>, file: &str| {
            found.clone().unwrap_or_else(|| format!("not found ({file})"))
        };
        table([
            ["gradhook".into(), findings.version.into()],
            ["SIMD".into(), findings.simd.into()],
            ["cores".into(), findings.cores.to_string()],
            ["CUDA driver".into(), or_missing(&findings.cuda_driver, "libcuda.so.1")],
            ["GPUs".into(), crate::text::list(&findings.gpus)],
            ["NCCL".into(), or_missing(&findings.nccl, "libnccl.so.2")],
        ])
    })
}

fn version(library: &Library, function: &str) -> Option<c_int> {
    let mut version = 0;
    // SAFETY: both version functions take an `int *`, and return 0 on success.
    let status = unsafe {
        library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(function.as_bytes()).ok()?(
            &mut version,
        )
    };
    (status == 0).then_some(version)
}

fn gpus(driver: &Library) -> Option<Vec<String>> {
    let succeeded = |status: c_int| (status == 0).then_some(());
    // SAFETY: the signatures are those in cuda.h, and each pointer is to enough memory.
    unsafe {
        succeeded(driver.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit").ok()?(0))?;
        let mut count = 0;
        succeeded(driver
            .get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount")
            .ok()?(&mut count))?;
        let get =
            driver.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet").ok()?;
        let get_name = driver
            .get::<unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int>(b"cuDeviceGetName")
            .ok()?;
        let name = |ordinal| {
            let (mut device, mut name) = (0, [0u8; 256]);
            succeeded(get(&mut device, ordinal))?;
            succeeded(get_name(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
            Some(CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into_owned())
        };
        (0..count).map(name).collect()
    }
}
