//! Streams and events.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;
use cudarc::driver::sys::{CUevent, CUresult, CUstream};

use super::library::{self as cu, check};
use super::{Context, Function, Node};
use crate::Result;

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
        let (_entered, mut handle) = (context.enter()?, borrowed.unwrap_or(0) as CUstream);
        if borrowed.is_none() {
            // SAFETY: it only writes the handle.
            let code = unsafe { cu::cuStreamCreate(&mut handle, CU_STREAM_NON_BLOCKING as _) };
            check(code, "create a stream")?;
        }
        Ok(Self { context, handle: handle as usize, is_borrowed: borrowed.is_some() })
    }

    pub(super) fn raw(&self) -> CUstream {
        self.handle as _
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check(unsafe { cu::cuStreamSynchronize(self.raw()) }, "finish its work")
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        is_done(unsafe { cu::cuStreamQuery(self.raw()) })
    }

    pub unsafe fn zero(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        check(unsafe { cu::cuMemsetD8Async(address as _, 0, bytes, self.raw()) }, "clear memory")
    }

    pub unsafe fn set_word(&self, address: usize, word: u32) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        check(unsafe { cu::cuMemsetD32Async(address as _, word, 1, self.raw()) }, "set memory")
    }

    pub unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        let code = unsafe { cu::cuMemcpyDtoDAsync_v2(to as _, from as _, bytes, self.raw()) };
        check(code, "copy memory")
    }

    /// This may wait for the stream, unless `from` is pinned.
    pub unsafe fn upload(&self, to: usize, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let (start, bytes) = (from.as_ptr().cast(), from.len());
        // SAFETY: the caller vouches for the memory.
        check(unsafe { cu::cuMemcpyHtoDAsync_v2(to as _, start, bytes, self.raw()) }, "take data")
    }

    /// This may wait for the stream, unless `to` is pinned.
    pub unsafe fn download(&self, to: &mut [u8], from: usize) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        let (start, bytes) = (to.as_mut_ptr().cast(), to.len());
        // SAFETY: the caller vouches for the memory.
        let code = unsafe { cu::cuMemcpyDtoHAsync_v2(start, from as _, bytes, self.raw()) };
        check(code, "return data")
    }

    /// A kernel must take the node's four arguments, and all that it reaches through them must be
    /// on the device.
    pub unsafe fn enqueue(&self, node: Node) -> Result<()> {
        // SAFETY: the caller vouches for the node.
        unsafe {
            match node {
                Node::Zero { address, bytes } => self.zero(address, bytes),
                Node::Kernel { function, blocks, threads, arguments } => {
                    self.launch(function, blocks, threads, arguments)
                }
            }
        }
    }

    unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        mut arguments: [usize; 4],
    ) -> Result<()> {
        let (kernel, stream, extra) = (function.0 as _, self.raw(), null_mut());
        let mut places = arguments.each_mut().map(|value| (&raw mut *value).cast::<c_void>());
        let places = places.as_mut_ptr();
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        let code = unsafe {
            cu::cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, places, extra)
        };
        check(code, "launch a kernel")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let (false, Ok(_entered)) = (self.is_borrowed, self.context.enter()) {
            // SAFETY: it is this value's own. The driver lets queued work finish.
            unsafe { cu::cuStreamDestroy_v2(self.raw()) };
        }
    }
}

fn is_done(code: CUresult) -> Result<bool> {
    match code {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        code => check(code, "finish its work").map(|()| true),
    }
}

/// A place in a stream. Its methods need the context to be entered.
pub struct Event {
    handle: usize,
}

impl Event {
    pub fn new() -> Result<Self> {
        cu::load()?;
        let mut handle = null_mut();
        // SAFETY: it only writes the handle.
        let code = unsafe { cu::cuEventCreate(&mut handle, CU_EVENT_DISABLE_TIMING as _) };
        check(code, "create an event")?;
        Ok(Self { handle: handle as usize })
    }

    fn raw(&self) -> CUevent {
        self.handle as _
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
        check(unsafe { cu::cuEventRecord(self.raw(), stream as _) }, "record an event")
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: it is live.
        is_done(unsafe { cu::cuEventQuery(self.raw()) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it is live.
        check(unsafe { cu::cuEventSynchronize(self.raw()) }, "finish its work")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is this value's own.
        unsafe { cu::cuEventDestroy_v2(self.raw()) };
    }
}
