//! Where a job compresses if it doesn't say.
//!
//! A ring all-reduce crosses a node's link once however many ranks the node has. With other
//! collectives each rank sends over that link, so a hook that uses them runs between nodes.

use serde::{Deserialize, Serialize};

use super::{Reducer, Settings};
use crate::comm::{Cluster, gather};
use crate::route::{dry_run, load_hooks};
use crate::topology::Topology;
use crate::{Between, Config, Error, Level, Parameter, Result, Transport, text};

/// What a rank has found of the hooks, on the share that it would have between nodes.
#[derive(Serialize, Deserialize)]
struct Vote {
    /// None if they failed.
    gathers: Option<bool>,
    obstacle: Option<String>,
}

impl Vote {
    fn new(config: &Config, model: &[Parameter], nodes: &Topology, settings: &Settings) -> Self {
        match dry_run(config, settings.silent_job(model, nodes.clone())) {
            Ok(found) => {
                let obstacle = found.has_undividable_state.then(|| {
                    "it keeps state that a node's ranks could not divide among them".into()
                });
                Self { gathers: Some(found.gathers), obstacle }
            }
            Err(error) => {
                Self { gathers: None, obstacle: Some(format!("it fails there: {error}")) }
            }
        }
    }
}

/// Whether a job that has not chosen is to compress between nodes. All ranks get the same answer,
/// which is no if any has no job. `obstacle` is the caller's reason against nodes on this rank.
pub fn prefers_nodes(
    job: Result<(&Config, &[Parameter])>,
    obstacle: Option<String>,
    world: &mut dyn Transport,
    settings: &Settings,
) -> Result<bool> {
    let place = job.clone().map(|(config, _)| (config.between, settings.location.clone()));
    let nodes = Cluster::gather(world, place)?.ok().and_then(|cluster| cluster.unchosen_nodes());
    let (Some(nodes), Ok((config, model))) = (nodes, job) else { return Ok(false) };
    let mut own = Vote::new(config, model, &nodes, settings);
    own.obstacle = own.obstacle.or(obstacle);
    let votes = gather(world, &own)?;
    let gathers = votes.iter().any(|vote| vote.gathers == Some(true));
    // Unless it is known to gather, only a failure is worth a word.
    let mut relevant = votes.into_iter().filter(|vote| gathers || vote.gathers.is_none());
    let obstacle = relevant.find_map(|vote| vote.obstacle);
    if !gathers && (obstacle.is_none() || !loads_between_ranks(config, model, &nodes, settings)) {
        return Ok(false);
    }
    let would = if gathers { "would" } else { "might" };
    let cluster = in_words(&nodes);
    let (level, message) = match &obstacle {
        None => (Level::Info, format!("on {cluster}, this hook compresses between nodes")),
        Some(obstacle) => (
            Level::Warning,
            format!(
                "on {cluster}, this hook {would} send less between nodes, but stays between ranks since {obstacle}; set `between` to choose"
            ),
        ),
    };
    if nodes.rank == 0 {
        (settings.logger)(level, &text::printable(&message));
    }
    Ok(obstacle.is_none())
}

/// If not, the job is about to fail with an error of its own.
fn loads_between_ranks(
    config: &Config,
    model: &[Parameter],
    nodes: &Topology,
    settings: &Settings,
) -> bool {
    let flat = Topology::flat(nodes.rank, nodes.world_size());
    load_hooks(config, settings.silent_job(model, flat)).is_ok()
}

fn in_words(nodes: &Topology) -> String {
    let (count, fewest) = (nodes.nodes.len(), nodes.shares());
    match nodes.nodes.iter().map(Vec::len).max().filter(|&most| most > fewest) {
        Some(most) => format!("{count} nodes of {fewest} to {most} ranks"),
        None => format!("{count} nodes of {fewest} ranks"),
    }
}

impl Reducer {
    /// A swap can't change where the job compresses.
    pub(super) fn check_between(&self, config: &Config) -> Result<()> {
        match config.between {
            Some(Between::Ranks) if self.unchosen_nodes.is_some() => Ok(()),
            Some(between) if between != self.between => Err(Error::Config(format!(
                "{}this job compresses between {}, which a swap can't change; save, and load the checkpoint in a new job",
                config.cite("hook.between"),
                self.between
            ))),
            _ => Ok(()),
        }
    }

    /// After a swap, says if the job's first hook has put it where the new config would not.
    pub(super) fn warn_of_other_between(&mut self) -> Result<()> {
        let Some(nodes) = &self.unchosen_nodes else { return Ok(()) };
        let (config, model) = (&self.rt.router.hooks.config, &self.rt.job.parameters);
        let cluster = in_words(nodes);
        let (is_misplaced, message) = match self.between {
            Between::Nodes => (
                config.between == Some(Between::Ranks),
                "the new config says between = \"ranks\", but a swap can't change that, and the job goes on between nodes; to keep it between ranks, start it with between=\"ranks\"".into(),
            ),
            Between::Ranks => (
                config.between.is_none() && Vote::new(config, model, nodes, &self.settings).gathers == Some(true),
                format!(
                    "on {cluster}, the new hook would send less between nodes, but a swap can't change where the job compresses; start it with between=\"nodes\", or with this hook"
                ),
            ),
        };
        let is_misplaced = self.share("a swap", Ok(is_misplaced))?.contains(&true);
        if is_misplaced && self.rt.comm.world.rank == 0 {
            self.warn_once(message);
        }
        Ok(())
    }
}
