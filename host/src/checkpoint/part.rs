//! Which part of the model a rank has the state of, when a node's ranks divide it.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::Parameter;
use crate::job::Job;
use crate::parameter::MOST_CUT_AXES;
use crate::topology::Inside;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// The ranks that together have one copy of the state, for each copy.
    pub replicas: Vec<Vec<usize>>,
    /// By parameter. One that the rank has nothing of is left out.
    pub regions: BTreeMap<String, Region>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Region {
    Whole,
    Slice {
        axis: usize,
        start: usize,
        len: usize,
    },
    /// The axis, start and length of each of several slices.
    Block([Option<[usize; 3]>; MOST_CUT_AXES]),
}

impl Part {
    /// None if every rank has the state of the whole model.
    pub fn of(job: &Job) -> Option<Self> {
        let topology = &job.topology;
        let own = job.parameters.iter().zip(&job.share).filter(|(_, is_own)| **is_own);
        (topology.inside != Inside::Nothing && !topology.is_exact()).then(|| Self {
            replicas: topology.nodes.clone(),
            regions: own.map(|(each, _)| (each.name().into(), Region::of(each))).collect(),
        })
    }

    pub fn digest(&self) -> u64 {
        xxh3_64(&serde_json::to_vec(self).unwrap_or_default())
    }

    pub fn region(part: Option<&Self>, parameter: &str) -> Option<Region> {
        part.map_or(Some(Region::Whole), |part| part.regions.get(parameter).copied())
    }
}

impl Region {
    fn of(parameter: &Parameter) -> Self {
        let len = |axis: usize| parameter.shape()[axis];
        let cuts = parameter.cuts().filter(|cut| len(cut.axis) < cut.whole_size);
        let mut slices = Vec::from_iter(cuts.map(|cut| [cut.axis, cut.start, len(cut.axis)]));
        slices.sort_unstable();
        match slices[..] {
            [] => Self::Whole,
            [[axis, start, len]] => Self::Slice { axis, start, len },
            _ => Self::Block(std::array::from_fn(|at| slices.get(at).copied())),
        }
    }

    /// Its indices along each axis of a parameter of this shape.
    pub fn bounds(self, shape: &[usize]) -> Vec<Range<usize>> {
        let along = |(this, &size)| match self {
            Self::Slice { axis, start, len } if axis == this => start..start.saturating_add(len),
            Self::Block(slices) => (slices.into_iter().flatten())
                .find(|&[axis, ..]| axis == this)
                .map_or(0..size, |[_, start, len]| start..start.saturating_add(len)),
            _ => 0..size,
        };
        shape.iter().enumerate().map(along).collect()
    }
}
