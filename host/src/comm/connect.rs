//! Makes the transports that a topology needs, from the one that joins all ranks.

use serde::{Deserialize, Serialize};

use super::Comm;
use super::abort_timer::PATIENCE;
use super::channel::Channel;
use super::gather::{gather, require_same};
use super::spares::Spares;
use crate::topology::{Inside, Topology};
use crate::transport::SharedTransport;
use crate::{Result, Transport};

/// Adds a route for device memory to a transport that will carry gradients.
pub type ForDevice<'a> = &'a mut dyn FnMut(Box<dyn Transport>) -> Result<Box<dyn Transport>>;

/// What ranks must know of each other before they connect their GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// Where gradients lie and how they travel, in words. Ranks that differ in this would wait for
    /// each other in different places.
    pub route: String,
    /// Streams must order two NCCL communicators. That takes calls, so all ranks do it or none.
    pub must_order: bool,
    /// The size at which the caller's usual buckets end. DDP gives all ranks those of rank 0.
    pub bucket_bytes: usize,
}

impl Setup {
    /// The one that all ranks take. None if any is not ready, which it tells of when it joins.
    pub fn common(world: &mut dyn Transport, own: Option<Self>) -> Result<Option<Self>> {
        let Some(all) = gather(world, &own)?.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        require_same(all.iter().map(|setup| setup.route.clone()), "set all ranks up alike")?;
        let must_order = all.iter().any(|setup| setup.must_order);
        Ok(all.into_iter().next().map(|first| Self { must_order, ..first }))
    }
}

impl Comm {
    /// With no `lanes`, data shares the transport of the agreements.
    pub(crate) fn connect(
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
        // A rank that is alone in its node then has that level too, so all follow one protocol.
        let (control, node) = match topology.has_inner_level() {
            false => (None, None),
            true => (
                Some(split(&peers, lanes == 0)?),
                Some(split(node_ranks, topology.inside == Inside::Host)?),
            ),
        };
        let has_gradients = control.is_none() && lanes == 0;
        let world = SharedTransport::new(if has_gradients { for_device(world)? } else { world });
        let control = control.unwrap_or_else(|| world.clone());
        data.extend((lanes == 0).then(|| control.clone()));
        let (peers, node) = (Channel::new(control), node.map(Channel::new));
        Ok(Self { data, peers, node, spares: Spares::of(topology), ..Self::flat(world) })
    }

    /// One level, with no lane.
    pub(crate) fn flat(world: SharedTransport) -> Self {
        Self {
            peers: Channel::new(world.clone()),
            world,
            data: Vec::new(),
            position: Default::default(),
            facts: Default::default(),
            is_step_agreed: false,
            may_fall_back: false,
            is_stateless: false,
            patience: PATIENCE,
            node: None,
            node_facts: Default::default(),
            spares: Spares::default(),
            failure: None,
        }
    }
}
