//! Graphs: kernels and memsets that one call launches.
//!
//! They are built node by node. Capturing the stream would also take in what other threads put
//! on it.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUDA_MEMSET_NODE_PARAMS, CUgraph, CUgraphNode};

use super::library::{self as cu, check};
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
    handle: CUgraph,
    last_node: Option<CUgraphNode>,
}

impl Template {
    fn new(context: Context) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: it only writes the handle.
        check(unsafe { cu::cuGraphCreate(&mut handle, 0) }, "create a graph")?;
        Ok(Self { context, handle, last_node: None })
    }

    /// # Safety
    ///
    /// A kernel must take the node's four arguments.
    unsafe fn append(&mut self, node: Node) -> Result<()> {
        let (graph, mut added) = (self.handle, null_mut());
        let (after, count) = match &self.last_node {
            Some(last) => (&raw const *last, 1),
            None => (std::ptr::null(), 0),
        };
        let code = match node {
            Node::Zero { address, bytes } => {
                let params = CUDA_MEMSET_NODE_PARAMS {
                    dst: address as _,
                    pitch: 0,
                    value: 0,
                    elementSize: 1,
                    width: bytes,
                    height: 1,
                };
                let context = self.context.handle as _;
                // SAFETY: the graph and its last node are live.
                unsafe {
                    cu::cuGraphAddMemsetNode(&mut added, graph, after, count, &params, context)
                }
            }
            Node::Kernel { function, blocks, threads, mut arguments } => {
                let mut places =
                    arguments.each_mut().map(|value| (&raw mut *value).cast::<c_void>());
                let params = CUDA_KERNEL_NODE_PARAMS {
                    func: function.0 as _,
                    gridDimX: blocks,
                    gridDimY: 1,
                    gridDimZ: 1,
                    blockDimX: threads,
                    blockDimY: 1,
                    blockDimZ: 1,
                    sharedMemBytes: 0,
                    kernelParams: places.as_mut_ptr(),
                    extra: null_mut(),
                    kern: null_mut(),
                    ctx: null_mut(),
                };
                // SAFETY: as above, and the driver copies the arguments before it returns.
                unsafe { cu::cuGraphAddKernelNode_v2(&mut added, graph, after, count, &params) }
            }
        };
        check(code, "add to a graph").map(|()| self.last_node = Some(added))
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: it is this value's own, and what was instantiated from it doesn't need it.
        unsafe { cu::cuGraphDestroy(self.handle) };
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
        let context = stream.context;
        let (mut template, mut handle) = (Template::new(context)?, null_mut());
        // SAFETY: the caller vouches for the nodes, and the template and the stream are live.
        unsafe {
            nodes.into_iter().try_for_each(|node| template.append(node))?;
            let code = cu::cuGraphInstantiateWithFlags(&mut handle, template.handle, 0);
            check(code, "instantiate a graph")?;
            let graph = Self { context, handle: handle as usize };
            // The first launch would do this, and could then be the one to run out of memory.
            check(cu::cuGraphUpload(handle, stream.raw()), "upload a graph")?;
            Ok(graph)
        }
    }

    /// # Safety
    ///
    /// Its nodes must still be as [`Stream::enqueue`] needs.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for the nodes, and no other thread has the graph.
        check(unsafe { cu::cuGraphLaunch(self.handle as _, stream.raw()) }, "launch a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: it is this value's own. The driver lets queued launches finish first.
            unsafe { cu::cuGraphExecDestroy(self.handle as _) };
        }
    }
}
