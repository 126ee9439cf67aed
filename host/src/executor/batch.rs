//! Runs several buckets in lockstep, so that their small messages travel as one, and a GPU
//! orthonormalises their matrices at once.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Lane, Task};
use crate::Result;
use crate::backend::Gain;
use crate::limits::Meter;
use crate::message::{Message, Pattern};
use crate::plan::{Buffer, Kind, Placement, Recorder, View};

pub(super) enum Action {
    /// A task's next segment.
    Compute(usize),
    /// Those of several tasks, in rising order.
    ComputeTogether(Vec<usize>),
    Send(Message),
    /// Copies messages into one, sends that, and copies the results back.
    SendTogether(Box<Task>, Vec<Message>),
}

/// Tasks that all ranks run by the same actions.
pub struct Batch {
    pub tasks: Vec<Task>,
    pub(super) actions: Vec<Action>,
}

impl Batch {
    /// # Safety
    ///
    /// Each task must be as [`Lane::compute`] needs.
    pub unsafe fn run(&mut self, lane: &mut Lane) -> Result<()> {
        // SAFETY: the caller vouches for the tasks, and every message is one of theirs.
        let run = |action: &mut Action| unsafe {
            match action {
                Action::Compute(index) => lane.compute(&mut self.tasks[*index]),
                Action::ComputeTogether(members) => {
                    let tasks = self.tasks.iter_mut().enumerate();
                    let tasks = tasks.filter(|(index, _)| members.binary_search(index).is_ok());
                    lane.compute_together(tasks.map(|(_, task)| task).collect())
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
        let outcome = self.actions.iter_mut().try_for_each(run);
        // Peers are in this batch's collectives, and the worker may not hear of it for a while.
        outcome.inspect_err(|error| lane.transport.abort(error))
    }
}

/// Each task's next message, in a queue for each pattern and dtype.
#[derive(Default)]
struct MessageQueues(Vec<MessageQueue>);

struct MessageQueue {
    /// Never empty.
    messages: Vec<(usize, Message)>,
    /// The most messages that any of these tasks has left, and the earliest such task.
    urgency: (usize, Reverse<usize>),
}

impl MessageQueues {
    fn add(&mut self, index: usize, task: &Task, segment: usize) {
        let Some(message) = task.message(segment) else { return };
        let urgency = (task.plan().exchange_count() - segment, Reverse(index));
        let kind = |message: &Message| (message.pattern, message.dtype);
        match self.0.iter_mut().find(|queue| kind(&queue.messages[0].1) == kind(&message)) {
            Some(queue) => {
                queue.messages.push((index, message));
                queue.urgency = queue.urgency.max(urgency);
            }
            None => self.0.push(MessageQueue { messages: vec![(index, message)], urgency }),
        }
    }

    /// The task with the most left to send goes first, so that the others can join it on its way.
    fn take_first(&mut self) -> Option<Vec<(usize, Message)>> {
        let first = (0..self.0.len()).max_by_key(|&queue| self.0[queue].urgency)?;
        let mut messages = self.0.swap_remove(first).messages;
        messages.sort_unstable_by_key(|&(index, _)| index);
        Some(messages)
    }
}

/// Actions so far. A segment that gains from others' company is deferred until its results are needed.
struct ActionList<'a> {
    tasks: &'a [Task],
    actions: Vec<Action>,
    /// Tasks, and their segments.
    deferred: BTreeMap<usize, usize>,
}

impl ActionList<'_> {
    fn compute(&mut self, lane: &Lane, index: usize, segment: usize) {
        match lane.gain_together(&self.tasks[index], segment) {
            Gain::None => self.actions.push(Action::Compute(index)),
            Gain::Small | Gain::Large => _ = self.deferred.insert(index, segment),
        }
    }

    fn catch_up(&mut self, lane: &mut Lane) -> Result<()> {
        let deferred = std::mem::take(&mut self.deferred);
        if deferred.len() < 2 {
            self.actions.extend(deferred.into_keys().map(Action::Compute));
            return Ok(());
        }
        let segments = deferred.iter().map(|(&index, &at)| self.tasks[index].segment(at));
        lane.backend.reserve_together(&Vec::from_iter(segments))?;
        self.actions.push(Action::ComputeTogether(deferred.into_keys().collect()));
        Ok(())
    }
}

impl Lane {
    /// Messages of one kind that are under `small_bytes` go together. The order of all messages
    /// depends on their kinds and sizes alone.
    pub(super) fn order(&mut self, tasks: &[Task], small_bytes: usize) -> Result<Vec<Action>> {
        let mut list = ActionList { tasks, actions: Vec::new(), deferred: BTreeMap::new() };
        let unstarted = (0..tasks.len()).filter(|&index| tasks[index].segments_run == 0);
        unstarted.for_each(|index| list.compute(self, index, 0));
        let mut segments = vec![0; tasks.len()];
        let mut queues = MessageQueues::default();
        (0..tasks.len()).for_each(|index| queues.add(index, &tasks[index], 0));
        while let Some(waiting) = queues.take_first() {
            if waiting.iter().any(|(index, _)| list.deferred.contains_key(index)) {
                list.catch_up(self)?;
            }
            for &(index, _) in &waiting {
                segments[index] += 1;
                queues.add(index, &tasks[index], segments[index]);
            }

            let (mut small, mut alone): (Vec<_>, Vec<_>) =
                waiting.into_iter().partition(|(_, message)| message.send_bytes < small_bytes);
            if let [(first, _), _, ..] = small[..] {
                let (members, messages): (Vec<_>, Vec<_>) = small.into_iter().unzip();
                let task = self.merge(&messages, tasks[first].bindings.control)?;
                list.actions.push(Action::SendTogether(Box::new(task), messages));
                members.into_iter().for_each(|index| list.compute(self, index, segments[index]));
            } else {
                alone.splice(..0, small.pop());
            }
            for (index, message) in alone {
                list.actions.push(Action::Send(message));
                list.compute(self, index, segments[index]);
            }
        }
        list.catch_up(self)?;
        Ok(list.actions)
    }

    /// With no peer to wait for, each bucket runs to its end while it is in the cache, unless they
    /// gain more from running together.
    pub(super) fn order_alone(&mut self, tasks: &[Task]) -> Result<Vec<Action>> {
        let gains_more = |task: &Task| {
            (0..=task.plan().exchange_count()).any(|at| self.gain_together(task, at) == Gain::Large)
        };
        if tasks.iter().any(gains_more) {
            return self.order(tasks, 0);
        }
        let mut actions = Vec::new();
        for (index, task) in tasks.iter().enumerate() {
            actions.extend((task.segments_run == 0).then_some(Action::Compute(index)));
            let messages = (0..).map_while(|segment| task.message(segment));
            actions.extend(messages.flat_map(|sent| [Action::Send(sent), Action::Compute(index)]));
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
