//! The CUDA backend from the outside. It runs on the stand-in, or with `GRADHOOK_TEST_GPU=1` on
//! this machine's GPUs. Single ops are in the library's conformance suite.

mod command;
mod counts;
mod failures;
mod graphs;
mod high_ranks;
mod hooks;
mod kernels;
mod libraries;
mod nodes;
mod payouts;
mod rejoin;
#[path = "../cuda-standin/support.rs"]
mod standin;
#[allow(dead_code, unused_imports)]
#[path = "../e2e/support/mod.rs"]
mod support;
mod traffic;

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use cudarc::driver::CudaContext;
use gradhook::{Device, LocalTransport, NcclTransport, Reducer};
use support::{Config, Group, Parameter, Settings, on_threads};

const TIMEOUT: Duration = Duration::from_secs(120);

/// How ranks on GPUs reach each other.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    /// Each has a GPU of its own.
    Nccl,
    /// All share the first GPU.
    MainMemory,
}

impl Link {
    /// NCCL, if there are GPUs enough.
    fn best_for(ranks: usize) -> Self {
        standin::load();
        if CudaContext::device_count().unwrap() as usize >= ranks {
            return Self::Nccl;
        }
        standin::skip("too few GPUs for NCCL, so its ranks share one");
        Self::MainMemory
    }
}

/// A group whose ranks close together, since NCCL waits for peers when it closes.
struct Closing(Group);

impl Drop for Closing {
    fn drop(&mut self) {
        on_threads(self.0.ranks.drain(..), |_, reducer| drop(reducer));
    }
}

impl Deref for Closing {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.0
    }
}

impl DerefMut for Closing {
    fn deref_mut(&mut self) -> &mut Group {
        &mut self.0
    }
}

fn on_gpus(config: &Config, model: &[Parameter], ranks: usize, link: Link) -> Closing {
    standin::load();
    let mut group = Group::new(config, model, ranks);
    group.ranks = on_threads(LocalTransport::group(ranks, TIMEOUT).unwrap(), |rank, local| {
        // No built-in may outgrow a generated kernel, with any shapes, dtype or options.
        let logger = |_, text: &str| assert!(!text.contains("too long for one kernel"), "{text}");
        let on = |gpu| Settings::default().device(Device::Cuda(gpu)).logger(logger);
        match link {
            Link::Nccl => {
                let nccl = NcclTransport::connect(local, rank, TIMEOUT).unwrap();
                Reducer::new(config, model, nccl, on(rank)).unwrap()
            }
            Link::MainMemory => Reducer::new(config, model, local, on(0)).unwrap(),
        }
    });
    Closing(group)
}
