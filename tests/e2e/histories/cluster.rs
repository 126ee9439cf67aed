//! A job in any layout, seen as one model with one mean residual.

use std::time::Duration;

use gradhook::engine::{Location, Shard};
use gradhook::{Between, LocalTransport, Reducer};

use crate::support::*;

/// Like `MIXED`, but a scalar has no axis to shard. Some shards of `[1]` are empty.
pub const SHAPES: &[&[usize]] = &[&[37, 53], &[37], &[16, 3, 3, 3], &[1], &[3, 4], &[64, 9]];

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Ranks(usize),
    Nodes { nodes: usize, each: usize },
    UnequalNodes(&'static [usize]),
    Shards { replicas: usize, shards: usize },
}

pub const LAYOUTS: [Layout; 11] = [
    Layout::Ranks(2),
    Layout::Ranks(3),
    Layout::Ranks(4),
    Layout::Nodes { nodes: 2, each: 2 },
    Layout::Nodes { nodes: 3, each: 2 },
    Layout::Nodes { nodes: 1, each: 2 },
    Layout::Nodes { nodes: 1, each: 4 },
    Layout::Shards { replicas: 2, shards: 2 },
    Layout::Shards { replicas: 2, shards: 3 },
    Layout::UnequalNodes(&[1, 3]),
    Layout::UnequalNodes(&[3, 2]),
];

pub struct Cluster {
    pub layout: Layout,
    /// The ranks that have the same shard, and where its elements lie in the whole model.
    shards: Vec<(Group, Vec<usize>)>,
}

impl Cluster {
    pub fn new(config: &Config, layout: Layout) -> Self {
        let whole = |group| vec![(group, Vec::from_iter(0..span(SHAPES.len() - 1).end))];
        let shards = match layout {
            Layout::Ranks(ranks) => whole(Group::new(config, &model(SHAPES), ranks)),
            Layout::Nodes { nodes, each } => {
                let config = config.clone().between(Between::Nodes);
                let settings = Settings::default().ranks_per_node(each);
                whole(
                    Group::with_settings(&config, &model(SHAPES), nodes * each, settings).unwrap(),
                )
            }
            Layout::UnequalNodes(sizes) => whole(Group::in_nodes_of(config, &model(SHAPES), sizes)),
            Layout::Shards { replicas, shards } => on_mesh(config, replicas, shards),
        };
        Self { layout, shards }
    }

    pub fn each(&mut self, work: impl Fn(usize, &mut Reducer) + Sync) {
        on_threads(self.shards.iter_mut().flat_map(|(group, _)| &mut group.ranks), work);
    }

    pub fn world_size(&self) -> usize {
        self.shards.len() * self.shards[0].0.ranks.len()
    }

    pub fn set_buckets(&mut self, buckets: &[Vec<usize>]) {
        self.shards.iter_mut().for_each(|(group, _)| group.buckets = buckets.into());
    }

    /// The whole model's, for each replica of the weights.
    pub fn gradients(&self, seed: u64) -> Vec<Vec<f32>> {
        gradients(&model(SHAPES), self.shards[0].0.ranks.len(), seed)
    }

    /// The whole model's result. All replicas must have the same bits of it.
    pub fn step(&mut self, inputs: &[Vec<f32>]) -> Vec<f32> {
        let parts = on_threads(&mut self.shards, |_, (group, places)| {
            let part = |input: &Vec<f32>| Vec::from_iter(places.iter().map(|&at| input[at]));
            group.step(&Vec::from_iter(inputs.iter().map(part)))
        });
        let mut result = vec![0.0; inputs[0].len()];
        for ((_, places), part) in self.shards.iter().zip(parts) {
            places.iter().zip(part).for_each(|(&at, value)| result[at] = value);
        }
        result
    }

    /// Each rank's term of the whole model's mean residual.
    pub fn residual_terms(&mut self) -> Vec<Vec<f64>> {
        self.terms_of(&["residual", "<payout>"])
    }

    pub fn terms_of(&mut self, slots: &[&str]) -> Vec<Vec<f64>> {
        let copies = match self.layout {
            Layout::Nodes { nodes: nodes @ 2.., .. } => nodes,
            Layout::UnequalNodes(sizes) => sizes.len(),
            _ => self.shards[0].0.ranks.len(),
        };
        let mut terms = Vec::new();
        for (group, places) in &mut self.shards {
            for residual in group.sums_of(slots) {
                let mut term = vec![0.0; span(SHAPES.len() - 1).end];
                places
                    .iter()
                    .zip(residual)
                    .for_each(|(&at, value)| term[at] = value / copies as f64);
                terms.push(term);
            }
        }
        terms
    }
}

/// Where a parameter lies in the whole model.
pub fn span(index: usize) -> std::ops::Range<usize> {
    let total = |shapes: &[&[usize]]| shapes.iter().map(|it| it.iter().product::<usize>()).sum();
    total(&SHAPES[..index])..total(&SHAPES[..=index])
}

/// Rows are cut as FSDP2 cuts them. Those that have one shard are ranks in a row.
fn on_mesh(config: &Config, replicas: usize, shards: usize) -> Vec<(Group, Vec<usize>)> {
    let cut = |shard: usize| {
        let (mut parameters, mut places) = (Vec::new(), Vec::new());
        for (index, shape) in SHAPES.iter().enumerate() {
            let (whole_size, width) = (shape[0], shape[1..].iter().product::<usize>());
            let [start, end] =
                [shard, shard + 1].map(|at| whole_size.min(at * whole_size.div_ceil(shards)));
            let own = [&[end - start], &shape[1..]].concat();
            let own = Parameter::new(format!("p{index}"), &own, DType::F32);
            parameters.push(own.with_shard(Shard { axis: 0, start, whole_size }));
            places.extend(span(index).skip(start * width).take((end - start) * width));
        }
        (parameters, places)
    };
    let transports = LocalTransport::group(replicas * shards, Duration::from_secs(30)).unwrap();
    let mut reducers = on_threads(transports, |rank, transport| {
        let (shard, replica) = (rank / replicas, rank % replicas);
        let location = Location::Mesh {
            shards: (0..shards).map(|shard| shard * replicas + replica).collect(),
            replicas: (0..replicas).map(|replica| shard * replicas + replica).collect(),
        };
        let settings = Settings::default().locate(location, false);
        Reducer::new(config, &cut(shard).0, transport, settings).unwrap()
    });
    let group = |shard| {
        let mut group = Group::new(&builtin("dense"), &model(SHAPES), 1);
        let (parameters, places) = cut(shard);
        (group.parameters, group.ranks) = (parameters, reducers.drain(..replicas).collect());
        (group, places)
    };
    (0..shards).map(group).collect()
}
