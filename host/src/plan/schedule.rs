//! Orders ops by what they depend on, not by when the hook called them.
//!
//! Each op runs as early as it can. Collectives that become ready together form a round,
//! so a hook that handles one tensor at a time still sends few messages. Ops that walk the
//! same memory fuse into one pass.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::fusion::{MAX_FUSED_OPS, fused_walk};
use super::hazards::{Hazards, Users};
use super::{Buffers, Kind, Op, Unfused, View, Walk};

/// A read of more stretches than this merges them, or each later one would walk them all again.
/// Ops on a part of the merged stretch then wait for the users of all of it.
const MOST_STRETCHES_READ: usize = 64;

/// Ops that take turns on each piece of a common walk, or one op on its own. After a reduction
/// of its rows, it may have assignments with one element for each row. It may then also reduce the
/// columns of its tiles, and have assignments with one element for each of those.
#[derive(Clone, Debug, Hash)]
pub struct Pass {
    pub ops: SmallVec<[usize; 4]>,
    pub walk: Option<Walk>,
    /// It depends only on passes that are of an earlier wave, and that come earlier in its stage.
    pub wave: u32,
    pub unfused: Unfused,
}

impl Pass {
    pub(super) fn of(index: usize, op: &Op, wave: u32, unfused: Unfused) -> Self {
        Self { ops: [index].into_iter().collect(), walk: op.walk(), wave, unfused }
    }
}

/// A stage's passes, in groups that run one after the other. Those in a group may run at once.
pub fn waves(passes: &[Pass]) -> Vec<Vec<&Pass>> {
    let count = passes.iter().map(|pass| pass.wave as usize + 1).max().unwrap_or(0);
    let mut waves = vec![Vec::new(); count];
    passes.iter().for_each(|pass| waves[pass.wave as usize].push(pass));
    waves
}

/// Passes, and then the collectives that wait for them.
#[derive(Debug, Default)]
pub struct Round {
    pub passes: Vec<Pass>,
    pub collectives: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    round: usize,
    wave: u32,
}

/// A pass or a collective, by its index in the scheduler.
pub type Unit = usize;

struct Scheduled {
    pass: Pass,
    round: usize,
    is_collective: bool,
    /// Its last op, which fixes its place in program order.
    last_op: usize,
    /// No pass waits for it yet, so it can still take more ops and move later.
    is_open: bool,
    /// An earlier unit of its chain, or itself. A chain is the units of a round that wait for each other.
    link: Unit,
}

impl Scheduled {
    fn done(&self) -> Time {
        match self.is_collective {
            true => Time { round: self.round + 1, wave: 0 },
            false => Time { round: self.round, wave: self.pass.wave + 1 },
        }
    }
}

/// The units that last walked an op's tensors, and that it may join.
#[derive(Default)]
struct Neighbours {
    /// Those that have just made a scratch tensor, which then may need no memory.
    makers: SmallVec<[Unit; 4]>,
    others: SmallVec<[Unit; 4]>,
}

impl Neighbours {
    fn add(&mut self, users: &Users, kind: Kind) {
        match users.reader {
            None if kind == Kind::Scratch => self.makers.extend(users.writer),
            reader => self.others.extend(reader.or(users.writer)),
        }
    }

    fn best_first(&self) -> impl Iterator<Item = Unit> {
        self.makers.iter().chain(&self.others).copied()
    }
}

struct Scheduler<'a> {
    ops: &'a [Op],
    buffers: &'a Buffers,
    hazards: Hazards<'a>,
    units: Vec<Scheduled>,
    /// Rounds with a wait that no chain shows, which must keep program order.
    fixed_rounds: BTreeSet<usize>,
}

/// With `one_by_one`, each collective gets a round of its own, in program order.
pub fn schedule(ops: &[Op], buffers: &Buffers, one_by_one: bool) -> Vec<Round> {
    let mut scheduler = Scheduler {
        ops,
        buffers,
        hazards: Hazards::new(buffers),
        units: Vec::with_capacity(ops.len()),
        fixed_rounds: BTreeSet::new(),
    };
    let mut first_round = 0;
    for (index, op) in ops.iter().enumerate() {
        let unit = scheduler.place(index, first_round);
        scheduler.note_uses(op, unit);
        if one_by_one && scheduler.units[unit].is_collective {
            first_round = scheduler.units[unit].round + 1;
        }
    }

    // Every other round takes its chains last to first, and so starts on the tensors that the
    // round before has just left in the cache.
    let chains: Vec<Unit> =
        (0..scheduler.units.len()).map(|unit| scheduler.chain_of(unit)).collect();
    let mut units: Vec<_> = scheduler.units.into_iter().zip(chains).collect();
    units.sort_by_key(|(unit, chain)| {
        let goes_backward = unit.round % 2 == 1
            && !unit.is_collective
            && !scheduler.fixed_rounds.contains(&unit.round);
        (if goes_backward { usize::MAX - chain } else { 0 }, unit.last_op)
    });
    let mut rounds: Vec<Round> = Vec::new();
    for (unit, _) in units {
        if rounds.len() <= unit.round {
            rounds.resize_with(unit.round + 1, Round::default);
        }
        match unit.is_collective {
            true => rounds[unit.round].collectives.push(unit.last_op),
            false => rounds[unit.round].passes.push(unit.pass),
        }
    }
    rounds
}

impl Scheduler<'_> {
    fn place(&mut self, index: usize, first_round: usize) -> Unit {
        let op = &self.ops[index];
        // When the units are done that it waits for, and that are known only by their time.
        let mut others_done = Time::default();
        let mut awaited = SmallVec::<[Unit; 8]>::new();
        let mut neighbours = Neighbours::default();
        let may_walk_tiles = op.reduced_tiles().is_some();
        op.visit(|view, access| {
            if view.len() == 0 {
                return;
            }
            for users in self.hazards.users(view) {
                awaited.extend(users.writer);
                others_done = others_done.max(users.writers_done);
                if access.writes {
                    awaited.extend(users.reader);
                    others_done = others_done.max(users.readers_done);
                }
                if (access.streamed || may_walk_tiles) && view.distinct_len() == view.len() {
                    neighbours.add(users, self.buffers[view.buffer].kind);
                }
            }
        });
        if let (Op::Unpack { target, .. }, _) | (_, Some(target)) = (op, op.drawn()) {
            self.neighbours_of_user(target, index, &mut neighbours);
        }

        let ready = others_done.max(Time { round: first_round, wave: 0 });
        let ready_without = |host: Option<Unit>| {
            let others = awaited.iter().filter(|&&unit| Some(unit) != host);
            others.map(|&unit| self.units[unit].done()).fold(ready, Time::max)
        };
        let join = |unit: Unit| {
            let Scheduled { pass, round, is_open, .. } = &self.units[unit];
            if !is_open {
                return Err(Unfused::Awaited);
            }
            let walk = fused_walk(pass, op, self.ops, self.buffers)?;
            let is_in_time = ready_without(Some(unit)).round <= *round;
            is_in_time.then_some((unit, walk)).ok_or(Unfused::AfterCollective)
        };
        // Of the passes that it can't join, the latest says most.
        let mut refusal = None;
        let fused = neighbours.best_first().take(MAX_FUSED_OPS).find_map(|unit| {
            let is_latest = |&(latest, _): &(Unit, Unfused)| latest > unit;
            let note = |why: &Unfused| refusal = refusal.filter(is_latest).or(Some((unit, *why)));
            join(unit).inspect_err(note).ok()
        });
        let host = fused.map(|(unit, _)| unit);
        let ready = ready_without(host);
        // A collective follows its whole round, and no pass moves to a later one.
        let is_collective = matches!(op, Op::Collective(_));
        for &unit in awaited.iter().filter(|&&unit| Some(unit) != host && !is_collective) {
            self.units[unit].is_open = false;
        }

        if others_done.wave > 0 {
            self.fixed_rounds.insert(others_done.round);
        }

        if let Some((host, walk)) = fused {
            let unit = &mut self.units[host];
            unit.pass.ops.push(index);
            unit.pass.walk = Some(walk);
            unit.last_op = index;
            if ready.round == unit.round {
                unit.pass.wave = unit.pass.wave.max(ready.wave);
            }
            awaited.into_iter().for_each(|other| self.link(host, other));
            return host;
        }
        let unfused = match refusal {
            _ if op.walk().is_none() => Unfused::NeverFuses,
            // Whatever else stands in the way, a message does.
            Some((unit, _)) if self.units[unit].round < ready.round => Unfused::AfterCollective,
            Some((_, why)) => why,
            None if ready.wave > 0 => Unfused::OutOfStep,
            None if ready.round > 0 => Unfused::AfterCollective,
            None => Unfused::Unrelated,
        };
        self.units.push(Scheduled {
            pass: Pass::of(index, op, ready.wave, unfused),
            round: ready.round,
            is_collective,
            last_op: index,
            is_open: true,
            link: self.units.len(),
        });
        let unit = self.units.len() - 1;
        awaited.into_iter().for_each(|other| self.link(unit, other));
        unit
    }

    /// An op that walks no tensor but its target goes where the op that uses that is about to go.
    fn neighbours_of_user(&mut self, drawn: &View, index: usize, found: &mut Neighbours) {
        // The recorder may have zeroed something in between.
        for user in self.ops[index + 1..].iter().take(3) {
            let mut views = SmallVec::<[&View; 4]>::new();
            user.visit(|view, access| {
                let is_walked = access.streamed && view.distinct_len() == drawn.len();
                views.extend((access.reads && is_walked).then_some(view));
            });
            if views.iter().any(|view| view.buffer == drawn.buffer) {
                for view in views {
                    let kind = self.buffers[view.buffer].kind;
                    self.hazards.users(view).for_each(|users| found.add(users, kind));
                }
                return;
            }
        }
    }

    fn link(&mut self, a: Unit, b: Unit) {
        if self.units[a].round == self.units[b].round {
            let (a, b) = (self.chain_of(a), self.chain_of(b));
            self.units[a.max(b)].link = a.min(b);
        }
    }

    /// The first unit of its chain.
    fn chain_of(&mut self, mut unit: Unit) -> Unit {
        while self.units[unit].link != unit {
            self.units[unit].link = self.units[self.units[unit].link].link;
            unit = self.units[unit].link;
        }
        unit
    }

    fn note_uses(&mut self, op: &Op, unit: Unit) {
        op.visit(|view, access| {
            if view.len() == 0 {
                return;
            }
            match access.writes {
                true => {
                    self.hazards.replace(view, Users { writer: Some(unit), ..Users::default() })
                }
                false => self.note_read(view, unit),
            }
        });
    }

    fn note_read(&mut self, view: &View, unit: Unit) {
        // From here on only its time is remembered, so that time must not change.
        let mut close = |earlier: Option<Unit>| match earlier.filter(|&earlier| earlier != unit) {
            Some(earlier) => {
                self.units[earlier].is_open = false;
                self.units[earlier].done()
            }
            None => Time::default(),
        };
        let mut stretches = 0;
        for users in self.hazards.users(view) {
            users.readers_done = users.readers_done.max(close(users.reader.replace(unit)));
            stretches += 1;
        }
        if stretches > MOST_STRETCHES_READ {
            let mut all = Users { reader: Some(unit), ..Users::default() };
            for users in self.hazards.users(view) {
                all.writer = all.writer.or(users.writer.filter(|&writer| writer == unit));
                all.writers_done =
                    all.writers_done.max(users.writers_done).max(close(users.writer));
                all.readers_done = all.readers_done.max(users.readers_done);
            }
            self.hazards.replace(view, all);
        }
    }
}
