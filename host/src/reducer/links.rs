//! Makes the transports that a topology needs, from the one that joins all ranks.

use crate::topology::{Inside, Topology};
use crate::transport::SharedTransport;
use crate::{Result, Transport};

/// Adds a route for device memory to a transport that will carry gradients.
pub type ForDevice<'a> = &'a mut dyn FnMut(Box<dyn Transport>) -> Result<Box<dyn Transport>>;

pub struct Links {
    /// For what all ranks do together between steps.
    pub world: SharedTransport,
    /// For agreements among peers.
    pub control: SharedTransport,
    /// Among peers, one for each lane.
    pub data: Vec<SharedTransport>,
    pub node: Option<SharedTransport>,
}

impl Links {
    /// With no `lanes`, data shares the transport of the agreements.
    pub fn connect(
        mut world: Box<dyn Transport>,
        topology: &Topology,
        lanes: usize,
        for_device: ForDevice,
    ) -> Result<Self> {
        let (peers, node_ranks) = (topology.peers(), topology.node_ranks());
        let mut split = |ranks: &[usize], has_gradients: bool| {
            let part = world.split(ranks)?;
            let part = if has_gradients { for_device(part)? } else { part };
            Ok(SharedTransport::among(part, ranks))
        };
        let mut data = (0..lanes).map(|_| split(&peers, true)).collect::<Result<Vec<_>>>()?;
        let (control, node) = match node_ranks.len() {
            1 => (None, None),
            _ => (
                Some(split(&peers, lanes == 0)?),
                Some(split(node_ranks, topology.inside == Inside::Host)?),
            ),
        };
        let has_gradients = control.is_none() && lanes == 0;
        let world = SharedTransport::new(if has_gradients { for_device(world)? } else { world });
        let control = control.unwrap_or_else(|| world.clone());
        data.extend((lanes == 0).then(|| control.clone()));
        Ok(Self { world, control, data, node })
    }
}
