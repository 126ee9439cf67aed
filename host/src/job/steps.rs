//! Works out steps from buckets, which don't say which step they belong to.

/// A step ends when every parameter has come, or when one comes again.
#[derive(Clone)]
pub struct Steps {
    pub completed: u64,
    seen: Vec<bool>,
    /// What the step before had.
    seen_before: Vec<bool>,
    pub is_under_way: bool,
    /// A step goes on across a save, a load or a swap, since training runs between its buckets.
    is_streamed: bool,
}

impl Steps {
    pub fn new(parameters: usize) -> Self {
        let (seen, seen_before) = (vec![false; parameters], vec![true; parameters]);
        Self { completed: 0, seen, seen_before, is_under_way: false, is_streamed: false }
    }

    pub fn has_seen_any(&self, parameters: &[usize]) -> bool {
        parameters.iter().any(|&index| self.seen[index])
    }

    /// Takes parameters that this step has not seen.
    pub fn enter(&mut self, parameters: &[usize]) {
        parameters.iter().for_each(|&index| self.seen[index] = true);
        self.is_under_way = true;
    }

    /// Returns whether a step ends. `is_last` ends one without some parameters.
    pub fn leave(&mut self, is_last: bool) -> bool {
        let ends = self.is_under_way && (is_last || !self.seen.contains(&false));
        if ends {
            self.end();
        }
        ends
    }

    /// Whether the step under way still lacks a parameter that the step before had.
    pub fn expects_more(&self) -> bool {
        let mut pairs = self.seen_before.iter().zip(&self.seen);
        self.is_under_way && !self.is_streamed && pairs.any(|(&was, &is)| was && !is)
    }

    /// The number of the next step to begin.
    pub fn next(&self) -> u64 {
        self.completed + u64::from(self.is_under_way)
    }

    /// The step that a job goes on with after a save or a swap.
    pub fn resumed(&self) -> u64 {
        if self.is_streamed { self.completed } else { self.next() }
    }

    /// Makes the next bucket be of this step, and unless steps are streamed, its first.
    pub fn restart_at(&mut self, step: u64) {
        if !self.is_streamed {
            self.end();
        }
        self.completed = step;
    }

    /// Streams the steps from now on. The current one has had these parameters.
    pub fn continue_after(&mut self, done: &[usize]) {
        self.seen.fill(false);
        self.enter(done);
        if !self.seen.contains(&false) {
            // The step has been counted.
            self.seen.fill(false);
        }
        (self.is_under_way, self.is_streamed) = (self.seen.contains(&true), true);
    }

    fn end(&mut self) {
        self.completed += 1;
        if self.is_under_way {
            self.seen_before.copy_from_slice(&self.seen);
        }
        self.seen.fill(false);
        self.is_under_way = false;
    }
}
