//! Keeps a node's ranks in step. They meet at each bucket and at the end of the step, and so hear
//! of what has happened among each other's peers with no exchange between nodes.
//!
//! An error that a rank's peers all have is *relayed* to its node, which gives it to every rank. One
//! that arises in a node is first relayed to the peers.
//!
//! A group of buckets is recorded only once it is whole, and groups are the same on all ranks.
//! Otherwise one rank could wait for its peers while they wait for their nodes.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Dispatcher;
use super::layers::{Measures, add_measures};
use crate::agreement::{Control, Position};
use crate::backend::LossScale;
use crate::job::pace::Pace;
use crate::topology::Inside;
use crate::transport::SharedTransport;
use crate::{Error, Result};

pub struct Node {
    pub control: Control,
    /// See [`Topology::owners`](crate::topology::Topology::owners).
    pub(super) owners: Option<Vec<usize>>,
    /// This rank knows of a step that was not applied, and has yet to tell its node.
    pub(super) has_void_step: bool,
    /// The error that is on its way out has reached the node already.
    has_heard: bool,
    /// In a step in which some of its ranks have run out of data, the others' loss scale.
    loss_scale: Option<f32>,
}

/// What a rank tells its node after its work with its peers.
#[derive(Serialize, Deserialize)]
struct Summary {
    pace: Pace,
    has_state: bool,
    ranks_that_lost_state: BTreeSet<usize>,
    measures: Measures,
}

impl Node {
    pub fn new(transport: SharedTransport, owners: Option<Vec<usize>>) -> Self {
        Self {
            control: Control::new(transport),
            owners,
            has_void_step: false,
            has_heard: false,
            loss_scale: None,
        }
    }
}

impl Dispatcher {
    /// Waits for all ranks, and brings out a fault from the last plan.
    pub fn barrier(&mut self, position: &Position) -> Result<()> {
        let met = self.meet(position, Ok(())).and_then(|()| {
            self.group.lane()?.wait()?;
            self.group.control(true).barrier(position)
        });
        self.conclude(position, met)
    }

    /// Gives all ranks the outcome of something that peers have done together between steps.
    pub fn conclude(&mut self, position: &Position, outcome: Result<()>) -> Result<()> {
        let concluded = outcome.and_then(|()| self.sum_up(position, Ok(())));
        let concluded = concluded.map_err(|error| self.tell_node(error));
        self.group.lanes.remember(concluded)
    }

    /// Before a bucket is recorded. An error is one that all peers have.
    pub(super) fn enter_node(&mut self, index: usize) -> Result<()> {
        if self.node.is_none() || self.arrivals[index].has_met_node {
            return Ok(());
        }
        if self.is_step_new {
            self.note_faults_of_last_step(self.arrivals[index].bucket.loss_scale.is_some());
        }
        let (position, mean) = (self.arrivals[index].position.clone(), self.plan_node_mean(index));
        match (&mean, self.arrivals[index].bucket.used.is_some()) {
            (Ok(_), true) => self.pool_marks(index, &position)?,
            (own, _) => self.meet(&position, own.as_ref().map(drop).map_err(Error::clone))?,
        }
        self.arrivals[index].has_met_node = true;
        self.share_loss_scale(index, &position)?;
        mean?.map_or(Ok(()), |mean| self.run_in_node(mean))
    }

    /// A rank that has run out of data still compresses its share of the node's mean. Its own
    /// scaler has stood still since, so it takes the scale of a rank that goes on.
    fn share_loss_scale(&mut self, index: usize, position: &Position) -> Result<()> {
        let bucket = &self.arrivals[index].bucket;
        let (is_shadow, is_averaged) = (bucket.is_shadow, self.job.topology.inside == Inside::Host);
        let Some(own) = bucket.loss_scale.filter(|_| is_averaged) else { return Ok(()) };
        if index == 0 {
            let mut scales = Vec::new();
            // Reading a scale on the GPU waits for it, so only these steps do.
            if self.share_in_node(position, Ok(is_shadow))?.contains(&true) {
                let read = self.group.lane().and_then(|lane| {
                    lane.wait()?;
                    // SAFETY: the bucket borrows its loss scale.
                    unsafe { own.read(&mut *lane.backend) }
                });
                scales =
                    self.share_in_node(position, read.map(|own| (!is_shadow).then_some(own)))?;
            }
            let scale = scales.into_iter().flatten().next();
            self.node.iter_mut().for_each(|node| node.loss_scale = scale);
        }
        if let Some(scale) =
            self.node.as_ref().and_then(|node| node.loss_scale.filter(|_| is_shadow))
        {
            self.arrivals[index].bucket.loss_scale = Some(LossScale::Value(scale));
        }
        Ok(())
    }

    /// After the node's ranks have met.
    fn share_in_node<T: Serialize + DeserializeOwned>(
        &mut self,
        position: &Position,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.exchange_in_node(position, |node| node.share(own)?.map(|shared| all = shared))?;
        Ok(all)
    }

    /// After the step's buckets have run. An error is one that all peers have.
    pub(super) fn leave_node(&mut self, position: &Position) -> Result<()> {
        let gathers = self.plan_node_gathers();
        self.sum_up(position, gathers.as_ref().map(drop).map_err(Error::clone))?;
        gathers?.into_iter().try_for_each(|gather| self.run_in_node(gather))
    }

    /// Makes an error that all peers have into one that all ranks have.
    pub(super) fn tell_node(&mut self, error: Error) -> Error {
        let position = self.position("a failure");
        let Some(node) = &mut self.node else { return error };
        if std::mem::take(&mut node.has_heard) {
            return error;
        }
        node.control.relay(&position, error, self.group.control.refusals())
    }

    /// Takes this rank's turn with an error. Returns what all ranks get, and how many refused.
    pub(super) fn refuse_everywhere(&mut self, position: &Position, own: Error) -> (Error, usize) {
        let error = match self.node {
            Some(_) => self.exchange_in_node(position, |node| Err(node.refuse(position, own))),
            None => Err::<(), _>(self.group.control(false).refuse(position, own)),
        };
        let has_heard = self.node.as_ref().is_some_and(|node| node.has_heard);
        let refusals = if has_heard { 0 } else { self.group.control.refusals() };
        (self.tell_node(error.err().unwrap_or_else(super::in_mid_step)), refusals)
    }

    /// Whether the last error was some rank's refusal.
    pub(super) fn was_refused(&self) -> bool {
        self.node.as_ref().map_or(&self.group.control, |node| &node.control).refusals() > 0
    }

    fn meet(&mut self, position: &Position, own: Result<()>) -> Result<()> {
        self.exchange_in_node(position, |node| match own {
            Ok(()) => node.barrier(position),
            Err(error) => Err(node.fail(position, error)),
        })
    }

    /// A parameter counts as used if any rank of the node has used it.
    fn pool_marks(&mut self, index: usize, position: &Position) -> Result<()> {
        let mut marks = vec![false; self.job.parameters.len()];
        self.arrivals[index].bucket.mark_used(&mut marks);
        self.exchange_in_node(position, |node| node.marked_anywhere(position, &mut marks))?;
        let bucket = &mut self.arrivals[index].bucket;
        bucket.used = Some(bucket.parameters.iter().map(|&index| marks[index]).collect());
        Ok(())
    }

    fn sum_up(&mut self, position: &Position, own: Result<()>) -> Result<()> {
        self.meet(position, own)?;
        let Some(node) = &mut self.node else { return Ok(()) };
        let lost = &mut self.group.control.ranks_that_lost_state;
        let (pace, has_state) = (self.job.pace, !self.is_stateless);
        let measures = std::mem::take(&mut self.measures);
        let own = Summary { pace, has_state, ranks_that_lost_state: lost.clone(), measures };
        let all = node.control.share(Ok(own))??;
        // On a lone node, every rank has measured the whole model.
        let parts = if self.job.topology.is_exact() { 1 } else { all.len() };
        all.iter()
            .take(parts)
            .for_each(|summary| add_measures(&mut self.measures, &summary.measures));
        lost.extend(all.iter().flat_map(|summary| &summary.ranks_that_lost_state));
        if !self.arrivals.is_empty() {
            self.is_stateless = !all.iter().any(|summary| summary.has_state);
            self.job.pace =
                all.iter().map(|summary| summary.pace).reduce(Pace::beside).unwrap_or(pace);
        }
        Ok(())
    }

    pub(super) fn exchange_in_node(
        &mut self,
        position: &Position,
        exchange: impl FnOnce(&mut Control) -> Result<()>,
    ) -> Result<()> {
        let Some(Node { control, has_void_step, has_heard, .. }) = &mut self.node else {
            return Ok(());
        };
        control.suspects_state = std::mem::take(has_void_step);
        let outcome = exchange(control);
        let suspects_state = std::mem::take(&mut control.suspects_state);
        self.group.control.suspects_state |= suspects_state && !self.is_stateless;
        outcome.map_err(|error| {
            *has_heard = control.was_relayed();
            match *has_heard {
                true => error,
                false => self.group.control.relay(position, error, control.refusals()),
            }
        })
    }
}
