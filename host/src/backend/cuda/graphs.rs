//! Decides when a segment gets a graph, and keeps those that it has.

use smallvec::SmallVec;

use super::driver::Graph;

/// Making a graph costs several runs' launches, so the first two runs do without.
const RUNS_WITHOUT: u32 = 2;
/// For one segment. Buckets that wait together can share a plan, and then each needs its own.
const MOST_GRAPHS: usize = 64;
/// A graph that has sat out this many of its segment's runs gives way to a new one. If the oldest
/// always did, more than `MOST_GRAPHS` buckets in turn would leave none with a graph.
const STALE_AFTER: u64 = 1024;

/// All that a segment's nodes depend on, besides its code.
#[derive(Clone, Default, PartialEq)]
pub struct GraphKey {
    pub tables: usize,
    /// The segment, and any that run in lockstep with it: each one's id, and its status words.
    pub members: SmallVec<[(u64, usize); 1]>,
    /// Which allocation holds the zeros. The driver looks up a memset's memory when it makes the
    /// graph, so a later allocation at the same address won't do.
    pub zeros: u64,
}

struct Entry {
    key: GraphKey,
    runs: u32,
    last_run: u64,
    graph: Option<Graph>,
}

/// One segment's graphs.
#[derive(Default)]
pub struct Graphs {
    entries: Vec<Entry>,
    runs: u64,
}

impl Graphs {
    /// Counts a run. If it should be a graph's, returns where that is kept. A host that
    /// `is_far_ahead` of the device has time to make one at once, and launches one by one would soon
    /// fill the stream's queue.
    pub fn for_run(&mut self, key: GraphKey, is_far_ahead: bool) -> Option<&mut Option<Graph>> {
        self.runs += 1;
        let now = self.runs;
        if !self.entries.iter().any(|entry| entry.key == key) {
            self.entries.retain(|entry| now - entry.last_run <= STALE_AFTER);
            if self.entries.len() < MOST_GRAPHS {
                self.entries.push(Entry { key: key.clone(), runs: 0, last_run: now, graph: None });
            }
        }
        let entry = self.entries.iter_mut().find(|entry| entry.key == key)?;
        (entry.runs, entry.last_run) = (entry.runs.saturating_add(1), now);
        (entry.runs > RUNS_WITHOUT || is_far_ahead).then_some(&mut entry.graph)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn key(members: &[(u64, usize)]) -> GraphKey {
        GraphKey { members: members.into(), ..GraphKey::default() }
    }

    /// How many of these buckets get a graph.
    fn step(graphs: &mut Graphs, controls: Range<usize>) -> usize {
        controls.filter(|&control| graphs.for_run(key(&[(0, control)]), false).is_some()).count()
    }

    #[test]
    fn the_third_run_at_the_same_addresses_gets_a_graph() {
        let mut graphs = Graphs::default();
        let first = || key(&[(0, 0)]);
        let moved =
            [GraphKey { tables: 1, ..first() }, key(&[(0, 1)]), GraphKey { zeros: 1, ..first() }];
        let groups = [key(&[(0, 0), (1, 1)]), key(&[(0, 0), (2, 1)])];
        for key in [first()].into_iter().chain(moved).chain(groups) {
            let has_graph = [(); 4].map(|()| graphs.for_run(key.clone(), false).is_some());
            assert_eq!(has_graph, [false, false, true, true]);
        }
    }

    #[test]
    fn a_host_that_is_far_ahead_gives_the_first_run_a_graph() {
        assert!(Graphs::default().for_run(GraphKey::default(), false).is_none());
        assert!(Graphs::default().for_run(GraphKey::default(), true).is_some());
    }

    #[test]
    fn too_many_buckets_leave_the_first_ones_their_graphs() {
        let mut graphs = Graphs::default();
        let counts = [(); 50].map(|()| step(&mut graphs, 0..MOST_GRAPHS + 10));
        assert_eq!(counts[2..], [MOST_GRAPHS; 48]);
        assert_eq!(graphs.entries.len(), MOST_GRAPHS);
    }

    #[test]
    fn graphs_for_memory_that_has_moved_give_way() {
        let mut graphs = Graphs::default();
        for start in [0, 1000] {
            let counts = [(); 20].map(|()| step(&mut graphs, start..start + MOST_GRAPHS));
            assert_eq!(counts[19], MOST_GRAPHS);
        }
    }
}
