//! Collects a few steps of every rank's gradients on rank 0, as a trace.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::comm::{Agreed, Among, Local};
use crate::job::Job;
use crate::log::Logger;
use crate::runtime::Runtime;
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

    pub fn add(&mut self, rt: &mut Runtime, bucket: &Bucket) -> Agreed<()> {
        if !self.steps.contains(&rt.job.step()) || !self.is_recorded {
            return Ok(());
        }
        let step = (rt.job.step() - self.steps.start) as usize;
        let gradients = rt.locally(|rt| self.unscaled_gradients(rt, bucket))?;
        rt.report_bad_index(false).barrier(Among::Peers)?;
        for (index, own) in gradients {
            let all = rt.comm.gather_bytes(&own)?;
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
        if self.captured == rt.job.parameters.len() {
            self.whole_steps = step as u64 + 1;
        }
        Ok(())
    }

    /// Each parameter's index, and its gradient as the file has it.
    fn unscaled_gradients(
        &self,
        rt: &mut Runtime,
        bucket: &Bucket,
    ) -> Local<Vec<(usize, Vec<u8>)>> {
        let (model, lane) = (&rt.job.parameters, rt.lanes.lane()?);
        lane.wait()?;
        // SAFETY: the bucket borrows its loss scale.
        let scale = unsafe { bucket.scale().read(&mut *lane.backend) }?;
        let copy = |(index, span): (usize, Range<usize>)| {
            let mut scaled = vec![0; span.len()];
            // SAFETY: the bucket borrows its gradients.
            unsafe { lane.backend.copy_out(span.start, &mut scaled) }?;
            let unscaled = bucket.dtype.decode(&scaled).map(|value| value / scale);
            Ok((index, model[index].to_logical(self.dtypes[index].encode(unscaled))))
        };
        bucket.spans(model, bucket.address).filter(|(_, span)| !span.is_empty()).map(copy).collect()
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
