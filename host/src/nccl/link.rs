//! A plan's messages as NCCL's collectives.

use std::sync::Arc;

use super::api::{self, Api, Code, IN_PROGRESS, SUCCESS};
use super::communicator::Communicator;
use super::watchdog::Watchdog;
use crate::message::{Message, Pattern};
use crate::transport::DeviceLink;
use crate::{DType, Result};

pub struct NcclLink {
    _watchdog: Watchdog,
    pub communicator: Arc<Communicator>,
}

impl NcclLink {
    pub fn new(communicator: Communicator) -> Result<Self> {
        let communicator = Arc::new(communicator);
        Ok(Self { _watchdog: Watchdog::start(communicator.clone())?, communicator })
    }
}

impl DeviceLink for NcclLink {
    unsafe fn enqueue(&mut self, message: &Message, stream: usize) -> Result<()> {
        let Communicator { api, size, .. } = *self.communicator;
        if message.send_bytes == 0 {
            return self.communicator.check();
        }
        // SAFETY: `launch` gives a live handle, and the caller vouches for the rest.
        unsafe {
            self.communicator.launch(stream, |handle| start(api, handle, size, message, stream))
        }
    }

    fn wait(&mut self, is_done: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        self.communicator.wait(is_done)
    }
}

/// # Safety
///
/// The handle, the stream and the message's memory must be live.
unsafe fn start(api: &Api, handle: usize, size: usize, message: &Message, stream: usize) -> Code {
    let &Message { pattern, dtype, send, send_bytes, receive, .. } = message;
    // Only a reduction cares what the bytes mean.
    let bytes = api::dtype(DType::U8);
    // SAFETY: the counts are those of the message.
    unsafe {
        match pattern {
            Pattern::AllReduce(operator) => {
                let (count, operator) = (send_bytes / dtype.size(), api::operator(operator));
                (api.all_reduce)(send, receive, count, api::dtype(dtype), operator, handle, stream)
            }
            Pattern::AllGather => {
                (api.all_gather)(send, receive, send_bytes, bytes, handle, stream)
            }
            Pattern::Broadcast { root } => {
                (api.broadcast)(send, receive, send_bytes, bytes, root as _, handle, stream)
            }
            Pattern::AllToAll => {
                let part = send_bytes / size;
                let mut code = (api.group_start)();
                for peer in 0..size {
                    for (call, start) in [(api.send, send), (api.receive, receive)] {
                        if matches!(code, SUCCESS | IN_PROGRESS) {
                            code =
                                call(start + peer * part, part, bytes, peer as _, handle, stream);
                        }
                    }
                }
                // Even after a failure: an open group would swallow this thread's later calls.
                let ended = (api.group_end)();
                if matches!(code, SUCCESS | IN_PROGRESS) { ended } else { code }
            }
        }
    }
}
