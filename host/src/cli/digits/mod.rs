//! The built-in workload: data-parallel training of a small classifier.

mod data;
mod mlp;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use super::ranks::{Finished, Launch, Rank};
use crate::{Bucket, Result, random};
use data::{Digits, Image};
use mlp::Mlp;

/// Over all ranks, so that the number of ranks barely changes the training.
const BATCH: usize = 128;

#[derive(Clone, Copy)]
pub struct Sgd {
    pub lr: f64,
    pub momentum: f64,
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
}

#[derive(Clone, Copy)]
enum Purpose {
    Weights,
    Batches,
}

fn generator(seed: u64, purpose: Purpose, number: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(random::stream(seed, number, purpose as u64, None))
}

pub fn train(launch: &Launch, sgd: Sgd) -> Result<Finished<Trained>> {
    let digits = Digits::load(launch.seed)?;
    let finished = launch.run(&mlp::parameters(), |rank| {
        let model = train_rank(rank, launch, sgd, &digits.training)?;
        let digest = xxhash_rust::xxh3::xxh3_128(bytemuck::cast_slice(&model.weights));
        Ok((model, digest))
    })?;
    Ok(finished.map(|model| Trained {
        parameters: model.weights.len(),
        lr: sgd.lr,
        momentum: sgd.momentum,
        loss: model.score(&digits.training).loss,
        accuracy: model.score(&digits.held_out).accuracy,
        held_out: digits.held_out.len(),
    }))
}

fn train_rank(rank: &mut Rank, launch: &Launch, sgd: Sgd, images: &[Image]) -> Result<Mlp> {
    let mut model = Mlp::new(&mut generator(launch.seed, Purpose::Weights, rank.number as u64));
    rank.reducer.broadcast(&mut model.weights)?;
    rank.reducer.set_value("lr", sgd.lr);

    let share = BATCH.div_ceil(launch.ranks);
    let steps_per_epoch = (images.len() / (share * launch.ranks)) as u64;
    let (mut gradient, mut velocity) =
        (vec![0.0; model.weights.len()], vec![0.0; model.weights.len()]);
    for step in 0..launch.steps {
        let epoch = step / steps_per_epoch;
        rank.reducer.set_epoch(epoch);
        let mut order: Vec<&Image> = images.iter().collect();
        order.shuffle(&mut generator(launch.seed, Purpose::Batches, epoch));
        let batch = &order
            [((step % steps_per_epoch) as usize * launch.ranks + rank.number) * share..][..share];

        let loss = model.backward(batch, &mut gradient, |parameters, gradient| {
            rank.reducer.reduce(Bucket::new(parameters, gradient))
        })?;
        sgd.step(&mut model.weights, &mut velocity, &gradient);
        rank.progress.set_message(format!("epoch {epoch}  loss {loss:.3}"));
        rank.progress.inc(1);
    }
    Ok(model)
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
