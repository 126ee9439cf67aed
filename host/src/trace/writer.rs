//! Writes a trace one gradient at a time, in any order. What never comes stays zeros.

use std::collections::HashMap;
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
    /// It takes its real name only when it is whole.
    file: NamedTempFile,
    path: PathBuf,
    ranks: usize,
    parameters: usize,
    /// By step, then rank, then parameter.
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
        let (mut tensors, mut end) = (Vec::new(), 0);
        for (step, rank) in (0..steps).flat_map(|step| (0..ranks).map(move |rank| (step, rank))) {
            for parameter in model {
                let start = end;
                end += parameter.numel() * parameter.dtype().size();
                let (dtype, shape) = (parameter.dtype().to_safetensors(), parameter.shape().into());
                let info = TensorInfo { dtype, shape, data_offsets: (start, end) };
                tensors.push((format!("{step}/{rank}/{}", parameter.name()), info));
            }
        }
        let starts: Vec<usize> = tensors.iter().map(|(_, info)| info.data_offsets.0).collect();
        let names: Vec<&str> = model.iter().map(Parameter::name).collect();
        let metadata = HashMap::from([
            ("format".into(), FORMAT.into()),
            ("version".into(), VERSION.into()),
            ("parameters".into(), serde_json::to_string(&names)?),
        ]);
        let header = Metadata::new(Some(metadata), tensors).map_err(io::Error::other)?;
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(PREFIX_BYTES), b' ');
        if header.len() > LARGEST_HEADER {
            return Err(too_long());
        }

        let path = std::path::absolute(path)?;
        let mut file = crate::files::temporary_beside(&path)?;
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        let data_start = PREFIX_BYTES + header.len();
        file.as_file().set_len((data_start + end) as u64)?;
        let offsets = starts.into_iter().map(|start| data_start + start).collect();
        Ok(Self { file, path, ranks, parameters: model.len(), offsets })
    }

    pub fn write(
        &mut self,
        step: usize,
        rank: usize,
        parameter: usize,
        bytes: &[u8],
    ) -> io::Result<()> {
        let offset = self.offsets[(step * self.ranks + rank) * self.parameters + parameter];
        self.file.seek(SeekFrom::Start(offset as u64))?;
        self.file.write_all(bytes)
    }

    pub fn finish(self) -> io::Result<()> {
        crate::files::commit(self.file, &self.path)
    }
}
