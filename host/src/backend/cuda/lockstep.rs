//! Runs several buckets' segments in lockstep, so that their matrices are orthonormalised in the
//! same launches. A matrix takes only a few blocks, and a large model's bucket has only one or two.
//!
//! Each *member* runs up to its next stop, and then code that they share takes all the matrices that
//! wait. A job's blocks do the same whatever else is in their launch, so no bits depend on that.

use std::ops::Range;

use super::code::{Code, Command};
use super::lower::{self, Matrices};
use crate::Result;
use crate::plan::{Bindings, VECTOR_BYTES};

/// It holds no address. A *part* is a member's code, or the shared code that follows those.
pub struct Lockstep {
    /// Each with the members and their matrices, in the order of its bindings.
    shared: Vec<(Code, Vec<(usize, Matrices)>)>,
    /// Parts, and some of their commands.
    order: Vec<(usize, Range<usize>)>,
    /// Where each part's tables start among all, and then where the last ends.
    table_starts: Vec<usize>,
}

impl Lockstep {
    pub fn new(members: &[&Code]) -> Result<Self> {
        let (mut shared, mut order) = (Vec::new(), Vec::new());
        for stop in 0.. {
            let mut waiting = Vec::new();
            for (member, code) in members.iter().enumerate() {
                if let Some((commands, matrices)) = code.up_to_stop(stop) {
                    order.push((member, commands));
                    waiting.extend(matrices.iter().map(|each| (member, each.clone())));
                }
            }
            if waiting.is_empty() {
                break;
            }
            let code = lower::orthonormalize(waiting.iter().map(|(_, matrices)| matrices))?;
            order.push((members.len() + shared.len(), 0..code.commands.len()));
            shared.push((code, waiting));
        }
        let mut table_starts = vec![0];
        for code in members.iter().copied().chain(shared.iter().map(|(code, _)| code)) {
            let start = table_starts[table_starts.len() - 1];
            table_starts.push(start + code.tables.len().next_multiple_of(VECTOR_BYTES));
        }
        Ok(Self { shared, order, table_starts })
    }

    pub fn shared_code(&self) -> impl Iterator<Item = &Code> + Clone {
        self.shared.iter().map(|(code, _)| code)
    }

    /// For each of the shared parts.
    pub fn shared_bindings(&self, members: &[&Bindings]) -> Vec<Bindings> {
        let bind = |(_, waiting): &(Code, Vec<(usize, Matrices)>)| {
            let mut bindings = Bindings::default();
            waiting.iter().for_each(|(member, each)| each.bind(members[*member], &mut bindings));
            bindings
        };
        self.shared.iter().map(bind).collect()
    }

    pub fn table_bytes(&self) -> usize {
        self.table_start(self.table_starts.len() - 1)
    }

    pub fn table_start(&self, part: usize) -> usize {
        self.table_starts[part]
    }

    /// All commands in order, each with its part.
    pub fn commands<'a>(
        &'a self,
        parts: &'a [&Code],
    ) -> impl Iterator<Item = (usize, &'a Command)> + Clone {
        self.order.iter().flat_map(|&(part, ref range)| {
            parts[part].commands[range.clone()].iter().map(move |command| (part, command))
        })
    }
}
