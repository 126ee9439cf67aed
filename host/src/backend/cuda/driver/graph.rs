//! Graphs: kernels and memsets that one call launches.
//!
//! They are built node by node. Capturing the stream would also take in what other threads put
//! on it.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::api::{KernelNodeParams, MemsetNodeParams};
use super::{Context, Function, Stream};
use crate::Result;

/// Work for the GPU, which can go in a graph or straight on a stream.
#[derive(Clone, Copy)]
pub enum Node {
    Zero { address: usize, bytes: usize },
    Kernel { function: Function, blocks: u32, threads: u32, arguments: [usize; 4] },
}

/// A `CUgraph`, which is only needed until it is instantiated.
struct Template {
    context: Context,
    handle: usize,
    last_node: Option<usize>,
}

impl Template {
    fn new(context: Context) -> Result<Self> {
        let (api, mut handle) = (context.api, 0);
        // SAFETY: it only writes the handle.
        api.check(unsafe { (api.create_graph)(&mut handle, 0) }, "create a graph")?;
        Ok(Self { context, handle, last_node: None })
    }

    /// # Safety
    ///
    /// A kernel must take the node's four arguments.
    unsafe fn append(&mut self, node: Node) -> Result<()> {
        let (api, mut added) = (self.context.api, 0);
        let (after, count) = match &self.last_node {
            Some(last) => (&raw const *last, 1),
            None => (std::ptr::null(), 0),
        };
        let code = match node {
            Node::Zero { address, bytes } => {
                let params = MemsetNodeParams {
                    address,
                    pitch: 0,
                    value: 0,
                    element_bytes: 1,
                    width: bytes,
                    height: 1,
                };
                let context = self.context.handle;
                // SAFETY: the graph and its last node are live.
                unsafe { (api.add_memset)(&mut added, self.handle, after, count, &params, context) }
            }
            Node::Kernel { function, blocks, threads, mut arguments } => {
                let mut places =
                    arguments.each_mut().map(|value| (&raw mut *value).cast::<c_void>());
                let params = KernelNodeParams {
                    function: function.0,
                    grid: [blocks, 1, 1],
                    block: [threads, 1, 1],
                    shared_bytes: 0,
                    arguments: places.as_mut_ptr(),
                    extra: null_mut(),
                    kernel: 0,
                    context: 0,
                };
                // SAFETY: as above, and the driver copies the arguments before it returns.
                unsafe { (api.add_kernel)(&mut added, self.handle, after, count, &params) }
            }
        };
        api.check(code, "add to a graph").map(|()| self.last_node = Some(added))
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: it is this value's own, and what was instantiated from it doesn't need it.
        unsafe { (self.context.api.destroy_graph)(self.handle) };
    }
}

/// A `CUgraphExec`. Its methods need the context to be entered, but any thread may drop it.
pub struct Graph {
    context: Context,
    handle: usize,
}

impl Graph {
    /// The nodes run one after another.
    ///
    /// # Safety
    ///
    /// Each must be as [`Stream::enqueue`] needs.
    pub unsafe fn new(stream: &Stream, nodes: impl IntoIterator<Item = Node>) -> Result<Self> {
        let context @ Context { api, .. } = stream.context;
        let (mut template, mut handle) = (Template::new(context)?, 0);
        // SAFETY: the caller vouches for the nodes, and the template and the stream are live.
        unsafe {
            nodes.into_iter().try_for_each(|node| template.append(node))?;
            api.check((api.instantiate)(&mut handle, template.handle, 0), "instantiate a graph")?;
            let graph = Self { context, handle };
            // The first launch would do this, and could then be the one to run out of memory.
            api.check((api.upload_graph)(handle, stream.handle), "upload a graph")?;
            Ok(graph)
        }
    }

    /// # Safety
    ///
    /// Its nodes must still be as [`Stream::enqueue`] needs.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        let api = self.context.api;
        // SAFETY: the caller vouches for the nodes, and no other thread has the graph.
        api.check(unsafe { (api.launch_graph)(self.handle, stream.handle) }, "launch a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: it is this value's own. The driver lets queued launches finish first.
            unsafe { (self.context.api.destroy_instance)(self.handle) };
        }
    }
}
