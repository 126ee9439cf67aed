//! Reduces recorded gradients, and measures the result against their exact mean.

use half::{bf16, f16};
use serde::Serialize;
use xxhash_rust::xxh3::Xxh3Default;

use super::ranks::{Finished, Launch, Rank};
use crate::trace::Trace;
use crate::{Bucket, DType, Error, Parameter, Reducer, Result, bucket_ranges, text};

/// DDP's default.
const BUCKET_BYTES: usize = 25 << 20;
const MAX_RANKS: u64 = 64;

/// Errors are norms, as a share of the exact mean's norm.
#[derive(Serialize)]
pub struct Replayed {
    pub trace: String,
    /// Every run has these two keys, and only training gives them values.
    loss: (),
    accuracy: (),
    /// Of each step's output, over all steps.
    pub relative_error: f64,
    /// Of the sum of all steps' outputs, which is what error feedback keeps small.
    pub cumulative_error: f64,
    /// None for a step that came back non-finite.
    error_by_step: Vec<Option<f64>>,
    error_by_parameter: std::collections::BTreeMap<String, f64>,
    pub non_finite_steps: usize,
}

/// The ranks and steps to replay, given those asked for.
pub fn extent(trace: &Trace, ranks: Option<u64>, steps: Option<u64>) -> Result<(u64, u64)> {
    let fit = |asked: Option<u64>, recorded: usize, unit: &str| match asked {
        Some(asked) if asked > recorded as u64 => Err(Error::Usage(format!(
            "{} has {}, and {asked} were asked for; lower `{unit}s` or leave it out",
            trace.name,
            text::count(recorded as u64, unit)
        ))),
        _ => Ok(asked.unwrap_or(recorded as u64)),
    };
    let ranks = fit(ranks, trace.ranks, "rank")?;
    if ranks > MAX_RANKS {
        return Err(Error::Usage(format!(
            "{} has {ranks} ranks; replay some of them, with --ranks {MAX_RANKS} or fewer",
            trace.name
        )));
    }
    Ok((ranks, fit(steps, trace.steps, "step")?))
}

pub fn replay(launch: &Launch, trace: &Trace) -> Result<Finished<Replayed>> {
    let finished = launch.run(&trace.parameters, |rank| replay_rank(rank, launch, trace))?;
    Ok(finished.map(|errors| errors.summary(trace)))
}

fn replay_rank(rank: &mut Rank, launch: &Launch, trace: &Trace) -> Result<(Errors, u128)> {
    let bytes_of = |parameter: &Parameter| parameter.numel() * parameter.dtype().size();
    // Backward makes the last bucket first. Words of u32 align any gradient dtype.
    let ranges = bucket_ranges(&trace.parameters, BUCKET_BYTES).into_iter().rev();
    let mut buckets: Vec<(Vec<usize>, Vec<u32>)> =
        ranges.map(|range| (range.collect(), Vec::new())).collect();
    let (mut errors, mut digest) = (Errors::default(), Xxh3Default::new());
    for step in 0..launch.steps as usize {
        let mut outputs = vec![&[][..]; trace.parameters.len()];
        for (parameters, words) in &mut buckets {
            let total: usize =
                parameters.iter().map(|&index| bytes_of(&trace.parameters[index])).sum();
            words.resize(total.div_ceil(size_of::<u32>()), 0);
            let bytes = &mut bytemuck::cast_slice_mut(words)[..total];
            let mut rest = &mut *bytes;
            for input in parameters.iter().map(|&index| trace.gradient(step, rank.number, index)) {
                let (part, after) = rest.split_at_mut(input.len());
                part.copy_from_slice(input);
                rest = after;
            }
            reduce(&mut rank.reducer, parameters, trace.parameters[parameters[0]].dtype(), bytes)?;
            digest.update(bytes);
            let mut rest = &*bytes;
            for &index in &*parameters {
                (outputs[index], rest) = rest.split_at(bytes_of(&trace.parameters[index]));
            }
        }
        if rank.number == 0 {
            errors.add_step(trace, step, launch.ranks, &outputs);
        }
        rank.progress.inc(1);
    }
    Ok((errors, digest.digest128()))
}

fn reduce(
    reducer: &mut Reducer,
    parameters: &[usize],
    dtype: DType,
    bytes: &mut [u8],
) -> Result<()> {
    reducer.reduce(match dtype {
        DType::F16 => Bucket::new::<f16>(parameters, bytemuck::cast_slice_mut(bytes)),
        DType::BF16 => Bucket::new::<bf16>(parameters, bytemuck::cast_slice_mut(bytes)),
        _ => Bucket::new::<f32>(parameters, bytemuck::cast_slice_mut(bytes)),
    })
}

/// Squared norms of an error, and of the exact values.
#[derive(Clone, Copy, Default)]
struct Squares {
    error: f64,
    exact: f64,
}

impl Squares {
    fn add(&mut self, error: f64, exact: f64) {
        self.error += error * error;
        self.exact += exact * exact;
    }

    fn total(parts: impl IntoIterator<Item = Self>) -> Self {
        parts.into_iter().fold(Self::default(), |a, b| Self {
            error: a.error + b.error,
            exact: a.exact + b.exact,
        })
    }

    fn relative(self) -> f64 {
        if self.error == 0.0 { 0.0 } else { (self.error / self.exact).sqrt() }
    }
}

#[derive(Default)]
struct Errors {
    by_step: Vec<Option<f64>>,
    by_parameter: Vec<Squares>,
    /// For each element, its errors and its exact values summed over steps.
    sums: Vec<Vec<[f32; 2]>>,
}

impl Errors {
    fn add_step(&mut self, trace: &Trace, step: usize, ranks: usize, outputs: &[&[u8]]) {
        let parameters = &trace.parameters;
        self.by_parameter.resize(parameters.len(), Squares::default());
        self.sums.resize(parameters.len(), Vec::new());
        if !parameters
            .iter()
            .zip(outputs)
            .all(|(parameter, output)| parameter.dtype().decode(output).all(f32::is_finite))
        {
            return self.by_step.push(None);
        }
        let mut of_step = Squares::default();
        for (index, parameter) in parameters.iter().enumerate() {
            let mut total = vec![0.0; parameter.numel()];
            for rank in 0..ranks {
                let input = parameter.dtype().decode(trace.gradient(step, rank, index));
                total.iter_mut().zip(input).for_each(|(total, value)| *total += f64::from(value));
            }
            self.sums[index].resize(total.len(), [0.0; 2]);
            for ((output, total), sums) in
                parameter.dtype().decode(outputs[index]).zip(total).zip(&mut self.sums[index])
            {
                let exact = total / ranks as f64;
                let error = f64::from(output) - exact;
                of_step.add(error, exact);
                self.by_parameter[index].add(error, exact);
                *sums = [sums[0] + error as f32, sums[1] + exact as f32];
            }
        }
        self.by_step.push(Some(of_step.relative()));
    }

    fn summary(self, trace: &Trace) -> Replayed {
        let mut cumulative = Squares::default();
        self.sums
            .iter()
            .flatten()
            .for_each(|&[error, exact]| cumulative.add(error.into(), exact.into()));
        let names = trace.parameters.iter().map(|parameter| parameter.name().to_owned());
        let non_finite_steps = self.by_step.iter().filter(|error| error.is_none()).count();
        let measured = |squares: Squares| {
            if non_finite_steps < self.by_step.len() { squares.relative() } else { f64::NAN }
        };
        Replayed {
            trace: trace.name.clone(),
            loss: (),
            accuracy: (),
            relative_error: measured(Squares::total(self.by_parameter.iter().copied())),
            cumulative_error: measured(cumulative),
            error_by_parameter: names
                .zip(self.by_parameter.iter().copied().map(measured))
                .collect(),
            non_finite_steps,
            error_by_step: self.by_step,
        }
    }
}
