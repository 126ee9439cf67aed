//! What ranks agree on, apart from failures.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::Topic;
use super::gather::{gather, groups};
use super::header::{HAS_STATE, IS_REPEATABLE, Phase};
use super::{Agreed, Among, Comm, Decision, Local, Proposal};
use crate::stats::timed;
use crate::{DType, Error, Operator, text};

impl Comm {
    /// Waits for the other ranks, and brings out their failures.
    pub(crate) fn barrier(&mut self, among: Among) -> Agreed<()> {
        self.exchange(among, Topic::Number(Phase::Barrier, 0)).map(drop)
    }

    /// Ends work among peers so that all ranks hear of a failure in it before they go on.
    pub(crate) fn all_succeed(&mut self, own: Local<()>) -> Agreed<()> {
        self.agree(Among::Peers, own)?;
        self.barrier(Among::Peers)?;
        self.hear_from_all()
    }

    /// After a barrier, gives every rank's value.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        among: Among,
        own: T,
    ) -> Agreed<Vec<T>> {
        let Some(transport) = self.transport(among) else { return Ok(vec![own]) };
        let gathered = gather(&mut **transport.lock(), &own);
        self.agree(among, gathered)
    }

    /// The same for as many bytes from each peer.
    pub(crate) fn gather_bytes(&mut self, own: &[u8]) -> Agreed<Vec<u8>> {
        let mut all = vec![0; own.len() * self.peers.transport.world_size];
        let gathered = self.peers.transport.lock().all_gather(own, &mut all);
        self.agree(Among::Peers, gathered.map(|()| all))
    }

    /// After a barrier at both levels, gives the values of all the job's ranks, one after another.
    pub(crate) fn gather_from_world<T: bytemuck::Pod>(&mut self, own: &[T]) -> Agreed<Vec<T>> {
        let mut all = vec![T::zeroed(); own.len() * self.world.world_size];
        let (sent, received) = (bytemuck::cast_slice(own), bytemuck::cast_slice_mut(&mut all));
        let gathered = self.world.lock().all_gather(sent, received);
        self.peers.stats.control_bytes += sent.len() as u64;
        self.or_abort(gathered.map(|()| all))
    }

    /// After work among peers, gives the values of the node's ranks, and brings out their failures.
    pub(crate) fn gather_in_node<T: Serialize + DeserializeOwned>(
        &mut self,
        own: T,
    ) -> Agreed<Vec<T>> {
        self.barrier(Among::Node)?;
        let all = self.gather(Among::Node, (own, self.facts.ranks_that_lost_state.clone()))?;
        let (values, losers): (_, Vec<_>) = all.into_iter().unzip();
        self.facts.ranks_that_lost_state.extend(losers.into_iter().flatten());
        Ok(values)
    }

    /// After a barrier, replaces each number by its sum over peers.
    pub(crate) fn sum(&mut self, numbers: &mut [f32]) -> Agreed<()> {
        let (bytes, peers): (&mut [u8], _) = (bytemuck::cast_slice_mut(numbers), &mut self.peers);
        if bytes.is_empty() {
            return Ok(());
        }
        peers.stats.control_bytes += bytes.len() as u64;
        let sum = || peers.transport.lock().all_reduce(bytes, DType::F32, Operator::Sum);
        let summed = timed(&mut peers.stats.seconds.agree, sum);
        self.agree(Among::Peers, summed)
    }

    pub(crate) fn propose(&mut self, proposals: &[Proposal]) -> Agreed<Decision> {
        self.exchange(Among::Peers, Topic::Plans(proposals))
    }

    /// Agrees on the whole step, if all peers are going to repeat the same signature.
    pub(crate) fn propose_step(
        &mut self,
        signature: Option<u64>,
        may_fall_back: bool,
    ) -> Agreed<()> {
        self.may_fall_back = may_fall_back;
        let own = signature.map_or(0, |digest| digest.max(1));
        self.exchange(Among::Peers, Topic::Number(Phase::Opening, own))?;
        self.is_step_agreed = own != 0 && self.peers.numbers().all(|other| other == own);
        Ok(())
    }

    /// The largest of the peers' numbers, if all want to look at the state now. If not, they all
    /// will before the next step.
    pub(crate) fn all_inspect(&mut self, own: u8) -> Agreed<Option<u8>> {
        self.exchange(Among::Peers, Topic::Number(Phase::Inspection, own.into()))?;
        let all_do =
            self.peers.headers.iter().all(|header| header.phase == Phase::Inspection as u8);
        Ok(self.peers.numbers().max().filter(|_| all_do).map(|number| number as u8))
    }

    /// Turns whether this rank has used each of the model's parameters into whether any has.
    pub(crate) fn used_anywhere(&mut self, among: Among, used: &mut [bool]) -> Agreed<()> {
        if self.channel(among).used_mask.is_empty() {
            // Headers must have one size on all ranks, so all must be known to be here.
            self.exchange(among, Topic::Number(Phase::UsedMask, 0))?;
        }
        let byte = |bits: &[bool]| bits.iter().rfold(0, |byte, &bit| byte << 1 | u8::from(bit));
        self.channel(among).used_mask = used.chunks(8).map(byte).collect();
        self.exchange(among, Topic::Number(Phase::UsedMask, 0))?;
        let any = self.channel(among).union_of_masks();
        for (index, is_used) in used.iter_mut().enumerate() {
            *is_used = any[index / 8] >> (index % 8) & 1 != 0;
        }
        Ok(())
    }

    /// Fails the hook unless all ranks that have a checksum of their result have the same.
    pub(crate) fn compare_results(&mut self, among: Among, checksum: Option<u64>) -> Agreed<()> {
        let own = checksum.map_or(0, |checksum| checksum.max(1));
        self.exchange(among, Topic::Number(Phase::Barrier, own))?;
        let channel = self.channel(among);
        let mut groups = groups(channel.transport.names.iter().copied().zip(channel.numbers()));
        groups.retain(|&(checksum, _)| checksum != 0);
        let [(_, odd), .., (_, usual)] = &groups[..] else { return Ok(()) };
        let message = format!(
            "the hook {} gave {} another result than {} at step {}, so the replicas may have drifted apart since the last check; go on from one rank's weights, and test the hook with `gradhook check`",
            self.position.hook,
            text::ranks(odd),
            text::ranks(usual),
            self.position.step
        );
        Err(self.spread(among, Error::Hook(message), false))
    }

    /// This and the next two are as of the peers' last exchange.
    pub(crate) fn most_scratch_bytes(&self) -> u64 {
        self.peers.headers.iter().map(|header| header.scratch_bytes).max().unwrap_or(0)
    }

    pub(crate) fn any_has_state(&self) -> bool {
        self.peers.headers.iter().any(|header| header.facts & HAS_STATE != 0)
    }

    pub(crate) fn all_are_repeatable(&self) -> bool {
        self.peers.headers.iter().all(|header| header.facts & IS_REPEATABLE != 0)
    }

    /// Tells all ranks of a step that was not applied. A node's ranks take that up together.
    pub(crate) fn suspect_state(&mut self, suspects: bool) {
        let facts = if self.has_node() { &mut self.node_facts } else { &mut self.facts };
        facts.suspects_state |= suspects;
    }

    /// Whether the last step was not applied, and the state has not been looked at since.
    pub(crate) fn suspects_state(&self) -> bool {
        self.facts.suspects_state || self.node_facts.suspects_state
    }

    pub(crate) fn set_suspects_state(&mut self, suspects: bool) {
        (self.facts.suspects_state, self.node_facts.suspects_state) = (false, false);
        self.suspect_state(suspects);
    }
}
