//! Which earlier work last touched each part of memory.

use std::ops::Range;

use super::schedule::{Time, Unit};

/// The users of one stretch of a buffer.
#[derive(Clone, Debug, Default)]
pub struct Users {
    pub writer: Option<Unit>,
    /// The latest reader since the write.
    pub reader: Option<Unit>,
    /// When all other readers since the write are done.
    pub readers_done: Time,
}

/// One buffer's stretches by their start, in order. Each runs up to the next.
#[derive(Clone, Debug, Default)]
pub struct Hazards(smallvec::SmallVec<[(usize, Users); 2]>);

impl Hazards {
    /// The users of exactly `span`, which must not be empty.
    pub fn users(&mut self, span: Range<usize>) -> impl Iterator<Item = &mut Users> {
        let first = self.split_at(span.start);
        let end = self.split_at(span.end);
        self.0[first..end].iter_mut().map(|(_, users)| users)
    }

    /// Makes `span` one stretch that `writer` alone has used.
    pub fn overwrite(&mut self, span: Range<usize>, writer: Unit) {
        let first = self.split_at(span.start);
        let end = self.split_at(span.end);
        self.0[first].1 = Users { writer: Some(writer), ..Users::default() };
        self.0.drain(first + 1..end);
    }

    fn split_at(&mut self, start: usize) -> usize {
        self.0.binary_search_by_key(&start, |(start, _)| *start).unwrap_or_else(|index| {
            let users = index.checked_sub(1).map(|previous| self.0[previous].1.clone());
            self.0.insert(index, (start, users.unwrap_or_default()));
            index
        })
    }
}
