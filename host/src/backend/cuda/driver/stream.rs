//! Streams and events.

use std::ffi::{c_uint, c_void};

use super::api::{Api, Code, NOT_READY};
use super::{Context, Function, Node};
use crate::Result;

/// `CU_STREAM_NON_BLOCKING`: the stream does not wait for the default stream.
const NON_BLOCKING: c_uint = 1;
/// `CU_EVENT_DISABLE_TIMING`, which makes an event cheaper.
const DISABLE_TIMING: c_uint = 2;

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
        let context @ Context { api, .. } = Context::get(ordinal)?;
        let (_entered, mut handle) = (context.enter()?, borrowed.unwrap_or(0));
        if borrowed.is_none() {
            // SAFETY: it only writes the handle.
            let code = unsafe { (api.create_stream)(&mut handle, NON_BLOCKING) };
            api.check(code, "create a stream")?;
        }
        Ok(Self { context, handle, is_borrowed: borrowed.is_some() })
    }

    pub fn synchronize(&self) -> Result<()> {
        let api = self.context.api;
        // SAFETY: the stream is live.
        api.check(unsafe { (api.synchronize_stream)(self.handle) }, "finish its work")
    }

    pub fn is_idle(&self) -> Result<bool> {
        let api = self.context.api;
        // SAFETY: the stream is live.
        is_done(api, unsafe { (api.query_stream)(self.handle) })
    }

    pub unsafe fn zero(&self, address: usize, bytes: usize) -> Result<()> {
        let api = self.context.api;
        // SAFETY: the caller vouches for the memory.
        api.check(unsafe { (api.set_bytes)(address, 0, bytes, self.handle) }, "clear memory")
    }

    pub unsafe fn set_word(&self, address: usize, word: u32) -> Result<()> {
        let api = self.context.api;
        // SAFETY: the caller vouches for the memory.
        api.check(unsafe { (api.set_words)(address, word, 1, self.handle) }, "set memory")
    }

    pub unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        let api = self.context.api;
        // SAFETY: the caller vouches for the memory.
        api.check(unsafe { (api.copy)(to, from, bytes, self.handle) }, "copy memory")
    }

    /// This may wait for the stream, unless `from` is pinned.
    pub unsafe fn upload(&self, to: usize, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let api = self.context.api;
        // SAFETY: the caller vouches for the memory.
        api.check(unsafe { (api.upload)(to, from.as_ptr(), from.len(), self.handle) }, "take data")
    }

    /// This may wait for the stream, unless `to` is pinned.
    pub unsafe fn download(&self, to: &mut [u8], from: usize) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        let api = self.context.api;
        // SAFETY: the caller vouches for the memory.
        let code = unsafe { (api.download)(to.as_mut_ptr(), from, to.len(), self.handle) };
        api.check(code, "return data")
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
        let (api, extra) = (self.context.api, std::ptr::null_mut());
        let mut places = arguments.each_mut().map(|value| (&raw mut *value).cast::<c_void>());
        let places = places.as_mut_ptr();
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        let code = unsafe {
            (api.launch)(function.0, blocks, 1, 1, threads, 1, 1, 0, self.handle, places, extra)
        };
        api.check(code, "launch a kernel")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let (false, Ok(_entered)) = (self.is_borrowed, self.context.enter()) {
            // SAFETY: it is this value's own. The driver lets queued work finish.
            unsafe { (self.context.api.destroy_stream)(self.handle) };
        }
    }
}

fn is_done(api: &Api, code: Code) -> Result<bool> {
    match code {
        NOT_READY => Ok(false),
        code => api.check(code, "finish its work").map(|()| true),
    }
}

/// A place in a stream. Its methods need the context to be entered.
pub struct Event {
    api: &'static Api,
    handle: usize,
}

impl Event {
    pub fn new() -> Result<Self> {
        let (api, mut handle) = (Api::get()?, 0);
        // SAFETY: it only writes the handle.
        api.check(unsafe { (api.create_event)(&mut handle, DISABLE_TIMING) }, "create an event")?;
        Ok(Self { api, handle })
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
        self.api.check(unsafe { (self.api.record_event)(self.handle, stream) }, "record an event")
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: it is live.
        is_done(self.api, unsafe { (self.api.query_event)(self.handle) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it is live.
        self.api.check(unsafe { (self.api.synchronize_event)(self.handle) }, "finish its work")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is this value's own.
        unsafe { (self.api.destroy_event)(self.handle) };
    }
}
