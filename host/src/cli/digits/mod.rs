//! The built-in workload: data-parallel training of a small classifier.

mod data;
mod local;
mod mlp;

use std::ops::Range;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::checkpoints::Checkpoints;
use super::curve::Curve;
use super::gauge::{Deviation, Gauge};
use super::ranks::{Finished, Launch, Rank};
use crate::{Bucket, Parameter, Result, bucket_ranges, random};
use data::{Digits, Image};
use local::LocalGradients;
use mlp::Mlp;

/// Over all ranks, so that the number of ranks barely changes the training.
const BATCH: usize = 128;

#[derive(Clone, Copy)]
pub struct Sgd {
    pub lr: f64,
    pub momentum: f64,
}

/// What a run measures while it trains. Each takes longer than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tracking {
    Nothing,
    Error,
    ErrorAndLoss,
}

#[derive(Serialize)]
pub struct Trained {
    pub parameters: usize,
    pub lr: f64,
    pub momentum: f64,
    /// On the training set, at the end.
    pub loss: f64,
    /// On the held-out set.
    pub accuracy: f64,
    pub held_out: usize,
    weights_sha256: String,
    #[serde(flatten)]
    pub deviation: Option<Deviation>,
    #[serde(skip)]
    pub curve: Curve,
}

#[derive(Clone, Copy)]
enum Purpose {
    Weights,
    Batches,
}

fn generator(seed: u64, purpose: Purpose, number: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(random::stream(seed, number, purpose as u64, None))
}

struct Training<'a> {
    launch: &'a Launch<'a>,
    sgd: Sgd,
    measure: Tracking,
    checkpoints: &'a Checkpoints,
    digits: Digits,
    parameters: Vec<Parameter>,
    local: Option<LocalGradients>,
}

pub fn train(
    launch: &Launch,
    sgd: Sgd,
    measure: Tracking,
    checkpoints: &Checkpoints,
) -> Result<Finished<Trained>> {
    let (digits, parameters) = (Digits::load(launch.seed)?, mlp::parameters());
    let local =
        (measure >= Tracking::Error).then(|| LocalGradients::new(&parameters, launch.ranks));
    let training = Training { launch, sgd, measure, checkpoints, digits, parameters, local };
    let finished = launch.run(&training.parameters, |rank| {
        let (model, gauge, curve) = training.on(rank)?;
        let digest = xxhash_rust::xxh3::xxh3_128(bytemuck::cast_slice(&model.weights));
        Ok(((model, gauge, curve), digest))
    })?;
    let Digits { training: images, held_out } = &training.digits;
    Ok(finished.map(|(model, gauge, curve)| Trained {
        parameters: model.weights.len(),
        lr: sgd.lr,
        momentum: sgd.momentum,
        loss: model.score(images).loss,
        accuracy: model.score(held_out).accuracy,
        held_out: held_out.len(),
        weights_sha256: format!(
            "{:x}",
            Sha256::digest(bytemuck::cast_slice::<_, u8>(&model.weights))
        ),
        deviation: training.local.is_some().then(|| gauge.finish()),
        curve,
    }))
}

impl Training<'_> {
    fn on(&self, rank: &mut Rank) -> Result<(Mlp, Gauge<'_>, Curve)> {
        let Self { launch, sgd, local, checkpoints, .. } = self;
        let mut model = Mlp::new(&mut generator(launch.seed, Purpose::Weights, rank.number as u64));
        rank.reducer.broadcast(&mut model.weights)?;
        let mut velocity = vec![0.0; model.weights.len()];
        checkpoints
            .resume(rank, &mut [("weights", &mut model.weights), ("velocity", &mut velocity)])?;
        rank.reducer.set_value("lr", sgd.lr);

        let (mut gradient, buckets) = (vec![0.0; model.weights.len()], self.buckets());
        let (mut gauge, mut curve) = (Gauge::new(&self.parameters), Curve::default());
        for step in launch.steps.clone() {
            let (epoch, batch) = self.batch(step, rank.number);
            rank.reducer.set_epoch(epoch);
            let loss = model.backward(&batch, &mut gradient);
            if let Some(local) = local {
                local.leave(step, rank.number, &gradient);
            }
            let mut rest = &mut gradient[..];
            rank.reducer.reduce_all(buckets.iter().map(|(parameters, start)| {
                Bucket::new(parameters, rest.split_off_mut(*start..).unwrap_or_default())
            }))?;
            sgd.step(&mut model.weights, &mut velocity, &gradient);

            if let Some(local) = local.as_ref().filter(|_| rank.number == 0) {
                local.measure(step, &gradient, &mut gauge);
                if self.measure == Tracking::ErrorAndLoss {
                    let loss = || model.score(&self.digits.training).loss;
                    curve.after_step(rank, &launch.steps, loss);
                }
            }
            rank.progress.set_message(format!("epoch {epoch}  loss {loss:.3}"));
            rank.progress.inc(1);
        }
        checkpoints.save(
            rank,
            launch.seed,
            &[("weights", &model.weights), ("velocity", &velocity)],
        )?;
        Ok((model, gauge, curve))
    }

    /// Each bucket's parameters and its start in the gradient. As in DDP, the last comes first.
    fn buckets(&self) -> Vec<(Vec<usize>, usize)> {
        let by_size = |bytes| bucket_ranges(&self.parameters, bytes);
        let ranges = self.launch.bucket_bytes.map_or_else(mlp::layers, by_size);
        let start = |index: usize| self.parameters[..index].iter().map(Parameter::numel).sum();
        let bucket = |range: Range<usize>| (range.clone().collect(), start(range.start));
        ranges.into_iter().rev().map(bucket).collect()
    }

    /// A step's epoch, and one rank's images in it.
    fn batch(&self, step: u64, rank: usize) -> (u64, Vec<&Image>) {
        let (images, ranks) = (&self.digits.training, self.launch.ranks);
        let share = BATCH.div_ceil(ranks);
        let steps_per_epoch = (images.len() / (share * ranks)) as u64;
        let epoch = step / steps_per_epoch;
        let mut order: Vec<&Image> = images.iter().collect();
        order.shuffle(&mut generator(self.launch.seed, Purpose::Batches, epoch));
        let start = ((step % steps_per_epoch) as usize * ranks + rank) * share;
        (epoch, order[start..][..share].to_vec())
    }
}

impl Sgd {
    fn step(self, weights: &mut [f32], velocity: &mut [f32], gradient: &[f32]) {
        let (lr, momentum) = (self.lr as f32, self.momentum as f32);
        for ((weight, velocity), gradient) in weights.iter_mut().zip(velocity).zip(gradient) {
            let next = momentum * *velocity + gradient;
            // A dead unit's velocity decays into subnormal numbers, which are very slow.
            *velocity = if next.abs() < 1e-30 { 0.0 } else { next };
            *weight -= lr * *velocity;
        }
    }
}
