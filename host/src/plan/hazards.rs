//! Which earlier work last touched each part of memory.

use std::collections::BTreeMap;
use std::ops::Range;

use super::schedule::{Time, Unit};
use super::{Buffers, View};

/// The users of one stretch of a buffer.
#[derive(Clone, Debug, Default)]
pub struct Users {
    pub writer: Option<Unit>,
    /// When the other writers are done, if stretches were merged into this one.
    pub writers_done: Time,
    /// The latest reader since the write.
    pub reader: Option<Unit>,
    /// When all other readers since the write are done.
    pub readers_done: Time,
}

/// One buffer's stretches. Each runs up to the next, and most buffers have only the first.
#[derive(Clone, Default)]
struct Stretches {
    first: Users,
    by_start: BTreeMap<usize, Users>,
}

pub struct Hazards<'a> {
    buffers: &'a Buffers,
    stretches: Vec<Stretches>,
}

impl<'a> Hazards<'a> {
    pub fn new(buffers: &'a Buffers) -> Self {
        Self { buffers, stretches: vec![Stretches::default(); buffers.len()] }
    }

    /// The users of exactly the view's span, which must not be empty.
    pub fn users(&mut self, view: &View) -> impl Iterator<Item = &mut Users> {
        let (Stretches { first, by_start }, span) = self.cut_out(view);
        let first = (span.start == 0).then_some(first);
        first.into_iter().chain(by_start.range_mut(span).map(|(_, users)| users))
    }

    /// Makes the view's span one stretch.
    pub fn replace(&mut self, view: &View, users: Users) {
        let (Stretches { first, by_start }, span) = self.cut_out(view);
        by_start.extract_if(span.start + 1..span.end, |_, _| true).for_each(drop);
        *by_start.get_mut(&span.start).unwrap_or(first) = users;
    }

    /// Has stretches start and end where the view's span does.
    fn cut_out(&mut self, view: &View) -> (&mut Stretches, Range<usize>) {
        let (span, len) = (view.span(), self.buffers[view.buffer].len);
        let stretches = &mut self.stretches[self.buffers.memory(view.buffer)];
        for cut in [span.start, span.end].into_iter().filter(|&cut| 0 < cut && cut != len) {
            let before = stretches.by_start.range(..=cut).next_back();
            let (&start, users) = before.unwrap_or((&0, &stretches.first));
            if start < cut {
                stretches.by_start.insert(cut, users.clone());
            }
        }
        (stretches, span)
    }
}
