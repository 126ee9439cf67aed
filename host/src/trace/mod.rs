//! Recorded gradients: a safetensors file with tensors named `<step>/<rank>/<parameter>`.

mod writer;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use crate::{DType, Error, Parameter, Result, text};

pub use writer::TraceWriter;

const FORMAT: &str = "gradhook-trace";
const VERSION: &str = "1";
/// A safetensors file starts with its header's length.
const PREFIX_BYTES: usize = 8;

pub struct Trace {
    pub name: String,
    pub parameters: Vec<Parameter>,
    pub steps: usize,
    pub ranks: usize,
    file: Mmap,
    /// By step, then rank, then parameter.
    gradients: Vec<Range<usize>>,
}

type TensorName<'a> = (usize, usize, &'a str);

impl Trace {
    pub fn open(path: &Path) -> Result<Self> {
        let name = text::printable(&path.to_string_lossy());
        let refuse =
            |problem: String| Error::Usage(format!("{name} {}", text::printable(&problem)));
        if path.is_dir() {
            return Err(refuse("is a folder; a trace is one .safetensors file".into()));
        }
        // SAFETY: as for any mapped file, it must not be rewritten in place while it is open.
        let file = std::fs::File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        let file =
            file.map_err(|error| refuse(format!("can't be read: {error}; check the path")))?;
        let (header_bytes, header) = SafeTensors::read_metadata(&file).map_err(|error| {
            refuse(format!("is not a whole safetensors file ({error}); copy or record it again"))
        })?;
        Self::index(name.clone(), file, &header, PREFIX_BYTES + header_bytes).map_err(refuse)
    }

    /// Little-endian, and not necessarily aligned.
    pub fn gradient(&self, step: usize, rank: usize, parameter: usize) -> &[u8] {
        &self.file
            [self.gradients[(step * self.ranks + rank) * self.parameters.len() + parameter].clone()]
    }

    fn index(
        name: String,
        file: Mmap,
        header: &Metadata,
        data_start: usize,
    ) -> Result<Self, String> {
        let metadata = header.metadata().clone().unwrap_or_default();
        check_version(&metadata)?;
        let named: BTreeMap<String, &TensorInfo> = header.tensors().into_iter().collect();
        let tensors = named
            .iter()
            .map(|(name, &info)| Ok((parse_key(name)?, info)))
            .collect::<Result<BTreeMap<_, _>, String>>()?;
        let parameters = parameters(&tensors, &metadata)?;
        let count = |of: fn(&TensorName) -> usize| {
            tensors.keys().map(of).max().unwrap_or(0).saturating_add(1)
        };
        let (steps, ranks) = (count(|key| key.0), count(|key| key.1));

        let mut gradients = Vec::new();
        for (step, rank) in (0..steps).flat_map(|step| (0..ranks).map(move |rank| (step, rank))) {
            for parameter in &parameters {
                let key = format!("{step}/{rank}/{}", parameter.name());
                let info = tensors.get(&(step, rank, parameter.name())).ok_or_else(|| {
                    format!("lacks the tensor `{key}`; every step and rank, counting from 0, needs every parameter")
                })?;
                let (dtype, shape) = (dtype_of(info, &key)?, &info.shape);
                if (dtype, &shape[..]) != (parameter.dtype(), parameter.shape()) {
                    return Err(format!(
                        "has `{key}` as {dtype} {shape:?}, and elsewhere that parameter is {} {:?}; record one model",
                        parameter.dtype(),
                        parameter.shape()
                    ));
                }
                gradients.push(data_start + info.data_offsets.0..data_start + info.data_offsets.1);
            }
        }
        Ok(Self { name, parameters, steps, ranks, file, gradients })
    }
}

fn check_version(metadata: &HashMap<String, String>) -> Result<(), String> {
    match (metadata.get("format"), metadata.get("version")) {
        (Some(format), Some(version)) if format == FORMAT && version != VERSION => Err(format!(
            "is a trace of version {version}, and this gradhook reads version {VERSION}; upgrade gradhook"
        )),
        _ => Ok(()),
    }
}

fn parse_key(name: &str) -> Result<TensorName<'_>, String> {
    let mut parts = name.splitn(3, '/');
    let mut number = || parts.next()?.parse().ok();
    let key = (|| Some((number()?, number()?)))().zip(parts.next());
    key.map(|((step, rank), parameter)| (step, rank, parameter))
        .ok_or_else(|| format!("has a tensor called `{name}`; a trace's are called <step>/<rank>/<parameter>, such as `0/0/fc.weight`"))
}

fn dtype_of(info: &TensorInfo, key: &str) -> Result<DType, String> {
    match info.dtype {
        Dtype::F32 => Ok(DType::F32),
        Dtype::F16 => Ok(DType::F16),
        Dtype::BF16 => Ok(DType::BF16),
        other => Err(format!("has `{key}` as {other}; save gradients as F32, F16 or BF16")),
    }
}

/// In the order that the metadata gives, and else by name.
fn parameters(
    tensors: &BTreeMap<TensorName, &TensorInfo>,
    metadata: &HashMap<String, String>,
) -> Result<Vec<Parameter>, String> {
    let aliases = metadata.get("aliases").map_or("{}", String::as_str);
    let mut aliases: HashMap<String, Vec<String>> = serde_json::from_str(aliases).map_err(
        |_| "has `aliases` metadata that is not a JSON object of lists of names; mend or remove it",
    )?;
    let mut by_name = BTreeMap::new();
    for (&(step, rank, name), info) in tensors {
        if !by_name.contains_key(name) {
            by_name.insert(
                name,
                Parameter::new(
                    name,
                    &info.shape,
                    dtype_of(info, &format!("{step}/{rank}/{name}"))?,
                )
                .with_aliases(aliases.remove(name).unwrap_or_default()),
            );
        }
    }
    if by_name.is_empty() {
        return Err("holds no tensors; record at least one step".into());
    }
    let Some(order) = metadata.get("parameters") else {
        return Ok(by_name.into_values().collect());
    };
    let order: Option<Vec<String>> = serde_json::from_str(order).ok();
    let ordered: Option<Vec<_>> =
        order.and_then(|order| order.iter().map(|name| by_name.remove(name.as_str())).collect());
    ordered
        .filter(|_| by_name.is_empty())
        .ok_or_else(|| "has `parameters` metadata that is not a JSON list of its parameters' names; mend or remove it".into())
}
