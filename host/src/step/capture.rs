//! Collects a few steps of every rank's gradients on rank 0, as a trace.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::Group;
use crate::agreement::Position;
use crate::backend::LossScale;
use crate::job::Job;
use crate::log::Logger;
use crate::trace::TraceWriter;
use crate::{Bucket, DType, Error, Level, Parameter, Result, text};

/// Dropping it writes the trace, with the whole steps that it has.
pub struct TraceCapture {
    steps: Range<u64>,
    whole_steps: u64,
    /// How many parameters the step under way has given.
    captured: usize,
    log: Logger,
    path: PathBuf,
    /// The file's, which stay if the first bucket turns out to have a narrower one.
    dtypes: Vec<DType>,
    /// A trace has what rank 0 and its peers get.
    is_recorded: bool,
    /// Rank 0's. A write that fails spoils the trace, but not the training.
    writer: Option<io::Result<TraceWriter>>,
}

impl TraceCapture {
    /// Of the job's next steps.
    pub fn new(job: &Job, path: &Path, steps: u64) -> Result<Self> {
        if steps == 0 {
            return Err(Error::Usage("a trace needs at least 1 step".into()));
        }
        let create = || {
            TraceWriter::create(path, &job.parameters, steps as usize, job.world_size)
                .map_err(|error| Error::Usage(unwritable(path, &error)))
        };
        Ok(Self {
            steps: job.steps.next()..job.steps.next().saturating_add(steps),
            whole_steps: 0,
            captured: 0,
            log: job.logger.clone(),
            path: path.into(),
            dtypes: job.parameters.iter().map(Parameter::dtype).collect(),
            is_recorded: job.topology.peers().contains(&0),
            writer: (job.topology.rank == 0).then(create).transpose()?.map(Ok),
        })
    }

    pub fn add(
        &mut self,
        group: &mut Group,
        position: &Position,
        bucket: &Bucket,
        model: &[Parameter],
    ) -> Result<()> {
        if !self.steps.contains(&position.step) || !self.is_recorded {
            return Ok(());
        }
        group.control(false).barrier(position)?;
        let (transport, lane) = (group.control.transport.clone(), group.lane()?);
        lane.wait()?;
        let scale = bucket.loss_scale.unwrap_or(LossScale::Value(1.0));
        // SAFETY: the bucket borrows its loss scale.
        let scale = unsafe { scale.read(&mut *lane.backend) }?;
        let mut copy = |address, bytes| {
            let mut bytes = vec![0; bytes];
            // SAFETY: the bucket borrows its gradients.
            unsafe { lane.backend.copy_out(address, &mut bytes) }.map(|()| bytes)
        };
        for (index, span) in
            bucket.spans(model, bucket.address).filter(|(_, span)| !span.is_empty())
        {
            let scaled = copy(span.start, span.len())?;
            let unscaled =
                self.dtypes[index].encode(bucket.dtype.decode(&scaled).map(|value| value / scale));
            let own = model[index].to_logical(unscaled);
            let mut all = vec![0; own.len() * transport.world_size];
            transport.lock().all_gather(&own, &mut all)?;
            let step = (position.step - self.steps.start) as usize;
            if let Some(Ok(writer)) = &mut self.writer
                && let Err(error) = all
                    .chunks(own.len())
                    .zip(0..)
                    .try_for_each(|(bytes, rank)| writer.write(step, rank, index, bytes))
            {
                self.writer = Some(Err(error));
            }
        }
        // A step that the hook then fails in is worth having.
        self.captured += bucket.parameters.len();
        if self.captured == model.len() {
            self.whole_steps = position.step - self.steps.start + 1;
        }
        Ok(())
    }

    /// Returns whether that was its last.
    pub fn end_step(&mut self, completed_steps: u64) -> bool {
        self.captured = 0;
        self.whole_steps = completed_steps.min(self.steps.end).saturating_sub(self.steps.start);
        completed_steps >= self.steps.end
    }
}

impl Drop for TraceCapture {
    fn drop(&mut self) {
        let Some(writer) = self.writer.take() else { return };
        let (path, kept) = (self.path.display(), self.whole_steps);
        let wanted = self.steps.end - self.steps.start;
        let written = writer.and_then(|writer| match kept {
            0 => Ok(()),
            _ => writer.finish(kept as usize),
        });
        let (level, message) = match written {
            Err(error) => (Level::Warning, unwritable(&self.path, &error)),
            Ok(()) if kept == wanted => (Level::Info, format!("recorded {path}")),
            Ok(()) if kept == 0 => (
                Level::Warning,
                format!(
                    "the recording ended before it had a whole step, so {path} was not written"
                ),
            ),
            Ok(()) => (
                Level::Warning,
                format!(
                    "the recording ended early, so {path} has {kept} of the {wanted} steps asked for"
                ),
            ),
        };
        (self.log)(level, &text::printable(&message));
    }
}

fn unwritable(path: &Path, error: &io::Error) -> String {
    text::printable(&format!("a trace can't be written to the file {}: {error}", path.display()))
}
