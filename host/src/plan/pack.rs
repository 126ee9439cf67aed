//! Packs each round's collectives into messages, and gives every buffer its memory.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3Default;

use super::bindings::alignment;
use super::coverage::Coverage;
use super::placement::take_scratch;
use super::schedule::{Round, schedule};
use super::spread::{Spread, can_move};
use super::{
    Binder, Bindings, Buffer, Buffers, Collective, Dim, Kind, Op, Packing, Pass, Plan, Stage,
    Unfused, VECTOR_BYTES, View, flags, replicas, transient,
};
use crate::message::{Message, Operator, Pattern};
use crate::{DType, Result};

impl Plan {
    /// `scratch_bytes` counts what the bucket's plans have taken. The bindings have virtual
    /// addresses, and no arguments yet.
    pub fn build(
        mut ops: Vec<Op>,
        buffers: &mut Buffers,
        packing: Packing,
        scratch_bytes: &mut usize,
    ) -> Result<(Self, Bindings)> {
        replicas::mark_products(&mut ops, buffers, packing.is_final);
        let mut rounds = schedule(&ops, buffers, packing.one_by_one);
        let last_exchange = rounds.iter().rposition(|round| !round.collectives.is_empty());
        let ordinals =
            (0..ops.len()).filter(|&index| matches!(ops[index], Op::Collective(_))).collect();
        let spread = match packing.is_final && packing.world_size > 1 {
            true => Spread::survey(&ops, buffers, packing.world_size),
            false => Spread::default(),
        };
        buffers.0.iter_mut().for_each(|buffer| buffer.transient = None);
        transient::mark(&ops, &rounds, buffers, packing.is_final);
        let binder = Binder::with_capacity(3 * ops.len());
        let plan = Self {
            recorded: ops.len(),
            ops,
            operands: Default::default(),
            stages: Vec::new(),
            exchange_stages: Vec::new(),
            overwrites: Vec::new(),
            packing,
            digest: 0,
        };
        let digest = Xxh3Default::new();
        let mut packer = Packer { plan, binder, buffers, scratch_bytes, spread, ordinals, digest };

        packer.inspect_inputs(&rounds[..last_exchange.map_or(rounds.len(), |last| last + 1)]);
        for (index, round) in rounds.iter_mut().enumerate() {
            packer.compute(std::mem::take(&mut round.passes));
            packer.exchange(round, packing.is_final && Some(index) == last_exchange)?;
        }
        if packing.is_final && last_exchange.is_none() {
            packer.exchange(&Round::default(), true)?;
        }
        Ok(packer.finish())
    }
}

/// A message, with the ops that fill it and empty it. Each list's ops are independent.
struct Staging {
    message: Message,
    before: Vec<Op>,
    after: [Vec<Op>; 2],
}

struct Packer<'a> {
    plan: Plan,
    binder: Binder,
    buffers: &'a mut Buffers,
    scratch_bytes: &'a mut usize,
    spread: Spread,
    /// The ops that are collectives. Ranks agree on their order, but not on their indices.
    ordinals: Vec<usize>,
    digest: Xxh3Default,
}

impl Packer<'_> {
    /// The flags that go with the last message must cover every input. Usually the hook's own
    /// passes have loaded them all by then, and this adds nothing.
    fn inspect_inputs(&mut self, rounds: &[Round]) {
        let mut loaded = vec![Coverage::default(); self.buffers.len()];
        for &index in rounds.iter().flat_map(|round| &round.passes).flat_map(|pass| &pass.ops) {
            self.plan.ops[index].visit(|view, access| {
                if matches!(self.buffers[view.buffer].kind, Kind::Input { .. }) && access.streamed {
                    loaded[view.buffer.0].add(view);
                }
            });
        }
        let mut inspections = Vec::new();
        for (id, loaded) in self.buffers.ids().zip(loaded) {
            let buffer = &mut self.buffers[id];
            let loaded = loaded.end == buffer.len;
            if !self.plan.packing.is_final {
                buffer.inspected |= loaded;
            } else if matches!(buffer.kind, Kind::Input { .. }) && !(loaded || buffer.inspected) {
                inspections.push(Op::Inspect { source: self.buffers.whole(id) });
            }
        }
        self.compute_independent(inspections);
    }

    fn compute(&mut self, passes: Vec<Pass>) {
        if !passes.is_empty() {
            self.plan.stages.push(Stage::Compute(passes));
        }
    }

    fn compute_independent(&mut self, ops: Vec<Op>) {
        let indices = self.plan.ops.len()..;
        let passes = ops
            .iter()
            .zip(indices)
            .map(|(op, index)| Pass::of(index, op, 0, Unfused::ByHost))
            .collect();
        self.plan.ops.extend(ops);
        self.compute(passes);
    }

    fn exchange(&mut self, round: &Round, carries_flags: bool) -> Result<()> {
        let mut groups: Vec<(_, Vec<Collective>)> = Vec::new();
        for &index in &round.collectives {
            let Op::Collective(call) = &self.plan.ops[index] else { continue };
            // Messages that only move bytes can mix dtypes.
            let dtype = match call.pattern {
                Pattern::AllReduce(_) => self.buffers.dtype(&call.source),
                _ => DType::U8,
            };
            let key = (call.pattern, dtype, call.by_host);
            let group = groups.iter().position(|(other, _)| *other == key).unwrap_or_else(|| {
                groups.push((key, Vec::new()));
                groups.len() - 1
            });
            groups[group].1.push(call.clone());
            let ordinal = self.ordinals.partition_point(|&earlier| earlier < index);
            (ordinal as u64, group as u64).hash(&mut self.digest);
        }
        let has_carrier =
            groups.last().is_some_and(|((pattern, dtype, _), _)| flags::can_ride(*pattern, *dtype));
        if carries_flags && !has_carrier {
            groups.push(((Pattern::AllReduce(Operator::Sum), DType::F32, true), Vec::new()));
        }

        let count = groups.len();
        for (position, ((pattern, dtype, _), calls)) in groups.into_iter().enumerate() {
            let with_flags = carries_flags && position + 1 == count;
            let staging = match self.in_bucket(pattern, dtype, &calls, with_flags) {
                Some(staging) => staging,
                None => self.staged(pattern, dtype, calls, with_flags)?,
            };
            (pattern, dtype, staging.message.send_bytes as u64).hash(&mut self.digest);
            self.compute_independent(staging.before);
            let exchange = staging.message.map(|address| self.binder.slot(address));
            self.plan.exchange_stages.push(self.plan.stages.len());
            self.plan.stages.push(Stage::Exchange(exchange));
            staging.after.into_iter().for_each(|ops| self.compute_independent(ops));
        }
        Ok(())
    }

    /// Sums outputs where they are, if they lie next to each other.
    fn in_bucket(
        &mut self,
        pattern: Pattern,
        dtype: DType,
        calls: &[Collective],
        with_flags: bool,
    ) -> Option<Staging> {
        if pattern != Pattern::AllReduce(Operator::Sum) || self.plan.packing.one_by_one {
            return None;
        }
        let start = self.buffers.address(&calls.first()?.source)?;
        let mut end = start;
        for Collective { source, .. } in calls {
            let Kind::Output { input } = self.buffers[source.buffer].kind else { return None };
            let is_attached = self.buffers[source.buffer].address == self.buffers[input].address;
            if !is_attached || !source.is_contiguous() || self.buffers.address(source) != Some(end)
            {
                return None;
            }
            end += source.len() * dtype.size();
        }
        "in the bucket".hash(&mut self.digest);
        let bytes = end - start;
        let message = Message {
            pattern,
            dtype,
            send: start,
            send_bytes: bytes,
            receive: start,
            receive_bytes: bytes,
            control_bytes: [0; 2],
        };
        let mut staging = Staging { message, before: Vec::new(), after: Default::default() };
        if with_flags {
            let first = self.window(start, dtype, &[], None, false);
            staging.before.push(flags::hide_in(&first));
            staging.after = flags::recover_from(&first);
        }
        Some(staging)
    }

    /// Lays the calls out in a block, of which a message holds one, or one per rank.
    fn staged(
        &mut self,
        pattern: Pattern,
        dtype: DType,
        mut calls: Vec<Collective>,
        with_flags: bool,
    ) -> Result<Staging> {
        let ranks = self.plan.packing.world_size;
        let (sent_blocks, received_blocks) = match pattern {
            Pattern::AllGather => (None, Some(ranks)),
            Pattern::AllToAll => (Some(ranks), Some(ranks)),
            _ => (None, None),
        };
        let size_of = |call: &Collective| self.buffers.dtype(&call.source).size();
        let bytes_of =
            |call: &Collective| call.source.len() * size_of(call) / sent_blocks.unwrap_or(1);
        // The roundest sizes first, so that each call is as aligned as its size, with no padding.
        calls.sort_by_key(|call| std::cmp::Reverse(alignment(bytes_of(call))));
        let sizes: Vec<usize> = calls.iter().map(bytes_of).collect();
        let payload: usize = sizes.iter().sum();
        let flag_bytes = if with_flags { flags::COUNT * dtype.size() } else { 0 };
        // NCCL copies a byte at a time unless every rank's block is aligned, and so would our kernels.
        let granule = if received_blocks.is_some() { VECTOR_BYTES } else { 1 };
        let block = (payload + flag_bytes).next_multiple_of(granule);

        let (sent, received) = (sent_blocks.unwrap_or(1), received_blocks.unwrap_or(1));
        let send = take_scratch(self.scratch_bytes, block * sent);
        let receive = if received_blocks.is_some() {
            take_scratch(self.scratch_bytes, block * received)
        } else {
            send
        };
        let control = block - payload;
        let message = Message {
            pattern,
            dtype,
            send,
            send_bytes: block * sent,
            receive,
            receive_bytes: block * received,
            control_bytes: [control * sent, control * received],
        };
        let (sent_blocks, received_blocks) =
            (sent_blocks.map(|_| block), received_blocks.map(|_| block));

        let (mut before, mut after, mut offset) = (Vec::new(), Vec::new(), 0);
        for (Collective { source, target, .. }, bytes) in calls.into_iter().zip(sizes) {
            let Buffer { dtype, scaled, .. } = self.buffers[source.buffer];
            let is_sent_in_place = self.move_into_message(&source, send + offset, sent_blocks);
            let is_received_in_place = match received_blocks {
                None => is_sent_in_place,
                Some(_) => {
                    self.buffers[target.buffer].scaled == scaled
                        && self.move_into_message(&target, receive + offset, received_blocks)
                }
            };
            if !is_sent_in_place {
                before.push(Op::copy(
                    self.window(send + offset, dtype, &source.shape(), sent_blocks, scaled),
                    source,
                ));
            }
            if !is_received_in_place {
                let window =
                    self.window(receive + offset, dtype, &target.shape(), received_blocks, scaled);
                after.push(Op::copy(target, window));
            }
            offset += bytes;
        }
        if block > payload + flag_bytes {
            let padding = block - payload - flag_bytes;
            let window = self.window(
                send + block - padding,
                DType::U8,
                &[sent, padding],
                Some(block),
                false,
            );
            before.push(Op::fill(window, 0.0));
        }
        if with_flags {
            before.extend(flags::write_to(&self.window(
                send + payload,
                dtype,
                &[sent, flags::COUNT],
                Some(block),
                false,
            ))?);
            after.push(flags::read_from(self.window(
                receive + payload,
                dtype,
                &[received, flags::COUNT],
                Some(block),
                false,
            )));
        }
        Ok(Staging { message, before, after: [after, Vec::new()] })
    }

    /// Scratch that has no memory yet can be computed where it is sent from, and used where it
    /// arrives. With `block`, its first axis must then step that many bytes.
    fn move_into_message(&mut self, view: &View, address: usize, block: Option<usize>) -> bool {
        let ranks = self.plan.packing.world_size;
        let stride = block.map(|block| block / self.buffers.dtype(view).size());
        let gapped = stride.filter(|&stride| ranks > 1 && stride * ranks != view.len());
        let moves = can_move(view, self.buffers)
            && gapped.is_none_or(|stride| self.spread.claim(view, stride));
        if moves {
            self.buffers[view.buffer].address = Some(address);
        }
        moves
    }

    /// A view of part of a message. With `block`, its first axis steps that many bytes.
    fn window(
        &mut self,
        address: usize,
        dtype: DType,
        shape: &[usize],
        block: Option<usize>,
        scaled: bool,
    ) -> View {
        let id =
            self.buffers.add(Buffer { scaled, ..Buffer::new(Kind::Scratch, dtype, 0).at(address) });
        let mut view = View::contiguous(id, 0, shape);
        if let (Some(block), Some(Dim { stride, .. })) = (block, view.dims.first_mut()) {
            *stride = block / dtype.size();
        }
        self.buffers[id].len = view.span().end;
        view
    }

    fn finish(mut self) -> (Plan, Bindings) {
        self.spread.apply(&mut self.plan.ops, self.buffers);
        for id in self.buffers.ids() {
            if let Some(original) = self.buffers[id].alias_of {
                self.buffers[id].address = self.buffers[original].address;
            }
            let buffer = &mut self.buffers[id];
            // Scratch that no op has used yet may still move into a later message.
            let needs_memory = buffer.defined > 0 && buffer.transient.is_none() || buffer.len == 0;
            if buffer.address.is_none() && needs_memory {
                buffer.address = Some(take_scratch(self.scratch_bytes, buffer.bytes()));
            }
        }
        self.plan.digest = self.digest.finish();
        self.plan.bind(self.buffers, &mut self.binder);
        (self.plan, self.binder.bindings)
    }
}
