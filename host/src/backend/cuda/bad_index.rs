//! Learns of bad indices without waiting for the GPU.

use std::collections::VecDeque;
use std::sync::Arc;

use super::driver::{Event, Stream};
use super::memory::Pinned;
use crate::Result;

/// A host that is so many gathers and scatters ahead of the device loses nothing by waiting.
const WORDS: usize = 1024;
const WORD: usize = size_of::<u32>();

/// Its methods need the context to be entered.
pub struct BadIndexWatch {
    stream: Arc<Stream>,
    words: Pinned,
    /// The words that copies may still write, oldest first, with an event after each.
    under_way: VecDeque<(usize, Event)>,
    next: usize,
    has_seen_one: bool,
}

impl BadIndexWatch {
    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        let mut words = Pinned::new(stream.clone());
        words.fit(WORDS * WORD)?;
        Ok(Self { stream, words, under_way: VecDeque::new(), next: 0, has_seen_one: false })
    }

    /// Fetches the word that kernels set, after all work so far, and clears it.
    ///
    /// # Safety
    ///
    /// `address` must be that of a word on the device.
    pub unsafe fn watch(&mut self, address: usize) -> Result<()> {
        self.collect(WORDS - 1)?;
        let (word, event) = (self.next, Event::new()?);
        self.next = (word + 1) % WORDS;
        // SAFETY: no copy uses this word, and the caller vouches for the address.
        unsafe {
            self.stream.download(self.words.part(word * WORD, WORD), address)?;
            self.stream.set_word(address, 0)?;
        }
        event.record(&self.stream)?;
        self.under_way.push_back((word, event));
        Ok(())
    }

    pub fn take(&mut self, waits: bool) -> Result<bool> {
        self.collect(if waits { 0 } else { WORDS })?;
        Ok(std::mem::take(&mut self.has_seen_one))
    }

    /// Reads the words that have arrived, and waits until at most `left` have not.
    fn collect(&mut self, left: usize) -> Result<()> {
        while let Some(&(word, ref event)) = self.under_way.front() {
            if self.under_way.len() > left {
                event.synchronize()?;
            } else if !event.has_passed()? {
                break;
            }
            // SAFETY: its copy is over.
            self.has_seen_one |= unsafe { self.words.part(word * WORD, WORD) } != [0; WORD];
            self.under_way.pop_front();
        }
        Ok(())
    }
}
