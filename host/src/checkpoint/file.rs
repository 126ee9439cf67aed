//! One rank's snapshot as a safetensors file.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use safetensors::SafeTensors;
use safetensors::tensor::{Metadata, TensorInfo};
use xxhash_rust::xxh3::Xxh3Default;

use super::{CheckpointHeader, Snapshot, Tensor, parse_stamped, refusal};
use crate::{DType, Result, files};

const HEADER_KEY: &str = "gradhook";
const CHECKSUM_KEY: &str = "xxh3";
/// Marks the caller's own tensors.
const EXTRA_PREFIX: &str = "extra:";

pub fn write(snapshot: &Snapshot, path: &Path) -> io::Result<()> {
    let mut tensors: Vec<_> = named_tensors(snapshot).collect();
    // The widest first, so that each is aligned.
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.size()));
    let mut end = 0;
    let place = |(name, tensor): &(Cow<str>, &Tensor)| {
        let start = end;
        end += tensor.bytes.len();
        let (dtype, shape) = (tensor.dtype.to_safetensors(), tensor.shape.clone());
        (name.to_string(), TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let header = snapshot.header_json();
    let metadata = HashMap::from([
        (CHECKSUM_KEY.into(), checksum(&header, snapshot)),
        (HEADER_KEY.into(), header),
    ]);
    let index = Metadata::new(Some(metadata), tensors.iter().map(place).collect());
    let mut index = serde_json::to_vec(&index.map_err(io::Error::other)?)?;
    index.resize(index.len().next_multiple_of(size_of::<u64>()), b' ');

    let mut file = BufWriter::new(files::temporary_beside(path)?);
    file.write_all(&(index.len() as u64).to_le_bytes())?;
    file.write_all(&index)?;
    tensors.iter().try_for_each(|(_, tensor)| file.write_all(&tensor.bytes))?;
    files::commit(file.into_inner()?, path)
}

pub fn read(path: &Path) -> Result<Snapshot> {
    let refuse = |problem: String| refusal(format!("{} {problem}", path.display()));
    // SAFETY: a checkpoint's files are replaced by renaming, never rewritten in place.
    let bytes = std::fs::File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
    let bytes = bytes.map_err(|error| {
        refuse(format!(
            "can't be read: {error}; copy the checkpoint's whole folder to this machine"
        ))
    })?;
    parse(&bytes).map_err(refuse)
}

fn parse(bytes: &[u8]) -> Result<Snapshot, String> {
    let cut_short = |error| {
        format!("is truncated or damaged ({error}); copy it again, or use an earlier checkpoint")
    };
    let (_, index) = SafeTensors::read_metadata(bytes).map_err(cut_short)?;
    let entry =
        |key| index.metadata().as_ref().and_then(|all| all.get(key)).map_or("", String::as_str);
    let header: CheckpointHeader = parse_stamped(entry(HEADER_KEY))?;

    let mut snapshot = Snapshot { header, tensors: BTreeMap::new(), extras: BTreeMap::new() };
    for (name, view) in SafeTensors::deserialize(bytes).map_err(cut_short)?.iter() {
        let dtype = DType::from_safetensors(view.dtype()).ok_or_else(|| {
            format!("is damaged: `{name}` is {}; use an earlier checkpoint", view.dtype())
        })?;
        let tensor = Tensor { dtype, shape: view.shape().into(), bytes: view.data().into() };
        match name.strip_prefix(EXTRA_PREFIX).filter(|_| !snapshot.header.slots.contains_key(name))
        {
            Some(extra) => snapshot.extras.insert(extra.into(), tensor),
            None => snapshot.tensors.insert(name.into(), tensor),
        };
    }
    if checksum(entry(HEADER_KEY), &snapshot) != entry(CHECKSUM_KEY) {
        return Err(
            "is damaged, as its checksum shows; copy it again, or use an earlier checkpoint".into(),
        );
    }
    Ok(snapshot)
}

fn named_tensors(snapshot: &Snapshot) -> impl Iterator<Item = (Cow<'_, str>, &Tensor)> {
    let slots = snapshot.tensors.iter().map(|(name, tensor)| (name.into(), tensor));
    let extras = snapshot.extras.iter();
    slots.chain(extras.map(|(name, tensor)| (format!("{EXTRA_PREFIX}{name}").into(), tensor)))
}

fn checksum(header: &str, snapshot: &Snapshot) -> String {
    let mut digest = Xxh3Default::new();
    digest.update(header.as_bytes());
    for (name, tensor) in named_tensors(snapshot) {
        digest.update(name.as_bytes());
        digest.update(&[tensor.dtype as u8]);
        tensor.shape.iter().for_each(|&size| digest.update(&(size as u64).to_le_bytes()));
        digest.update(&tensor.bytes);
    }
    format!("{:016x}", digest.digest())
}
