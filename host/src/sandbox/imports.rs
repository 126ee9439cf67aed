//! The functions that a hook calls.

use std::time::{Duration, Instant};

use super::decode::{self, pick};
use super::recording::MetricChange;
use super::session::{Handles, Session};
use super::wit::types::{self, Term};
use super::wit::{collectives, context, ops, tensors};
use super::{Host, Recording};
use crate::error::require;
use crate::job::context::{HookContext, RESERVED_PREFIX};
use crate::job::state::{Owner, Role, SlotSpec};
use crate::limits::Limit;
use crate::message::{Operator, Pattern};
use crate::plan::{Formula, View};
use crate::{DType, Error, Level, Result, random, text};

const MAX_METRICS: usize = 100_000;
const LONGEST_METRIC_NAME: usize = 256;
const READ_WORK: f64 = 1000.0;

type Reply<T> = wasmtime::Result<T>;

/// What a tensor call works with.
struct TensorCall<'a> {
    context: &'a mut HookContext<'a>,
    open: &'a mut Recording,
    host: &'a mut dyn Host,
    handles: &'a Handles,
}

impl TensorCall<'_> {
    fn view(&self, handle: u64) -> Result<View> {
        self.handles.view(handle).cloned()
    }

    fn formula(&self, terms: &[Term]) -> Result<Formula> {
        let mut formula = Formula::with_capacity(terms.len());
        for term in terms {
            formula.push(decode::token(term, |handle| self.view(handle))?);
        }
        Ok(formula)
    }

    fn collective(&mut self, pattern: Pattern, target: u64, source: u64) -> Result<()> {
        let (target, source) = (self.view(target)?, self.view(source)?);
        self.open.recorder.collective(pattern, target, source, self.context.world_size)
    }
}

impl Session {
    /// Runs a tensor call, and puts its name in any error.
    fn call<T: Default>(
        &mut self,
        name: &str,
        call: impl FnOnce(&mut TensorCall) -> Result<T>,
    ) -> Reply<T> {
        self.check_rejection()?;
        let outcome = match self.open.as_mut().map(|open| open.split()) {
            Some((open, host)) => {
                open.has_tensor_calls = true;
                call(&mut TensorCall {
                    context: self.context.get()?,
                    open,
                    host,
                    handles: &self.handles,
                })
            }
            None => Err(Error::Hook("tensors exist only in `begin_step` and `reduce`".into())),
        };
        let outcome = outcome.map_err(|error| error.reworded(|cause| format!("{name}: {cause}")));
        Ok(self.defer_in_python(outcome)?)
    }

    fn make(
        &mut self,
        name: &str,
        call: impl FnOnce(&mut TensorCall) -> Result<View>,
    ) -> Reply<u64> {
        let view = self.call(name, |made| {
            made.open.recorder.meter.charge(Limit::Handles, 1.0)?;
            call(made).map(Some)
        })?;
        Ok(view.map_or(0, |view| self.handles.issue(view)))
    }

    /// Notes that the hook does something that no replay could.
    fn needs_guest(&mut self) {
        self.open.iter_mut().for_each(|open| open.recording.needs_guest = true);
    }

    /// Returns the new value.
    fn change_metric(&mut self, name: &str, change: MetricChange) -> Result<f64> {
        require!(
            name.len() <= LONGEST_METRIC_NAME,
            "a metric's name has at most {LONGEST_METRIC_NAME} bytes"
        );
        let context = self.context.get()?;
        require!(
            context.metrics.len() < MAX_METRICS,
            "it made {MAX_METRICS} metrics; use fewer names"
        );
        let name = context.metric(text::printable(name)).ok_or_else(|| {
            Error::Hook("a metric's name that starts like `rule1/` is a rule's; use another".into())
        })?;
        if let Some(open) = &mut self.open {
            let so_far = open.recording.effects.metrics.entry(name.clone()).or_default();
            *so_far = so_far.then(change);
        }
        let metric = context.metrics.entry(name).or_default();
        change.apply(metric);
        Ok(*metric)
    }
}

fn widen(shape: &[usize]) -> Vec<u64> {
    shape.iter().map(|&size| size as u64).collect()
}

impl types::Host for Session {}

impl context::Host for Session {
    fn rank(&mut self) -> Reply<u32> {
        Ok(self.context.get()?.rank as u32)
    }

    fn world_size(&mut self) -> Reply<u32> {
        Ok(self.context.get()?.world_size as u32)
    }

    fn step(&mut self) -> Reply<u64> {
        Ok(self.context.get()?.step)
    }

    fn epoch(&mut self) -> Reply<u64> {
        Ok(self.context.get()?.epoch)
    }

    fn loss_scale(&mut self) -> Reply<u64> {
        self.make("loss-scale", |call| Ok(call.open.recorder.loss_scale()))
    }

    fn trainer_value(&mut self, name: String) -> Reply<Option<f64>> {
        self.reads_values |= !name.starts_with(RESERVED_PREFIX);
        Ok(self.context.get()?.value(&name))
    }

    fn parameters(&mut self) -> Reply<Vec<context::Parameter>> {
        let lent = self.context.get()?;
        let describe = |&index: &usize| {
            let parameter = &lent.parameters[index];
            let shape = widen(&parameter.memory_shape());
            context::Parameter {
                name: parameter.name().into(),
                shape,
                dtype: parameter.dtype() as u32,
            }
        };
        Ok(lent.visible().iter().map(describe).collect())
    }

    fn random_bits(&mut self, key: u64, per_rank: bool) -> Reply<u64> {
        self.needs_guest();
        Ok(random::bits(self.context.get()?.random_stream(key, per_rank), 0))
    }

    fn log(&mut self, level: u32, message: String) -> Reply<()> {
        // Empty lines flood a log too.
        const LINE_OVERHEAD: usize = 64;
        self.meter().charge(Limit::LogBytes, (message.len() + LINE_OVERHEAD) as f64)?;
        let level = pick(&[Level::Debug, Level::Info, Level::Warning], level, "log level")?;
        self.needs_guest();
        (self.context.get()?.logger)(
            level,
            &format!("{}: {}", self.name, text::printable(&message)),
        );
        Ok(())
    }

    fn set_metric(&mut self, name: String, value: f64) -> Reply<()> {
        self.change_metric(&name, MetricChange::set(value))?;
        Ok(())
    }

    fn add_metric(&mut self, name: String, amount: f64) -> Reply<f64> {
        Ok(self.change_metric(&name, MetricChange::add(amount))?)
    }

    fn fail(&mut self, message: String) -> Reply<()> {
        Err(Error::Hook(text::printable(&message)).into())
    }
}

impl tensors::Host for Session {
    fn scratch(&mut self, dtype: u32, shape: Vec<u64>) -> Reply<u64> {
        self.make("scratch", |call| {
            call.open.recorder.scratch(decode::dtype(dtype)?, &decode::shape(&shape))
        })
    }

    fn state(
        &mut self,
        scope: u32,
        parameter: u32,
        name: String,
        role: u32,
        dtype: u32,
        shape: Vec<u64>,
    ) -> Reply<tensors::Slot> {
        let (mut is_new, mut waited) = (false, Duration::ZERO);
        let tensor = self.make("state", |TensorCall { context, open, host, .. }| {
            let role = pick(&[Role::Residual, Role::PerRank, Role::Shared], role, "role")?;
            let spec = SlotSpec { role, dtype: decode::dtype(dtype)?, shape: decode::shape(&shape) };
            require!(!spec.dtype.is_fp8(), "state can't be {}; keep it in bf16", spec.dtype);
            let owner = match pick(&[None, Some(context.scope().owner()), Some(Owner::Layout(context.layout))], scope, "scope")? {
                Some(owner) => owner,
                None => Owner::Parameter(pick(context.visible(), parameter, "parameter")?),
            };
            if role == Role::Residual || name == "residual" {
                let fits = matches!(owner, Owner::Parameter(index) if context.parameters[index].memory_shape()[..] == spec.shape[..]);
                require!(
                    fits && role == Role::Residual && name == "residual" && spec.dtype == DType::F32,
                    "a residual is a parameter's slot `residual`, with that role, in f32 and in the parameter's shape"
                );
            }
            if !context.is_buckets_own(owner) && !std::mem::replace(&mut open.effects.shares_state, true) {
                let started = Instant::now();
                host.finish_earlier_buckets()?;
                waited = started.elapsed();
            }
            context.state.is_claimed_across_buckets |= matches!(owner, Owner::Parameter(_)) && !context.is_buckets_own(owner);
            let claimed = context.state.claim((owner, name), spec, context.route, open.serial, &mut open.recorder, |bytes| host.allocate(bytes))?;
            is_new = claimed.1;
            open.needs_guest |= is_new;
            Ok(claimed.0)
        })?;
        self.clock.waited += waited;
        Ok(tensors::Slot { tensor, is_new })
    }

    fn axis_count(&mut self, source: u64) -> Reply<u32> {
        self.call("shape", |call| Ok(call.handles.view(source)?.dims.len() as u32))
    }

    fn axis_size(&mut self, source: u64, axis: u32) -> Reply<u64> {
        self.call("shape", |call| {
            Ok(pick(&call.handles.view(source)?.dims, axis, "axis")?.size as u64)
        })
    }

    fn dtype_of(&mut self, source: u64) -> Reply<u32> {
        self.call("dtype", |call| {
            Ok(call.open.recorder.buffers.dtype(call.handles.view(source)?) as u32)
        })
    }

    fn slice(&mut self, source: u64, axis: u32, start: u64, count: u64, step: u64) -> Reply<u64> {
        let [start, count, step] = [start, count, step].map(decode::size);
        self.make("slice", |call| {
            call.handles.view(source)?.slice(axis as usize, start, count, step)
        })
    }

    fn reshape(&mut self, source: u64, shape: Vec<u64>) -> Reply<u64> {
        self.make("reshape", |call| call.handles.view(source)?.reshape(&decode::shape(&shape)))
    }

    fn permute(&mut self, source: u64, axes: Vec<u32>) -> Reply<u64> {
        let axes: Vec<usize> = axes.into_iter().map(|axis| axis as usize).collect();
        self.make("permute", |call| call.handles.view(source)?.permute(&axes))
    }

    fn broadcast(&mut self, source: u64, shape: Vec<u64>) -> Reply<u64> {
        self.make("broadcast", |call| call.handles.view(source)?.broadcast(&decode::shape(&shape)))
    }
}

impl ops::Host for Session {
    fn assign(&mut self, target: u64, source: Vec<Term>) -> Reply<()> {
        self.call("assign", |call| {
            let (target, source) = (call.view(target)?, call.formula(&source)?);
            call.open.recorder.assign(target, source)
        })
    }

    fn evaluate(&mut self, source: Vec<Term>) -> Reply<u64> {
        self.make("evaluate", |call| {
            let source = call.formula(&source)?;
            call.open.recorder.evaluate(source)
        })
    }

    fn orthonormalize(&mut self, target: u64, epsilon: f64) -> Reply<()> {
        self.call("orthonormalize", |call| {
            let target = call.view(target)?;
            call.open.recorder.orthonormalize(target, epsilon)
        })
    }

    fn random(
        &mut self,
        target: u64,
        distribution: u32,
        a: f64,
        b: f64,
        key: u64,
        per_rank: bool,
    ) -> Reply<()> {
        self.call("random", |call| {
            let (target, distribution) =
                (call.view(target)?, decode::distribution(distribution, a, b)?);
            call.open.effects.random_keys.push((key, per_rank));
            call.open.recorder.random(
                target,
                distribution,
                call.context.random_stream(key, per_rank),
            )
        })
    }

    fn compact(
        &mut self,
        indices: u64,
        count: u64,
        source: Vec<Term>,
        threshold: Vec<Term>,
    ) -> Reply<()> {
        self.call("compact", |call| {
            let (indices, count) = (call.view(indices)?, call.view(count)?);
            let (source, threshold) = (call.formula(&source)?, call.formula(&threshold)?);
            call.open.recorder.compact(indices, count, source, threshold)
        })
    }

    fn top_k(&mut self, values: u64, indices: u64, source: Vec<Term>) -> Reply<()> {
        self.call("top-k", |call| {
            let (values, indices, source) =
                (call.view(values)?, call.view(indices)?, call.formula(&source)?);
            call.open.recorder.top_k(values, indices, source)
        })
    }

    fn gather(&mut self, target: u64, source: u64, indices: u64) -> Reply<()> {
        self.call("gather", |call| {
            let (target, source, indices) =
                (call.view(target)?, call.view(source)?, call.view(indices)?);
            call.open.recorder.gather(target, source, indices)
        })
    }

    fn scatter(&mut self, target: u64, indices: u64, values: Vec<Term>, mode: u32) -> Reply<()> {
        self.call("scatter", |call| {
            let (target, indices, values) =
                (call.view(target)?, call.view(indices)?, call.formula(&values)?);
            call.open.recorder.scatter(
                target,
                indices,
                values,
                pick(&[false, true], mode, "scatter mode")?,
            )
        })
    }

    fn pack(&mut self, target: u64, source: Vec<Term>, bits: u32) -> Reply<()> {
        self.call("pack", |call| {
            let (target, source) = (call.view(target)?, call.formula(&source)?);
            call.open.recorder.pack(target, source, bits)
        })
    }

    fn unpack(&mut self, target: u64, source: u64, bits: u32) -> Reply<()> {
        self.call("unpack", |call| {
            let (target, source) = (call.view(target)?, call.view(source)?);
            call.open.recorder.unpack(target, source, bits)
        })
    }

    fn upload(&mut self, target: u64, values: Vec<f64>) -> Reply<()> {
        self.call("upload", |call| {
            let target = call.view(target)?;
            call.open.recorder.upload(target, values)
        })
    }

    fn read(&mut self, sources: Vec<u64>) -> Reply<Vec<f64>> {
        let started = Instant::now();
        let values = self.call("read", |TensorCall { open, host, handles, .. }| {
            let sources: Vec<View> = sources
                .iter()
                .map(|&source| handles.view(source).cloned())
                .collect::<Result<_>>()?;
            // A read is not guest time, and even an empty one takes some.
            open.recorder.meter.charge(Limit::Work, READ_WORK)?;
            sources.iter().try_for_each(|source| open.recorder.prepare_read(source))?;
            open.needs_guest = true;
            host.read(&mut open.recorder, sources)
        });
        self.clock.waited += started.elapsed();
        values
    }
}

impl collectives::Host for Session {
    fn all_reduce(&mut self, target: u64, operator: u32) -> Reply<()> {
        self.call("all-reduce", |call| {
            let operator = pick(&[Operator::Sum, Operator::Max], operator, "operator")?;
            call.collective(Pattern::AllReduce(operator), target, target)
        })
    }

    fn all_gather(&mut self, target: u64, source: u64) -> Reply<()> {
        self.call("all-gather", |call| call.collective(Pattern::AllGather, target, source))
    }

    fn all_to_all(&mut self, target: u64, source: u64) -> Reply<()> {
        self.call("all-to-all", |call| call.collective(Pattern::AllToAll, target, source))
    }

    fn broadcast(&mut self, target: u64, root: u32) -> Reply<()> {
        self.call("broadcast", |call| {
            call.collective(Pattern::Broadcast { root: root as usize }, target, target)
        })
    }
}
