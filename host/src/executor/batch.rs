//! Runs several buckets in lockstep, so that their small messages travel as one, and a GPU
//! orthonormalises their matrices at once.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Lane, Task};
use crate::Result;
use crate::agreement::Position;
use crate::backend::Gain;
use crate::limits::Meter;
use crate::message::{Message, Pattern};
use crate::plan::{Buffer, Kind, Placement, Recorder, View};

/// A bucket's task.
pub struct Entry {
    pub position: Position,
    pub task: Task,
    /// All ranks are known to have a task like it, so it may have started.
    pub is_agreed: bool,
}

impl Entry {
    /// One that ranks have yet to agree on.
    pub fn new(position: Position, task: Task) -> Self {
        Self { position, task, is_agreed: false }
    }
}

pub(super) enum Action {
    /// An entry's next segment.
    Compute(usize),
    /// Those of several entries, in rising order.
    ComputeTogether(Vec<usize>),
    Send(Message),
    /// Copies messages into one, sends that, and copies the results back.
    SendTogether(Box<Task>, Vec<Message>),
}

/// Entries that all ranks run by the same actions.
pub struct Batch {
    pub entries: Vec<Entry>,
    pub(super) actions: Vec<Action>,
}

impl Batch {
    /// # Safety
    ///
    /// Each entry's task must be as [`Lane::compute`] needs.
    pub unsafe fn run(&mut self, lane: &mut Lane) -> Result<()> {
        // SAFETY: the caller vouches for the tasks, and every message is one of theirs.
        let run = |action: &mut Action| unsafe {
            match action {
                Action::Compute(entry) => lane.compute(&mut self.entries[*entry].task),
                Action::ComputeTogether(members) => {
                    let entries = self.entries.iter_mut().enumerate();
                    let entries = entries.filter(|(entry, _)| members.binary_search(entry).is_ok());
                    lane.compute_together(entries.map(|(_, entry)| &mut entry.task).collect())
                }
                Action::Send(message) => lane.exchange(message).map(|()| lane.count_bytes(message)),
                Action::SendTogether(task, messages) => {
                    lane.compute(task)?;
                    task.message(0).map_or(Ok(()), |whole| lane.exchange(&whole))?;
                    messages.iter().for_each(|message| lane.count_bytes(message));
                    lane.compute(task)
                }
            }
        };
        self.actions.iter_mut().try_for_each(run)
    }
}

/// Each entry's next message, in a queue for each pattern and dtype.
#[derive(Default)]
struct Queues(Vec<Queue>);

struct Queue {
    /// Never empty.
    messages: Vec<(usize, Message)>,
    /// The most messages that any of these entries has left, and the earliest such entry.
    urgency: (usize, Reverse<usize>),
}

impl Queues {
    fn add(&mut self, entry: usize, task: &Task, segment: usize) {
        let Some(message) = task.message(segment) else { return };
        let urgency = (task.plan().exchange_count() - segment, Reverse(entry));
        let kind = |message: &Message| (message.pattern, message.dtype);
        match self.0.iter_mut().find(|queue| kind(&queue.messages[0].1) == kind(&message)) {
            Some(queue) => {
                queue.messages.push((entry, message));
                queue.urgency = queue.urgency.max(urgency);
            }
            None => self.0.push(Queue { messages: vec![(entry, message)], urgency }),
        }
    }

    /// The entry with the most left to send goes first, so that the others can join it on its way.
    fn take_first(&mut self) -> Option<Vec<(usize, Message)>> {
        let first = (0..self.0.len()).max_by_key(|&queue| self.0[queue].urgency)?;
        let mut messages = self.0.swap_remove(first).messages;
        messages.sort_unstable_by_key(|&(entry, _)| entry);
        Some(messages)
    }
}

/// Actions so far. A segment that gains from others' company is put off until its results are needed.
struct Agenda<'a> {
    entries: &'a [Entry],
    actions: Vec<Action>,
    /// Entries, and their segments.
    put_off: BTreeMap<usize, usize>,
}

impl Agenda<'_> {
    fn compute(&mut self, lane: &Lane, entry: usize, segment: usize) {
        match lane.gain_together(&self.entries[entry].task, segment) {
            Gain::None => self.actions.push(Action::Compute(entry)),
            Gain::Small | Gain::Large => _ = self.put_off.insert(entry, segment),
        }
    }

    fn catch_up(&mut self, lane: &mut Lane) -> Result<()> {
        let put_off = std::mem::take(&mut self.put_off);
        if put_off.len() < 2 {
            self.actions.extend(put_off.into_keys().map(Action::Compute));
            return Ok(());
        }
        let segments = put_off.iter().map(|(&entry, &at)| self.entries[entry].task.segment(at));
        lane.backend.reserve_together(&Vec::from_iter(segments))?;
        self.actions.push(Action::ComputeTogether(put_off.into_keys().collect()));
        Ok(())
    }
}

impl Lane {
    /// Messages of one kind that are under `small_bytes` go together. The order of all messages
    /// depends on their kinds and sizes alone.
    pub(super) fn order(&mut self, entries: &[Entry], small_bytes: usize) -> Result<Vec<Action>> {
        let mut agenda = Agenda { entries, actions: Vec::new(), put_off: BTreeMap::new() };
        let unstarted = (0..entries.len()).filter(|&entry| entries[entry].task.segments_run == 0);
        unstarted.for_each(|entry| agenda.compute(self, entry, 0));
        let mut segments = vec![0; entries.len()];
        let mut queues = Queues::default();
        (0..entries.len()).for_each(|entry| queues.add(entry, &entries[entry].task, 0));
        while let Some(waiting) = queues.take_first() {
            if waiting.iter().any(|(entry, _)| agenda.put_off.contains_key(entry)) {
                agenda.catch_up(self)?;
            }
            for &(entry, _) in &waiting {
                segments[entry] += 1;
                queues.add(entry, &entries[entry].task, segments[entry]);
            }

            let (mut small, mut alone): (Vec<_>, Vec<_>) =
                waiting.into_iter().partition(|(_, message)| message.send_bytes < small_bytes);
            if let [(first, _), _, ..] = small[..] {
                let (members, messages): (Vec<_>, Vec<_>) = small.into_iter().unzip();
                let task = self.merge(&messages, entries[first].task.bindings.control)?;
                agenda.actions.push(Action::SendTogether(Box::new(task), messages));
                members.into_iter().for_each(|entry| agenda.compute(self, entry, segments[entry]));
            } else {
                alone.splice(..0, small.pop());
            }
            for (entry, message) in alone {
                agenda.actions.push(Action::Send(message));
                agenda.compute(self, entry, segments[entry]);
            }
        }
        agenda.catch_up(self)?;
        Ok(agenda.actions)
    }

    /// With no peer to wait for, each bucket runs to its end while it is in the cache, unless they
    /// gain more from running together.
    pub(super) fn order_alone(&mut self, entries: &[Entry]) -> Result<Vec<Action>> {
        let gains_more = |Entry { task, .. }: &Entry| {
            (0..=task.plan().exchange_count()).any(|at| self.gain_together(task, at) == Gain::Large)
        };
        if entries.iter().any(gains_more) {
            return self.order(entries, 0);
        }
        let mut actions = Vec::new();
        for (entry, Entry { task, .. }) in entries.iter().enumerate() {
            actions.extend((task.segments_run == 0).then_some(Action::Compute(entry)));
            let messages = (0..).map_while(|segment| task.message(segment));
            actions.extend(messages.flat_map(|sent| [Action::Send(sent), Action::Compute(entry)]));
        }
        Ok(actions)
    }

    /// A plan whose collectives are the messages, which it packs as any plan does.
    fn merge(&mut self, messages: &[Message], control: usize) -> Result<Task> {
        let (mut recorder, ranks) = (Recorder::new(Meter::unlimited()), self.transport.world_size);
        for message in messages {
            let &Message { pattern, dtype, send, send_bytes, receive, .. } = message;
            let mut view = |address, shape: &[usize]| {
                let buffer = Buffer::new(Kind::Scratch, dtype, shape.iter().product());
                View::contiguous(recorder.attach(buffer.at(address)), 0, shape)
            };
            let len = send_bytes / dtype.size();
            let [source, target] = match pattern {
                Pattern::AllGather => [view(send, &[len]), view(receive, &[ranks, len])],
                Pattern::AllToAll => [send, receive].map(|end| view(end, &[ranks, len / ranks])),
                Pattern::AllReduce(_) | Pattern::Broadcast { .. } => {
                    let whole = view(send, &[len]);
                    [whole.clone(), whole]
                }
            };
            recorder.collective(pattern, target, source, ranks)?;
        }
        let recorded = recorder.take_partial();
        self.plan(recorded, &mut recorder.buffers, false, &mut Placement::new(control, 0))
    }
}
