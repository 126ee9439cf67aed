//! Runs the host on a `Gpu` of the package: PyTorch's stream, allocator and NCCL group.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gradhook::engine::{Allocator, DeviceLink, Memory, Message, Pattern};
use gradhook::{DType, Error, Operator, Result, Settings, Transport};
use pyo3::prelude::*;

use crate::link::Interruption;

#[derive(FromPyObject)]
struct GpuSpec {
    ordinal: usize,
    stream_handle: usize,
    route: String,
    must_order: bool,
}

pub struct Gpu {
    spec: GpuSpec,
    pytorch: PyTorch,
}

impl Gpu {
    pub fn new(gpu: &Bound<PyAny>, interruption: Interruption) -> PyResult<Self> {
        let pytorch =
            PyTorch { gpu: Arc::new(gpu.clone().unbind()), tensors: Arc::default(), interruption };
        Ok(Self { spec: gpu.extract()?, pytorch })
    }

    pub fn apply(&self, settings: Settings) -> Settings {
        let GpuSpec { ordinal, stream_handle, .. } = self.spec;
        // SAFETY: PyTorch's streams last as long as the process, and its allocator gives memory
        // that is freed in that stream's order.
        unsafe { settings.on_stream(ordinal, stream_handle, Arc::new(self.pytorch.clone())) }
    }

    pub fn ordinal(&self) -> usize {
        self.spec.ordinal
    }

    /// Its route in words, and whether streams must order two communicators.
    pub fn route(&self) -> (&'static str, bool) {
        let words = match &*self.spec.route {
            "nccl" => "gradients on a GPU and transport=\"nccl\"",
            "group" => "gradients on a GPU and transport=\"torch\"",
            _ => "gradients on a GPU and a group without NCCL",
        };
        (words, self.spec.must_order)
    }

    /// Adds the route for GPU memory to `host`. All ranks must have the same one.
    pub fn connect(
        &self,
        host: Box<dyn Transport>,
        must_order: bool,
        timeout: Arc<Mutex<Duration>>,
    ) -> Result<Box<dyn Transport>> {
        self.pytorch
            .call(Error::Transport, |gpu| gpu.call_method1("connect", (must_order,)).map(drop))?;
        let GpuSpec { ordinal, ref route, .. } = self.spec;
        Ok(match &**route {
            "nccl" => Box::new(gradhook::NcclTransport::over(host, ordinal, timeout)?),
            "group" => Box::new(GroupTransport { host, pytorch: self.pytorch.clone() }),
            _ => host,
        })
    }
}

/// Each allocation's tensor and size, by its address. PyTorch's collectives take only tensors.
#[derive(Default)]
struct Tensors(Mutex<BTreeMap<usize, (Py<PyAny>, usize)>>);

/// A tensor, an offset in it and a size, or else `None`, an address in a bucket and a size.
type Region = (Option<Py<PyAny>>, usize, usize);

impl Tensors {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<usize, (Py<PyAny>, usize)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn locate(&self, py: Python, address: usize, bytes: usize) -> Region {
        match self.lock().range(..=address).next_back() {
            Some((start, (tensor, size))) if address - start < *size => {
                (Some(tensor.clone_ref(py)), address - start, bytes)
            }
            _ => (None, address, bytes),
        }
    }
}

struct Block {
    address: usize,
    tensors: Arc<Tensors>,
}

impl Memory for Block {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // Freeing a tensor can run Python code, so the lock goes first.
        let tensor = self.tensors.lock().remove(&self.address);
        drop(tensor);
    }
}

#[derive(Clone)]
struct PyTorch {
    gpu: Arc<Py<PyAny>>,
    tensors: Arc<Tensors>,
    interruption: Interruption,
}

impl PyTorch {
    fn call<T>(
        &self,
        kind: fn(String) -> Error,
        call: impl FnOnce(&Bound<PyAny>) -> PyResult<T>,
    ) -> Result<T> {
        self.interruption.call(&self.gpu, "work on the GPU", kind, call)
    }
}

impl Allocator for PyTorch {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let (tensor, address) = self.call(Error::OutOfMemory, |gpu| {
            let tensor = gpu.call_method1("allocate", (bytes,))?;
            let address = tensor.call_method0("data_ptr")?.extract()?;
            Ok((tensor.unbind(), address))
        })?;
        self.tensors.lock().insert(address, (tensor, bytes));
        Ok(Box::new(Block { address, tensors: self.tensors.clone() }))
    }
}

impl DeviceLink for PyTorch {
    /// The stream is the package's own, which it has made PyTorch's current one.
    unsafe fn enqueue(&mut self, message: &Message, _stream: usize) -> Result<()> {
        if message.send_bytes == 0 {
            return Ok(());
        }
        self.call(Error::Transport, |gpu| {
            let send = self.tensors.locate(gpu.py(), message.send, message.send_bytes);
            let receive = || self.tensors.locate(gpu.py(), message.receive, message.receive_bytes);
            let started = match message.pattern {
                Pattern::AllReduce(operator) => {
                    let (dtype, is_max) = (message.dtype.to_string(), operator == Operator::Max);
                    gpu.call_method1("all_reduce", (send, dtype, is_max))
                }
                Pattern::AllGather => gpu.call_method1("all_gather", (send, receive())),
                Pattern::AllToAll => gpu.call_method1("all_to_all", (send, receive())),
                Pattern::Broadcast { root } => gpu.call_method1("broadcast", (send, root)),
            };
            started.map(drop)
        })
    }

    fn wait(&mut self, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        while !is_done()? {
            self.call(Error::Transport, |gpu| gpu.call_method0("wait").map(drop))?;
        }
        Ok(())
    }
}

/// Main memory goes through `host`, and GPU memory through the model's process group.
struct GroupTransport {
    host: Box<dyn Transport>,
    pytorch: PyTorch,
}

impl Transport for GroupTransport {
    fn rank(&self) -> usize {
        self.host.rank()
    }

    fn world_size(&self) -> usize {
        self.host.world_size()
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, operator: Operator) -> Result<()> {
        self.host.all_reduce(data, dtype, operator)
    }

    fn all_gather(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.host.all_gather(send, receive)
    }

    fn all_to_all(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.host.all_to_all(send, receive)
    }

    fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<()> {
        self.host.broadcast(data, root)
    }

    /// The process group is the model's, and stays as it is.
    fn abort(&mut self, error: &Error) {
        self.host.abort(error);
    }

    fn device_link(&mut self) -> Option<&mut dyn DeviceLink> {
        Some(&mut self.pytorch)
    }
}
