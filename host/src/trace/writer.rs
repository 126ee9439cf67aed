//! Writes a trace one gradient at a time, in any order. What never comes stays zeros.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::NamedTempFile;

use super::{FORMAT, PREFIX_BYTES, VERSION};
use crate::Parameter;

/// The most that the safetensors format allows.
const LARGEST_HEADER: usize = 100_000_000;
const SMALLEST_ENTRY: usize = 64;

pub struct TraceWriter {
    /// It takes its real name only when it is finished.
    file: NamedTempFile,
    path: PathBuf,
    ranks: usize,
    model: Vec<Parameter>,
    header_bytes: usize,
    /// Of each gradient in the data, by step, then rank, then parameter; and of the data's end.
    offsets: Vec<usize>,
}

impl TraceWriter {
    pub fn create(
        path: &Path,
        model: &[Parameter],
        steps: usize,
        ranks: usize,
    ) -> io::Result<Self> {
        let too_long = || io::Error::other("it would hold too many tensors; record fewer steps");
        if path.is_dir() {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        if steps.saturating_mul(ranks * model.len().max(1)) > LARGEST_HEADER / SMALLEST_ENTRY {
            return Err(too_long());
        }
        let (header, offsets) = lay_out(model, steps, ranks)?;
        let header_bytes = header.len().next_multiple_of(PREFIX_BYTES);
        if header_bytes > LARGEST_HEADER {
            return Err(too_long());
        }

        let path = std::path::absolute(path)?;
        let file = crate::files::temporary_beside(&path)?;
        let writer = Self { file, path, ranks, model: model.into(), header_bytes, offsets };
        // A file system that can't hold it may say so now.
        writer.end_after(steps)?;
        Ok(writer)
    }

    pub fn write(
        &mut self,
        step: usize,
        rank: usize,
        parameter: usize,
        bytes: &[u8],
    ) -> io::Result<()> {
        let start = self.position((step * self.ranks + rank) * self.model.len() + parameter);
        self.file.seek(SeekFrom::Start(start))?;
        self.file.write_all(bytes)
    }

    /// Keeps the first `steps` steps, which may be fewer than it was created for.
    pub fn finish(mut self, steps: usize) -> io::Result<()> {
        let (mut header, _) = lay_out(&self.model, steps, self.ranks)?;
        // The format lets a header end in spaces, so the data need not move.
        header.resize(self.header_bytes, b' ');
        self.file.rewind()?;
        self.file.write_all(&(header.len() as u64).to_le_bytes())?;
        self.file.write_all(&header)?;
        self.end_after(steps)?;
        crate::files::commit(self.file, &self.path)
    }

    fn end_after(&self, steps: usize) -> io::Result<()> {
        self.file.as_file().set_len(self.position(steps * self.ranks * self.model.len()))
    }

    fn position(&self, gradient: usize) -> u64 {
        (PREFIX_BYTES + self.header_bytes + self.offsets[gradient]) as u64
    }
}

/// The header, and the offsets.
fn lay_out(model: &[Parameter], steps: usize, ranks: usize) -> io::Result<(Vec<u8>, Vec<usize>)> {
    let (mut tensors, mut offsets, mut end) = (Vec::new(), vec![0], 0);
    for (step, rank) in (0..steps).flat_map(|step| (0..ranks).map(move |rank| (step, rank))) {
        for parameter in model {
            let start = end;
            end += parameter.numel() * parameter.dtype().size();
            let (dtype, shape) = (parameter.dtype().to_safetensors(), parameter.shape().into());
            let info = TensorInfo { dtype, shape, data_offsets: (start, end) };
            tensors.push((format!("{step}/{rank}/{}", parameter.name()), info));
            offsets.push(end);
        }
    }
    let names: Vec<&str> = model.iter().map(Parameter::name).collect();
    let aliases = model.iter().map(|each| (each.name(), Vec::from_iter(each.names().skip(1))));
    let aliases = BTreeMap::from_iter(aliases.filter(|(_, others)| !others.is_empty()));
    let metadata = HashMap::from([
        ("aliases".into(), serde_json::to_string(&aliases)?),
        ("format".into(), FORMAT.into()),
        ("version".into(), VERSION.into()),
        ("parameters".into(), serde_json::to_string(&names)?),
    ]);
    let header = Metadata::new(Some(metadata), tensors).map_err(io::Error::other)?;
    Ok((serde_json::to_vec(&header)?, offsets))
}
