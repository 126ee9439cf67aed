//! Collects a few steps of every rank's gradients on rank 0, as a trace.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::{Bucket, Reducer};
use crate::agreement::{Lane, Place};
use crate::backend::LossScale;
use crate::log::Logger;
use crate::trace::TraceWriter;
use crate::{DType, Error, Level, Parameter, Result, text};

pub struct Recording {
    steps: Range<u64>,
    path: PathBuf,
    /// The file's, which stay if the first bucket turns out to have a narrower one.
    dtypes: Vec<DType>,
    /// Rank 0's. A write that fails spoils the trace, but not the training.
    writer: Option<io::Result<TraceWriter>>,
}

impl Reducer {
    /// Has rank 0 write all ranks' gradients from the next `steps` steps to a file for
    /// `gradhook run --replay`. They are unscaled, and travel uncompressed.
    pub fn record(&mut self, path: impl AsRef<Path>, steps: u64) -> Result<()> {
        let (path, job) = (path.as_ref(), self.director.job());
        let create = || {
            TraceWriter::create(path, &job.parameters, steps as usize, job.world_size)
                .map_err(|error| Error::Usage(unwritable(path, &error)))
        };
        let writer = match &self.director.recording {
            _ if steps == 0 => Err(Error::Usage("a trace needs at least 1 step".into())),
            Some(_) => {
                Err(Error::Usage("a trace is still being recorded; let it finish first".into()))
            }
            None => (job.rank == 0).then(create).transpose(),
        };
        let dtypes = job.parameters.iter().map(Parameter::dtype).collect();
        let writer = self.all_succeed(&format!("a recording of {steps} steps"), writer)?;
        let first = self.director.steps.next();
        let steps = first..first.saturating_add(steps);
        self.director.recording =
            Some(Recording { steps, path: path.into(), dtypes, writer: writer.map(Ok) });
        Ok(())
    }
}

impl Recording {
    pub fn add(
        &mut self,
        lane: &mut Lane,
        place: &Place,
        bucket: &Bucket,
        model: &[Parameter],
    ) -> Result<()> {
        if !self.steps.contains(&place.step) {
            return Ok(());
        }
        lane.meet(place)?;
        lane.backend.wait(&mut *lane.transport)?;
        let mut copy = |address, bytes| {
            let mut bytes = vec![0; bytes];
            // SAFETY: the bucket borrows its gradients and its loss scale.
            unsafe { lane.backend.copy_out(address, &mut bytes) }.map(|()| bytes)
        };
        let scale = match bucket.loss_scale {
            Some(LossScale::At(address)) => {
                bytemuck::pod_read_unaligned(&copy(address, size_of::<f32>())?)
            }
            Some(LossScale::Value(scale)) => scale,
            None => 1.0,
        };
        for (index, address) in bucket.places(model).filter(|&(index, _)| model[index].numel() > 0)
        {
            let scaled = copy(address, model[index].numel() * bucket.dtype.size())?;
            let unscaled =
                self.dtypes[index].encode(bucket.dtype.decode(&scaled).map(|value| value / scale));
            let own = model[index].to_logical(unscaled);
            let mut all = vec![0; own.len() * lane.transport.world_size()];
            lane.transport.all_gather(&own, &mut all)?;
            let step = (place.step - self.steps.start) as usize;
            if let Some(Ok(writer)) = &mut self.writer
                && let Err(error) = all
                    .chunks(own.len())
                    .zip(0..)
                    .try_for_each(|(bytes, rank)| writer.write(step, rank, index, bytes))
            {
                self.writer = Some(Err(error));
            }
        }
        Ok(())
    }

    pub fn is_complete(&self, completed_steps: u64) -> bool {
        completed_steps >= self.steps.end
    }

    pub fn finish(self, log: &Logger) {
        match self.writer.map(|writer| writer?.finish()) {
            Some(Ok(())) => {
                log(Level::Info, &text::printable(&format!("recorded {}", self.path.display())))
            }
            Some(Err(error)) => log(Level::Warning, &unwritable(&self.path, &error)),
            None => {}
        }
    }
}

fn unwritable(path: &Path, error: &io::Error) -> String {
    text::printable(&format!("a trace can't be written to the file {}: {error}", path.display()))
}
