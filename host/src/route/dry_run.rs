//! Finds out how a config's hooks send gradients, by recording their calls and running none.
//!
//! Few hooks declare anything about their collectives, and released ones never will.

use std::collections::BTreeMap;

use super::{Hooks, load_hooks};
use crate::backend::Memory;
use crate::job::Job;
use crate::job::state::{Owner, Role, Unowned};
use crate::plan::{Op, Recorder, View, virtual_bucket};
use crate::sandbox::{Host, Recording};
use crate::stats::Payload;
use crate::{Config, Result};

/// Past a warm-up that the hook has not claimed, in steps or epochs. As a prime, it is no period's end.
const LATE: u64 = 1_000_003;
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub struct Findings {
    /// Some parameter sends more through other collectives than through all-reduces.
    pub gathers: bool,
    /// Some state is not of one parameter, or has no mean over ranks.
    pub has_undividable_state: bool,
}

/// `job` is a new one, which this uses up.
pub fn dry_run(config: &Config, job: Job) -> Result<Findings> {
    let (mut hooks, mut job, _) = load_hooks(config, job)?;
    let mut host = DryHost::default();
    for route in 0..hooks.routes.len() {
        let first = hooks.routes[route].guest.claims.first_compressed_step;
        host.has_read = false;
        let recorded = [(first, 0), (first.saturating_add(LATE), LATE)].into_iter().try_for_each(
            |(step, epoch)| {
                job.steps.restart_at(step);
                job.epoch = epoch;
                record_step(&mut hooks, route, &mut job, &mut host)
            },
        );
        // What it read was made up, so a failure after that says nothing about the hook.
        if !host.has_read {
            recorded?;
        }
    }
    let has_undividable_state = job.state.slots().any(|((owner, _), slot)| {
        let has_mean = slot.spec.role == Role::Shared || slot.spec.dtype.is_float();
        !(has_mean && matches!(owner, Owner::Parameter(_)))
    });
    Ok(Findings { gathers: host.gathers || hooks.claims().may_gather, has_undividable_state })
}

/// What hooks would send of each parameter in a step. It leaves out those whose hook fails, or reads
/// values, and so may send any amount. `job` is a new one, which this uses up.
pub fn bytes_by_parameter(
    config: &Config,
    job: Job,
    step: u64,
    epoch: u64,
) -> BTreeMap<usize, u64> {
    let mut all = BTreeMap::new();
    let Ok((mut hooks, mut job, _)) = load_hooks(config, job) else { return all };
    job.steps.restart_at(step);
    job.epoch = epoch;
    for route in 0..hooks.routes.len() {
        let mut host = DryHost::default();
        if record_step(&mut hooks, route, &mut job, &mut host).is_ok() && !host.has_read {
            all.extend(host.bytes);
        }
    }
    all
}

/// Each parameter is a bucket, so that the small ones that a hook leaves uncompressed can't
/// outweigh the others.
fn record_step(hooks: &mut Hooks, route: usize, job: &mut Job, host: &mut DryHost) -> Result<()> {
    for (place, index) in job.scopes.all[route].visible.clone().into_iter().enumerate() {
        let parameter = job.parameters[index].clone();
        job.buckets += 1;
        let layout = job.scopes.all[route].layout(&[index], &job.parameters);
        job.state.enter_layout(layout, &[index]);
        let recorder = Recorder::new(hooks.meter(route, job, parameter.numel()));
        let (guest, mut recording) =
            (&mut hooks.routes[route].guest, Recording::new(recorder, job.buckets));
        if place == 0 {
            recording = guest.begin_step(job.context(route, layout), recording, host)?;
        }
        let (address, shape) = (virtual_bucket(0), parameter.memory_shape());
        let gradient = recording.recorder.gradient(address, parameter.dtype(), &shape, false);
        let reduced =
            guest.reduce(job.context(route, layout), recording, host, &[(index, gradient)]);
        let reduced = reduced.map(|mut recording| host.count(&mut recording.recorder));
        let sent = std::mem::take(&mut host.sent);
        host.gathers |= sent.total() > 2 * sent.all_reduce;
        host.bytes.insert(index, sent.total());
        reduced?;
    }
    Ok(())
}

#[derive(Default)]
struct DryHost {
    next_address: usize,
    /// For the current parameter.
    sent: Payload,
    bytes: BTreeMap<usize, u64>,
    gathers: bool,
    has_read: bool,
}

impl DryHost {
    fn count(&mut self, recorder: &mut Recorder) {
        for op in recorder.take_partial().ops {
            if let Op::Collective(collective) = op {
                let dtype = recorder.buffers.dtype(&collective.source);
                self.sent.add(collective.pattern, (collective.source.len() * dtype.size()) as u64);
            }
        }
    }
}

impl Host for DryHost {
    fn allocate(&mut self, bytes: usize) -> Result<Box<dyn Memory>> {
        let address = self.next_address.max(ALIGNMENT);
        self.next_address = address.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        Ok(Box::new(Unowned(address)))
    }

    fn finish_earlier_buckets(&mut self) -> Result<()> {
        Ok(())
    }

    /// Ones, since a hook that counted zeros might send nothing.
    fn read(&mut self, recorder: &mut Recorder, sources: Vec<View>) -> Result<Vec<f64>> {
        self.has_read = true;
        self.count(recorder);
        Ok(vec![1.0; sources.iter().map(View::len).sum()])
    }
}
