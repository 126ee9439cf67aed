//! What the package hands over, as plain Rust values.

use std::collections::BTreeMap;

use gradhook::engine::{Applicant, Location, Piece, Shard, Strided, Tensor, Undo};
use gradhook::{Bucket, Config, DType, Error, Parameter, Result, Settings, Snapshot};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::errors;
use crate::policy::Policy;

/// An argument of a collective call. An exception in its place, or a value that doesn't convert,
/// is this rank's reason to fail, which the call shares with all ranks.
pub fn or_error<'py, T: FromPyObjectOwned<'py>>(given: &Bound<'py, PyAny>) -> Result<T> {
    if given.is_instance_of::<PyException>() {
        return Err(errors::from_python(given));
    }
    given.extract::<T>().map_err(|error| errors::from_python(error.into().value(given.py())))
}

pub fn dtype(name: &str) -> Result<DType> {
    serde_json::from_value(name.into()).map_err(|error| Error::Usage(error.to_string()))
}

#[derive(FromPyObject)]
pub struct SettingsSpec {
    threads: usize,
    seed: u64,
    group: u64,
    location: LocationSpec,
    prefers_nodes: bool,
    is_elastic: bool,
    commits: bool,
    pub lanes: usize,
    /// The size at which the caller's usual buckets end.
    pub bucket_bytes: usize,
}

impl SettingsSpec {
    pub fn to_settings(&self) -> Settings {
        let settings = Settings::default().threads(self.threads).seed(self.seed).group(self.group);
        let settings = if self.is_elastic { settings.elastic() } else { settings };
        let settings = if self.commits { settings.undoing(Undo::UntilCommit) } else { settings };
        settings.locate(self.location.clone().into(), self.prefers_nodes)
    }
}

/// A location and what must be alike on all members, or the rank's reason to stay out.
pub fn applicant(given: &Bound<PyAny>) -> Result<Applicant> {
    let (location, facts) = or_error::<(LocationSpec, _)>(given)?;
    Ok(Applicant { location: location.into(), facts })
}

/// A policy and the model's parameters, or the rank's reason to have none.
pub fn job(given: &Bound<PyAny>) -> Result<(Config, Vec<Parameter>)> {
    let (policy, specs) = or_error::<(Policy, Vec<ParameterSpec>)>(given)?;
    Ok((policy.0, specs.iter().map(ParameterSpec::to_parameter).collect::<Result<_>>()?))
}

#[derive(Clone, FromPyObject)]
struct LocationSpec {
    node: Option<u64>,
    counted: Option<(usize, usize)>,
    mesh: Option<(Vec<usize>, Vec<usize>)>,
}

impl From<LocationSpec> for Location {
    fn from(LocationSpec { node, counted, mesh }: LocationSpec) -> Self {
        match (mesh, counted) {
            (Some((shards, replicas)), _) => Self::Mesh { shards, replicas },
            (_, Some((ranks_per_node, rank))) => {
                Self::Counted { ranks_per_node, rank_in_job: Some(rank) }
            }
            _ => node.map_or(Self::Unknown, Self::Node),
        }
    }
}

#[derive(FromPyObject)]
struct ParameterSpec {
    name: String,
    shape: Vec<usize>,
    dtype: String,
    strides: Option<Vec<usize>>,
    cuts: Vec<(usize, usize, usize)>,
    tensor_part: Option<String>,
    aliases: Vec<String>,
}

impl ParameterSpec {
    fn to_parameter(&self) -> Result<Parameter> {
        let mut parameter = Parameter::new(&*self.name, &self.shape, dtype(&self.dtype)?)
            .with_aliases(&self.aliases);
        parameter.tensor_part = self.tensor_part.clone();
        for &(axis, start, whole_size) in &self.cuts {
            parameter = parameter.with_shard(Shard { axis, start, whole_size });
        }
        Ok(match &self.strides {
            Some(strides) => parameter.with_strides(strides),
            None => parameter,
        })
    }
}

#[derive(FromPyObject)]
struct BucketSpec {
    parameters: Vec<usize>,
    address: usize,
    dtype: String,
    length: usize,
    loss_scale: Option<f32>,
    loss_scale_address: Option<usize>,
    used: Option<Vec<bool>>,
    is_joined_rank: bool,
    discards_unused: bool,
    may_be_skipped: bool,
}

/// # Safety
///
/// The memory that it names must be live, and used by nothing else, until it is reduced.
pub unsafe fn bucket(given: &Bound<PyAny>) -> Result<Bucket<'static>> {
    let spec: BucketSpec = or_error(given)?;
    // SAFETY: the caller vouches for the memory.
    unsafe {
        let mut bucket =
            Bucket::at(&spec.parameters, spec.address, dtype(&spec.dtype)?, spec.length);
        if let Some(scale) = spec.loss_scale {
            bucket = bucket.with_loss_scale(scale);
        }
        if let Some(address) = spec.loss_scale_address {
            bucket = bucket.with_loss_scale_at(address);
        }
        if let Some(used) = &spec.used {
            bucket = bucket.with_used(used);
        }
        let bucket = bucket.unused(spec.discards_unused, spec.may_be_skipped);
        Ok(bucket.joined(spec.is_joined_rank).into_owned())
    }
}

#[derive(FromPyObject)]
pub struct PieceSpec(
    Vec<usize>,
    usize,
    Option<(String, Strided)>,
    Strided,
    Option<Strided>,
    Option<Strided>,
    Option<Strided>,
);

pub fn pieces(specs: Vec<PieceSpec>) -> Result<Vec<Piece>> {
    let convert = |PieceSpec(shape, offset, own, shared, velocity, start, sent)| {
        let own = own.map(|(name, own)| dtype(&name).map(|dtype| (dtype, own))).transpose()?;
        Ok(Piece { shape, offset, own, shared, velocity, start, sent })
    };
    specs.into_iter().map(convert).collect()
}

/// A snapshot's header, and each tensor's dtype, shape, address and size in bytes.
#[derive(FromPyObject)]
pub struct StateSpec(String, BTreeMap<String, (String, Vec<usize>, usize, usize)>);

impl StateSpec {
    /// # Safety
    ///
    /// The memory that it names must be live main memory.
    pub unsafe fn copy(self) -> Result<Snapshot> {
        let mut tensors = BTreeMap::new();
        for (key, (name, shape, address, size)) in self.1 {
            let bytes = match size {
                0 => Vec::new(),
                // SAFETY: the caller vouches for the memory.
                _ => unsafe { std::slice::from_raw_parts(address as *const u8, size) }.to_vec(),
            };
            tensors.insert(key, Tensor { dtype: dtype(&name)?, shape, bytes });
        }
        Snapshot::from_parts(&self.0, tensors)
    }
}
