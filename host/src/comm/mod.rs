//! A rank's connection to the others: its transports, and whether the job has failed.
//!
//! A failure spreads in the headers that ranks exchange anyway. A rank that hears of it at one level
//! relays it at the other, so each node and each set of peers has one failed exchange.

mod abort_timer;
mod channel;
mod connect;
mod difference;
mod error;
mod gather;
mod header;
mod location;
mod spares;
mod topics;
mod verify;

use std::time::Duration;

pub use channel::{Position, Proposal};
pub use connect::{ForDevice, Setup};
pub use difference::{Activity, calls_digest};
pub use error::{Agreed, AgreedError, Local, LocalError};
pub use gather::{gather, share};
pub use header::Decision;
pub use location::{Cluster, Location};
pub use verify::{Manifest, verify};

use crate::transport::SharedTransport;
use crate::{Error, Result, Stats};
use abort_timer::with_abort_timer;
use channel::{Channel, Facts, Topic};
use error::is_the_hooks;
use header::{FAILED, REFUSED, RELAYED};

/// The ranks that take part in an exchange.
#[derive(Clone, Copy, PartialEq)]
pub enum Among {
    /// Those that run the hook together. With one level, that is all ranks.
    Peers,
    /// Those of this rank's node.
    Node,
}

/// Once it has failed it sends nothing more, and every call returns that failure.
#[doc(hidden)]
pub struct Comm {
    /// For what all ranks do together between steps.
    pub(crate) world: SharedTransport,
    /// Among peers, one for each lane.
    pub(crate) data: Vec<SharedTransport>,
    /// These two go into the next header.
    pub(crate) position: Position,
    pub(crate) facts: Facts,
    /// Peers have agreed on the whole step, and launch its collectives with no further header.
    pub(crate) is_step_agreed: bool,
    /// No rank had any state in the last step.
    pub(crate) is_stateless: bool,
    /// How long a rank that has failed in an agreed step waits for its peers to fail too.
    pub(crate) patience: Duration,
    /// In the agreed step.
    may_fall_back: bool,
    peers: Channel,
    /// None with one level.
    node: Option<Channel>,
    spares: spares::Spares,
    /// For the node's next header. Only a suspicion goes there.
    node_facts: Facts,
    failure: Option<AgreedError>,
}

impl Comm {
    /// Gives this rank's error to all ranks, in place of the header that those `among` expect next.
    /// Success costs no exchange. It is the only way from a local error to an agreed one:
    ///
    /// ```
    /// use gradhook::engine::{AgreedError, Among, Comm, LocalError};
    ///
    /// fn step(comm: &mut Comm, own: Result<(), LocalError>) -> Result<(), AgreedError> {
    ///     comm.agree(Among::Peers, own)?;
    ///     Ok(())
    /// }
    /// ```
    ///
    /// ```compile_fail,E0277
    /// use gradhook::engine::{AgreedError, Among, Comm, LocalError};
    ///
    /// fn step(comm: &mut Comm, own: Result<(), LocalError>) -> Result<(), AgreedError> {
    ///     own?;
    ///     Ok(())
    /// }
    /// ```
    pub fn agree<T>(&mut self, among: Among, own: Result<T, impl Into<LocalError>>) -> Agreed<T> {
        let LocalError { error, is_in_collectives } = match own {
            Ok(value) => return Ok(value),
            Err(own) => own.into(),
        };
        Err(match &self.failure {
            // It may be that failure itself, which has crossed the sandbox as a plain error.
            Some(failure) if !is_in_collectives => failure.clone(),
            _ if is_in_collectives || matches!(error, Error::Transport(_)) => self.abort(error),
            // A spare can tell only its node, whose next header may be the step's last.
            _ if among == Among::Peers && self.spares.include_this_rank => {
                self.report(Among::Node, error, REFUSED, 0)
            }
            _ => self.report(among, error, FAILED, 0),
        })
    }

    /// For the node's last exchange of a step. Other nodes may have returned their results by then, so
    /// it is too late to fall back.
    pub(crate) fn agree_at_end<T>(&mut self, own: Result<T>) -> Agreed<T> {
        own.map_err(|error| self.report(Among::Node, error, REFUSED, 0))
    }

    /// Takes this rank's turn with an error in place of a bucket, and returns what all ranks get.
    /// If they have all refused, the job can go on.
    pub(crate) fn refuse(&mut self, error: Error) -> AgreedError {
        let refused = self.report(Among::Node, error, REFUSED, 0);
        self.failure.take_if(|failure| failure.refusals == self.world.world_size);
        refused
    }

    /// For an error that no header could carry, such as that of a collective on [`Self::world`].
    pub(crate) fn or_abort<T>(&mut self, own: Result<T>) -> Agreed<T> {
        own.map_err(|error| self.abort(error))
    }

    pub(crate) fn check(&self) -> Agreed<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Goes on after a failure that [allows a fallback](AgreedError::allows_fallback).
    pub(crate) fn recover(&mut self) {
        self.failure.take_if(|failure| failure.allows_fallback());
    }

    /// None for the node, with one level.
    pub(crate) fn transport(&self, among: Among) -> Option<&SharedTransport> {
        let channel = if among == Among::Peers { Some(&self.peers) } else { self.node.as_ref() };
        channel.map(|channel| &channel.transport)
    }

    pub(crate) fn has_node(&self) -> bool {
        self.node.is_some()
    }

    /// Inside a node only the time counts.
    pub(crate) fn stats(&self) -> Stats {
        let mut stats = self.peers.stats.clone();
        stats.seconds.agree += self.node.as_ref().map_or(0.0, |node| node.stats.seconds.agree);
        stats
    }

    pub(crate) fn reset_stats(&mut self) {
        self.node.iter_mut().chain([&mut self.peers]).for_each(|all| all.stats = Stats::default());
    }

    fn channel(&mut self, among: Among) -> &mut Channel {
        self.node.as_mut().filter(|_| among == Among::Node).unwrap_or(&mut self.peers)
    }

    /// Every header goes through here. With one level, a node has nothing to exchange.
    fn exchange(&mut self, among: Among, topic: Topic) -> Agreed<Decision> {
        self.check()?;
        let is_relay = matches!(topic, Topic::Error(_, RELAYED, _));
        let Self { peers, position, facts, node_facts, .. } = self;
        let outcome = match (among, &mut self.node, &topic) {
            (Among::Peers, _, Topic::Error(error, ..)) if self.is_step_agreed => {
                let own = error.clone();
                let exchange = || peers.exchange(position, facts, topic).ok();
                with_abort_timer(&self.data, &own, self.patience, exchange).flatten().ok_or(own)
            }
            (Among::Peers, ..) => peers.exchange(position, facts, topic),
            (Among::Node, None, _) => return Ok(Decision::Run),
            (Among::Node, Some(node), _) => {
                let outcome = node.exchange(position, node_facts, topic);
                facts.suspects_state |=
                    std::mem::take(node_facts).suspects_state && !self.is_stateless;
                outcome
            }
        };
        let verdict = outcome.map_err(|error| self.abort(error))?;
        verdict.map_err(|error| self.spread(among, error, is_relay))
    }

    /// Sends an error as the next header. In an agreed step, only peers that have failed too read it,
    /// which is worth waiting for only if the job could then go on.
    fn report(&mut self, among: Among, error: Error, failed: u8, refusals: usize) -> AgreedError {
        let among = if self.has_node() { among } else { Among::Peers };
        let may_go_on =
            failed == REFUSED || refusals > 0 || self.may_fall_back && is_the_hooks(&error);
        let has_peers = among == Among::Peers && self.peers.transport.world_size > 1;
        if has_peers && self.is_step_agreed && !may_go_on {
            return self.abort(error);
        }
        let sent = self.exchange(among, Topic::Error(error.clone(), failed, refusals));
        sent.err().unwrap_or_else(|| self.abort(error))
    }

    /// Makes an error that the ranks `among` have into one that all have.
    fn spread(&mut self, among: Among, error: Error, has_relayed: bool) -> AgreedError {
        let channel = self.channel(among);
        if channel.is_out_of_step {
            return self.abort(error);
        }
        let (refusals, is_second_hand) = (channel.refusals(), channel.was_relayed());
        // Peers that are in an agreed step all hear from their nodes at the same bucket.
        let is_known = has_relayed || among == Among::Node && is_second_hand && self.is_step_agreed;
        self.is_step_agreed &= among == Among::Node && !is_known;
        if is_known || !self.has_node() {
            return self.failure.insert(AgreedError { error, refusals, is_final: false }).clone();
        }
        let other = if among == Among::Node { Among::Peers } else { Among::Node };
        // Refusals add up to all ranks only if each node tells of its own.
        let refusals = if is_second_hand { refusals.min(1) } else { refusals };
        let relayed = self.report(other, error, RELAYED, refusals);
        if among == Among::Node && !is_second_hand { self.tell_spares(relayed) } else { relayed }
    }

    /// Gives up all transports, so that no rank waits for this one.
    fn abort(&mut self, error: Error) -> AgreedError {
        let control = self.node.iter().chain([&self.peers]).map(|channel| &channel.transport);
        // Those for data come last, since a lane may be in a collective, which this waits for.
        control.chain([&self.world]).chain(&self.data).for_each(|each| each.abort(&error));
        // A lane's own failure may come to light after the transport error that it has caused.
        let is_transports = |error: &Error| matches!(error, Error::Transport(_));
        let first = self.failure.take().map(|first| first.error);
        let first = first.filter(|first| !is_transports(first) || is_transports(&error));
        self.stop(first.unwrap_or(error))
    }

    /// For an error that all ranks have already, and after which the job can't go on.
    pub(crate) fn stop(&mut self, error: Error) -> AgreedError {
        self.failure.insert(AgreedError { error, refusals: 0, is_final: true }).clone()
    }
}
