//! Records ops, and makes program order safe to run: it zeroes what is read before it is
//! written, and separates memory that an op would overwrite while it is still needed.

mod attribution;
mod collectives;
mod draws;
mod fills;
mod formula;
mod ops;

use std::collections::BTreeMap;
use std::mem::replace;

use smallvec::SmallVec;

pub use attribution::{Attribution, BytesByParameter};
pub use formula::{Formula, Token};

use super::op::Access;
use super::{Arguments, Buffer, BufferId, Buffers, Kind, Op, View, element_count};
use crate::error::require;
use crate::limits::{Limit, Meter};
use crate::{DType, Result};

/// Room for this many ops and buffers spares most buckets from moving them as they grow.
const USUAL_COUNT: usize = 256;

/// One parameter's input and output, which share memory for as long as that is safe.
#[derive(Clone, Debug)]
pub struct Gradient {
    pub input: View,
    pub output: View,
}

/// Checked ops in program order, whose views are of the recorder's buffers.
pub struct Recorded {
    pub ops: Vec<Op>,
    pub arguments: Arguments,
}

pub struct Recorder {
    pub buffers: Buffers,
    pub meter: Meter,
    /// None unless someone will ask which parameters the messages are for.
    pub attribution: Option<Attribution>,
    pending: Vec<Op>,
    /// The route that is recording, and by route what the others have so far.
    route: usize,
    parked: BTreeMap<usize, (Meter, Vec<Op>)>,
    arguments: Arguments,
    /// Outputs that were moved to scratch memory, to be copied into the bucket at the end.
    detached: Vec<BufferId>,
    /// Whether a store with gaps has had its span zeroed.
    has_filled_gaps: bool,
}

impl Recorder {
    pub fn new(meter: Meter) -> Self {
        Self {
            buffers: Buffers::new(USUAL_COUNT),
            meter,
            attribution: None,
            pending: Vec::with_capacity(USUAL_COUNT),
            route: 0,
            parked: BTreeMap::new(),
            arguments: Arguments::default(),
            detached: Vec::new(),
            has_filled_gaps: false,
        }
    }

    /// Lets another route record, starting with `meter` the first time. Routes share no memory, so
    /// one's read need not run another's ops, which would send their messages early.
    pub fn switch_to(&mut self, route: usize, meter: impl FnOnce() -> Meter) {
        if route != self.route {
            let (meter, ops) = self.parked.remove(&route).unwrap_or_else(|| (meter(), Vec::new()));
            let left = (replace(&mut self.meter, meter), replace(&mut self.pending, ops));
            self.parked.insert(replace(&mut self.route, route), left);
        }
    }

    /// Puts all routes' ops in one list, for the host to go on with.
    pub fn join_routes(&mut self) {
        self.switch_to(0, Meter::unlimited);
        self.meter = Meter::unlimited();
        self.pending
            .extend(std::mem::take(&mut self.parked).into_values().flat_map(|(_, ops)| ops));
    }

    pub fn gradient(
        &mut self,
        address: usize,
        dtype: DType,
        shape: &[usize],
        scaled: bool,
    ) -> Gradient {
        let buffer = Buffer { scaled, ..Buffer::new(Kind::Scratch, dtype, shape.iter().product()) };
        let input = self.buffers.add(buffer.clone().at(address));
        let output = self.buffers.add(Buffer {
            kind: Kind::Output { input },
            address: Some(address),
            ..buffer
        });
        self.buffers[input].kind = Kind::Input { output };
        Gradient {
            input: View::contiguous(input, 0, shape),
            output: View::contiguous(output, 0, shape),
        }
    }

    /// Makes memory that outlives the bucket available to ops.
    pub fn attach(&mut self, buffer: Buffer) -> BufferId {
        self.buffers.add(buffer)
    }

    pub fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let buffer = Buffer::new(Kind::Scratch, dtype, element_count(shape)?);
        self.meter.charge(Limit::TensorBytes, buffer.bytes() as f64)?;
        Ok(View::contiguous(self.buffers.add(buffer), 0, shape))
    }

    /// Scratch that nothing reads after the next plan, which may then give it no memory.
    pub fn temporary(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        self.scratch(dtype, shape).inspect(|view| self.buffers[view.buffer].is_temporary = true)
    }

    pub fn loss_scale(&self) -> View {
        View::contiguous(Buffers::LOSS_SCALE, 0, &[])
    }

    pub fn has_output(&self, gradient: &Gradient) -> bool {
        let output = &self.buffers[gradient.output.buffer];
        output.written || output.len == 0
    }

    /// Takes the ops so far, for a read. They must leave the inputs whole, because the hook
    /// may yet fail, so outputs that are in use move out of the bucket.
    pub fn take_partial(&mut self) -> Recorded {
        let mut outputs = Vec::new();
        for op in &self.pending {
            op.visit(|view, _| {
                let buffer = &self.buffers[view.buffer];
                if matches!(buffer.kind, Kind::Output { .. }) && buffer.defined > 0 {
                    outputs.push(view.buffer);
                }
            });
        }
        outputs.into_iter().for_each(|output| self.detach(output));
        self.take()
    }

    /// Takes the last ops, which leave every output in the bucket.
    pub fn take_final(&mut self) -> Recorded {
        for id in self.buffers.ids() {
            if matches!(self.buffers[id].kind, Kind::Output { .. }) {
                self.define(id, self.buffers[id].len);
            }
        }
        for id in std::mem::take(&mut self.detached) {
            let Kind::Output { input } = self.buffers[id].kind else { continue };
            // Undoing the loss scale and redoing it would round twice.
            let raw = Buffer { scaled: false, ..self.buffers[id].clone() };
            let away = self.buffers.add(Buffer { alias_of: Some(id), ..raw.clone() });
            let home = self.buffers.add(Buffer { address: self.buffers[input].address, ..raw });
            self.pending.push(Op::copy(self.buffers.whole(home), self.buffers.whole(away)));
        }
        self.take()
    }

    fn take(&mut self) -> Recorded {
        let arguments = match self.parked.values().all(|(_, ops)| ops.is_empty()) {
            true => std::mem::take(&mut self.arguments),
            false => self.arguments.clone(),
        };
        if self.has_filled_gaps {
            fills::drop_overwritten(&mut self.pending);
        }
        let ops = draws::move_to_users(std::mem::take(&mut self.pending), &self.buffers);
        Recorded { ops, arguments }
    }

    /// Returns its position among the arguments.
    fn number(&mut self, value: f64) -> usize {
        self.arguments.numbers.push(value);
        self.arguments.numbers.len() - 1
    }

    fn push(&mut self, mut op: Op) -> Result<()> {
        let mut targets = SmallVec::<[View; 2]>::new();
        op.visit(|view, access| targets.extend(access.writes.then(|| view.clone())));
        for target in &targets {
            self.check_writable(target)?;
        }
        if let [first, second] = &targets[..] {
            require!(!self.buffers.may_overlap(first, second), "its two results overlap");
        }
        self.meter.charge(Limit::Ops, 1.0)?;
        if targets.iter().all(|target| target.len() == 0) {
            return Ok(());
        }
        self.meter.charge(Limit::Work, op.work())?;

        let mut outcome = Ok(());
        op.visit_mut(|view, access| {
            if outcome.is_ok() && !access.writes {
                outcome = self.protect_source(view, access, &targets);
            }
        });
        outcome?;
        self.append(op);
        Ok(())
    }

    fn check_writable(&self, target: &View) -> Result<()> {
        let kind = self.buffers[target.buffer].kind;
        require!(
            !matches!(kind, Kind::Input { .. }),
            "a gradient's input is read-only; write to its output"
        );
        require!(kind != Kind::Constant, "the loss scale is read-only");
        require!(target.distinct_len() == target.len(), "a broadcast view is read-only");
        Ok(())
    }

    /// Copies a source first if the op would overwrite it while reading it.
    fn protect_source(
        &mut self,
        source: &mut View,
        access: Access,
        targets: &[View],
    ) -> Result<()> {
        let clobbers = |target: &View| {
            self.buffers.may_overlap(source, target)
                && !(access.elementwise && source.same_walk(target))
        };
        if !targets.iter().any(clobbers) {
            return Ok(());
        }
        if let Kind::Input { output } = self.buffers[source.buffer].kind {
            self.detach(output);
            return Ok(());
        }
        let span = source.span();
        let copy = self.scratch(self.buffers.dtype(source), &[span.len()])?;
        self.buffers[copy.buffer].scaled = self.buffers[source.buffer].scaled;
        let original = View::contiguous(source.buffer, span.start, &[span.len()]);
        (source.buffer, source.offset) = (copy.buffer, 0);
        self.append(Op::copy(copy, original));
        Ok(())
    }

    fn append(&mut self, op: Op) {
        op.visit(|view, access| self.zero_before(view, access));
        // Only now is it known which parts of the bucket are gone before the op starts.
        op.visit(|view, _| {
            if let Kind::Input { output } = self.buffers[view.buffer].kind
                && view.span().start < self.buffers[output].defined
                && view.len() > 0
            {
                self.detach(output);
            }
        });
        op.visit(|view, access| {
            let buffer = &mut self.buffers[view.buffer];
            if access.writes && view.len() > 0 {
                buffer.written = true;
                buffer.defined = buffer.defined.max(view.span().end);
            }
        });
        if let Some(attribution) = &mut self.attribution {
            attribution.follow(&op, &self.buffers);
        }
        self.pending.push(op);
    }

    fn zero_before(&mut self, view: &View, access: Access) {
        let buffer = &self.buffers[view.buffer];
        if buffer.defined < buffer.len && view.len() > 0 {
            let span = view.span();
            let overwrites_span = !access.reads && view.is_dense();
            self.has_filled_gaps |= !access.reads && !overwrites_span;
            self.define(view.buffer, if overwrites_span { span.start } else { span.end });
        }
    }

    /// Zeroes what is not yet defined before `end`.
    fn define(&mut self, id: BufferId, end: usize) {
        let start = self.buffers[id].defined;
        if start < end {
            self.buffers[id].defined = end;
            self.pending.push(Op::fill(View::contiguous(id, start, &[end - start]), 0.0));
        }
    }

    /// Nothing has been stored to an attached output yet, so it can still move.
    fn detach(&mut self, output: BufferId) {
        let Kind::Output { input } = self.buffers[output].kind else { return };
        if self.buffers[output].address == self.buffers[input].address {
            self.buffers[output].address = None;
            self.detached.push(output);
        }
    }
}
