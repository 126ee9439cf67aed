//! `gradhook doctor`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::output::print;
use crate::backend::{cpu, cuda};
use crate::nccl::nccl_version;
use crate::text::{self, table};

/// What NVRTC is tried for on a machine with no GPU, such as a login node: an H100.
const USUAL_CAPABILITY: [i32; 2] = [9, 0];

#[derive(Serialize)]
struct Diagnosis {
    version: &'static str,
    simd: &'static str,
    cores: usize,
    /// The newest CUDA version that the driver supports.
    cuda_driver: Option<String>,
    gpus: Vec<cuda::Gpu>,
    /// Why the first GPU can't be used.
    cuda_problem: Option<String>,
    nvrtc: Option<String>,
    /// Why kernels can't be compiled for the first GPU.
    nvrtc_problem: Option<String>,
    nccl: Option<String>,
    nccl_problem: Option<String>,
    /// Each one's addresses, by the name that `GLOO_SOCKET_IFNAME` and `NCCL_SOCKET_IFNAME` take.
    interfaces: BTreeMap<String, Vec<String>>,
}

pub fn doctor(json: bool) -> anyhow::Result<()> {
    let (nccl, nvrtc) = (nccl_version(), nvrtc_version());
    let findings = Diagnosis {
        version: env!("CARGO_PKG_VERSION"),
        simd: cpu::Level::best()?.name(),
        cores: super::ranks::cores(),
        cuda_driver: cuda::driver_version().map(cuda::version_text),
        gpus: cuda::gpus().unwrap_or_default(),
        cuda_problem: cuda::Cuda::new(0, &Default::default()).err().map(|error| error.to_string()),
        nvrtc_problem: nvrtc.as_ref().err().cloned(),
        nvrtc: nvrtc.ok(),
        nccl_problem: nccl.as_ref().err().map(ToString::to_string),
        nccl: nccl.ok(),
        interfaces: interfaces(),
    };
    print(&findings, json, |findings| table(findings.rows()))
}

fn interfaces() -> BTreeMap<String, Vec<String>> {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for interface in if_addrs::get_if_addrs().unwrap_or_default() {
        by_name.entry(interface.name.clone()).or_default().push(interface.ip().to_string());
    }
    by_name
}

/// Compiles a kernel, and loads it if there is a GPU.
fn nvrtc_version() -> Result<String, String> {
    let context = cuda::Context::get(0).ok();
    let capability = context.map_or(USUAL_CAPABILITY, |context| context.capability());
    let nvrtc = cuda::Nvrtc::find(capability)?;
    let cubin = nvrtc.compile(r#"extern "C" __global__ void nothing() {}"#, capability);
    let loaded = cubin.and_then(|cubin| match context {
        Some(context) => context.load(&cubin)?.function(c"nothing").map(drop),
        None => Ok(()),
    });
    loaded.map(|()| nvrtc.version()).map_err(|error| error.to_string())
}

impl Diagnosis {
    fn rows(&self) -> Vec<[String; 2]> {
        let row = |label: &str, value: Option<&str>, otherwise: &str| {
            [label.into(), value.unwrap_or(otherwise).into()]
        };
        let mut rows = vec![
            ["gradhook".into(), self.version.into()],
            ["SIMD".into(), self.simd.into()],
            ["cores".into(), self.cores.to_string()],
            row("CUDA driver", self.cuda_driver.as_deref(), "not found"),
        ];
        for (ordinal, gpu) in self.gpus.iter().enumerate() {
            let ([major, minor], gib) = (gpu.compute_capability, gpu.memory_bytes >> 30);
            let about = format!("{}, {gib} GiB, compute capability {major}.{minor}", gpu.name);
            rows.push([format!("GPU {ordinal}"), about]);
        }
        rows.push(row("CUDA kernels", self.cuda_problem.as_deref(), "loaded on GPU 0"));
        rows.push(row("NVRTC", self.nvrtc.as_deref().or(self.nvrtc_problem.as_deref()), ""));
        rows.push(row("NCCL", self.nccl.as_deref().or(self.nccl_problem.as_deref()), ""));
        for (name, addresses) in &self.interfaces {
            rows.push([format!("interface {}", text::printable(name)), addresses.join(", ")]);
        }
        rows
    }
}
