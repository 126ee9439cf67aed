//! `--shapes`: the parameters of the user's model, without its weights.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

use crate::{DType, Error, Parameter, Result, bucket_ranges, text};

/// DDP's default.
const BUCKET_BYTES: usize = 25 << 20;
/// What checking a bucket takes, for both ranks and a usual hook's state and scratch memory.
const BYTES_PER_ELEMENT: f64 = 100.0;
const FORMATS: &str =
    "give a .safetensors file, a folder of them, or a .json file such as {\"fc.weight\": [10, 64]}";

/// The model's buckets, without those that repeat an earlier one.
pub fn buckets(path: &Path) -> Result<Vec<Vec<Parameter>>> {
    let refuse = |problem| Error::Usage(text::printable(&format!("{} {problem}", path.display())));
    let parameters = if path.is_dir() { of_folder(path) } else { of_file(path) }.map_err(refuse)?;
    if parameters.is_empty() {
        return Err(refuse(format!("has no floating-point tensors; {FORMATS}")));
    }
    let mut names = HashSet::new();
    for parameter in &parameters {
        parameter.check()?;
        if !names.insert(parameter.name()) {
            let name = parameter.name();
            return Err(refuse(format!("has `{name}` twice; name the files of one model")));
        }
    }

    // A hook may go by names, but hardly by a layer's number.
    let kind = |parameter: &Parameter| {
        let name = parameter.name().replace(|c: char| c.is_ascii_digit(), "");
        (name, parameter.shape().to_vec(), parameter.dtype())
    };
    let mut seen = HashSet::new();
    let ranges = bucket_ranges(&parameters, BUCKET_BYTES).into_iter();
    let buckets = ranges.map(|range| parameters[range].to_vec());
    let buckets: Vec<_> =
        buckets.filter(|bucket| seen.insert(Vec::from_iter(bucket.iter().map(kind)))).collect();
    let free = free_memory().unwrap_or(f64::INFINITY);
    buckets.iter().try_for_each(|bucket| fits(bucket, free)).map_err(refuse)?;
    Ok(buckets)
}

fn of_folder(folder: &Path) -> Result<Vec<Parameter>, String> {
    let entries = folder.read_dir().map_err(unreadable)?.map(|entry| Ok(entry?.path()));
    let mut files: Vec<PathBuf> = entries.collect::<Result<_, _>>().map_err(unreadable)?;
    files.retain(|file| file.extension().is_some_and(|end| end == "safetensors"));
    files.sort();
    let mut parameters = Vec::new();
    for file in files {
        let within = |problem| format!("holds {}, which {problem}", file.display());
        parameters.extend(of_file(&file).map_err(within)?);
    }
    Ok(parameters)
}

fn of_file(path: &Path) -> Result<Vec<Parameter>, String> {
    // SAFETY: as for any mapped file, it must not be rewritten in place while it is open.
    let file = std::fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    let file = file.map_err(unreadable)?;
    let tensors = match path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json")) {
        true => of_json(&file)?,
        false => of_safetensors(&file)?,
    };
    let parameter = |(name, shape, dtype): NamedShape| match crate::plan::element_count(&shape) {
        Ok(_) => Ok(Parameter::new(name, &shape, dtype)),
        Err(_) => Err(format!("has `{name}` of shape {shape:?}, which is too large; mend it")),
    };
    tensors.into_iter().map(parameter).collect()
}

type NamedShape = (String, Vec<usize>, DType);

fn of_json(file: &[u8]) -> Result<Vec<NamedShape>, String> {
    let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_slice(file)
        .map_err(|error| format!("is not an object of names and shapes ({error}); {FORMATS}"))?;
    Ok(shapes.into_iter().map(|(name, shape)| (name, shape, DType::F32)).collect())
}

fn of_safetensors(file: &[u8]) -> Result<Vec<NamedShape>, String> {
    let (_, header) = SafeTensors::read_metadata(file)
        .map_err(|error| format!("is not a whole safetensors file ({error}); {FORMATS}"))?;
    let mut tensors = Vec::from_iter(header.tensors());
    tensors.sort_by_key(|(name, info)| (info.data_offsets, name.clone()));
    let with_gradient = tensors.into_iter().filter_map(|(name, info)| {
        let dtype = match info.dtype {
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::F32 | Dtype::F64 | Dtype::F8_E4M3 | Dtype::F8_E5M2 => DType::F32,
            _ => return None,
        };
        Some((name, info.shape.clone(), dtype))
    });
    Ok(with_gradient.collect())
}

fn unreadable(error: std::io::Error) -> String {
    format!("can't be read: {error}; check the path")
}

/// Otherwise the system would kill the command without a word.
fn fits(bucket: &[Parameter], free: f64) -> Result<(), String> {
    let elements: f64 = bucket.iter().map(|parameter| parameter.numel() as f64).sum();
    let needed = BYTES_PER_ELEMENT * elements;
    match bucket.iter().max_by_key(|parameter| parameter.numel()) {
        Some(largest) if needed > free => Err(format!(
            "has `{}` of shape {:?}, whose check takes about {} of memory, and {} are free; use a larger machine, or give it a smaller shape in a .json file",
            largest.name(),
            largest.shape(),
            text::bytes(needed),
            text::bytes(free)
        )),
        _ => Ok(()),
    }
}

/// In bytes, and at most the container's limit.
fn free_memory() -> Option<f64> {
    let read = |path| std::fs::read_to_string(path).ok();
    let facts = read("/proc/meminfo")?;
    let line = facts.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let kibibytes: f64 = line.split_whitespace().next()?.parse().ok()?;
    let limit = read("/sys/fs/cgroup/memory.max").and_then(|limit| limit.trim().parse().ok());
    Some((1024.0 * kibibytes).min(limit.unwrap_or(f64::INFINITY)))
}
