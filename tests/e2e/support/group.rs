use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gradhook::half::{bf16, f16};
use gradhook::{Between, Bucket, LocalTransport, Reducer, Result, Stats};

use super::{Config, DType, Error, Level, Parameter, Settings, bits, gradients, scaled};

/// Ends a test whose ranks are stuck.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Calls `work` with each rank's number and item, all at once.
pub fn on_threads<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(usize, I) -> T + Sync,
) -> Vec<T> {
    let work = &work;
    std::thread::scope(|scope| {
        let start = |(rank, item)| scope.spawn(move || work(rank, item));
        let threads: Vec<_> = items.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Makes ranks that may differ.
pub fn connect(
    ranks: usize,
    setup: impl Fn(usize) -> (Config, Vec<Parameter>, Settings),
) -> Vec<Result<Reducer>> {
    let setups: Vec<_> = (0..ranks).map(setup).collect();
    let timeout = setups[0].0.collective_timeout().min(TIMEOUT);
    let transports = LocalTransport::group(ranks, timeout).unwrap();
    on_threads(transports.into_iter().zip(setups), |_, (transport, (config, model, settings))| {
        Reducer::new(&config, &model, transport, settings)
    })
}

/// The error that every rank must have.
#[track_caller]
pub fn same_error<T>(outcomes: impl IntoIterator<Item = Result<T>>) -> Error {
    let errors: Vec<_> = outcomes.into_iter().map(Result::err).collect();
    assert!(errors.iter().all(|error| *error == errors[0]), "ranks differ: {errors:#?}");
    errors[0].clone().expect("no rank failed")
}

/// Ranks that step together. Gradients go in and out as f32, in the model's order.
pub struct Group {
    pub ranks: Vec<Reducer>,
    pub parameters: Vec<Parameter>,
    /// One bucket of everything, unless a test changes it.
    pub buckets: Vec<Vec<usize>>,
    /// With a call for each bucket, and not one for the step.
    pub goes_one_by_one: bool,
    pub loss_scale: Option<f32>,
    log: Arc<Mutex<Vec<(usize, Level, String)>>>,
}

impl Group {
    #[track_caller]
    pub fn new(config: &Config, parameters: &[Parameter], ranks: usize) -> Self {
        Self::with_settings(config, parameters, ranks, Settings::default()).unwrap()
    }

    pub fn with_settings(
        config: &Config,
        parameters: &[Parameter],
        ranks: usize,
        settings: Settings,
    ) -> Result<Self> {
        Self::placed(config, parameters, &vec![settings; ranks])
    }

    /// Between nodes that have so many ranks in a row.
    #[track_caller]
    pub fn in_nodes_of(config: &Config, parameters: &[Parameter], sizes: &[usize]) -> Self {
        let of_node = |(node, &size)| vec![Settings::default().node(node); size];
        let settings = Vec::from_iter((0..).zip(sizes).flat_map(of_node));
        Self::placed(&config.clone().between(Between::Nodes), parameters, &settings).unwrap()
    }

    /// With each rank's settings.
    pub fn placed(
        config: &Config,
        parameters: &[Parameter],
        settings: &[Settings],
    ) -> Result<Self> {
        let log = Arc::new(Mutex::new(Vec::new()));
        let outcomes = connect(settings.len(), |rank| {
            let log = log.clone();
            let logger =
                move |level, text: &str| log.lock().unwrap().push((rank, level, text.into()));
            (config.clone(), parameters.to_vec(), settings[rank].clone().logger(logger))
        });
        if outcomes.iter().any(Result::is_err) {
            return Err(same_error(outcomes));
        }
        Ok(Self {
            ranks: outcomes.into_iter().flatten().collect(),
            parameters: parameters.to_vec(),
            buckets: vec![(0..parameters.len()).collect()],
            goes_one_by_one: false,
            loss_scale: None,
            log,
        })
    }

    /// The error from starting with `config`.
    #[track_caller]
    pub fn refusal(config: &Config) -> Error {
        let started = Self::with_settings(config, &super::model(&[&[4]]), 2, Settings::default());
        started.err().expect("the config was accepted")
    }

    pub fn each<T: Send>(&mut self, work: impl Fn(usize, &mut Reducer) -> T + Sync) -> Vec<T> {
        on_threads(&mut self.ranks, work)
    }

    pub fn gradients(&self, seed: u64) -> Vec<Vec<f32>> {
        gradients(&self.parameters, self.ranks.len(), seed)
    }

    /// Each rank's are of another size, or the mean of rounded ones would often be a tie.
    pub fn uneven_gradients(&self, seed: u64) -> Vec<Vec<f32>> {
        let inputs = self.gradients(seed).into_iter().enumerate();
        inputs.flat_map(|(rank, input)| scaled(&[input], 1.0 + 0.37 * rank as f32)).collect()
    }

    /// The result, which must have the same bits on all ranks.
    #[track_caller]
    pub fn step(&mut self, inputs: &[Vec<f32>]) -> Vec<f32> {
        let (outcomes, mut outputs) = self.try_step(inputs);
        outcomes.into_iter().for_each(Result::unwrap);
        assert!(outputs.iter().all(|output| bits(output) == bits(&outputs[0])), "ranks differ");
        outputs.swap_remove(0)
    }

    #[track_caller]
    pub fn seeded_step(&mut self, seed: u64) -> Vec<f32> {
        self.step(&self.gradients(seed))
    }

    /// The error from a step that must fail alike on all ranks, and leave their inputs whole.
    #[track_caller]
    pub fn failing_step(&mut self, seed: u64) -> Error {
        let inputs = self.gradients(seed);
        let (outcomes, outputs) = self.try_step(&inputs);
        let error = same_error(outcomes);
        assert!(outputs == inputs, "the inputs changed: {error}");
        error
    }

    pub fn try_step(&mut self, inputs: &[Vec<f32>]) -> (Vec<Result<()>>, Vec<Vec<f32>>) {
        let spans: Vec<_> = (0..self.parameters.len()).map(|index| self.span(index)).collect();
        let Self { ranks, parameters, buckets, goes_one_by_one, loss_scale, .. } = self;
        let places =
            |bucket: &[usize]| Vec::from_iter(bucket.iter().flat_map(|&at| spans[at].clone()));
        let step = |rank: usize, reducer: &mut Reducer| {
            let mut flat = inputs[rank].clone();
            let narrow = |bucket: &Vec<usize>| {
                let dtype = bucket.first().map_or(DType::F32, |&index| parameters[index].dtype());
                Typed::new(dtype, places(bucket).into_iter().map(|place| flat[place]))
            };
            let mut typed: Vec<_> = buckets.iter().map(narrow).collect();
            let mut all = buckets.iter().zip(&mut typed).map(|(bucket, typed)| match *loss_scale {
                Some(scale) => typed.bucket(bucket).with_loss_scale(scale),
                None => typed.bucket(bucket),
            });
            let outcome = match goes_one_by_one {
                true => all.try_for_each(|bucket| reducer.reduce(bucket)),
                false => reducer.reduce_all(all),
            };
            for (bucket, typed) in buckets.iter().zip(typed) {
                places(bucket)
                    .into_iter()
                    .zip(typed.widen())
                    .for_each(|(place, value)| flat[place] = value);
            }
            (outcome, flat)
        };
        on_threads(ranks, step).into_iter().unzip()
    }

    /// Where a parameter lies in the model's gradients.
    pub fn span(&self, index: usize) -> Range<usize> {
        let start = self.parameters[..index].iter().map(Parameter::numel).sum();
        start..start + self.parameters[index].numel()
    }

    /// Rank 0's.
    pub fn state(&mut self, parameter: &str, slot: &str) -> Option<Vec<f64>> {
        self.ranks[0].state(parameter, slot)
    }

    /// For each rank, the whole model's residual and what the host has yet to pay out, with zeros where there is none.
    pub fn residuals(&mut self) -> Vec<Vec<f64>> {
        self.sums_of(&["residual", "<payout>"])
    }

    pub fn sums_of(&mut self, slots: &[&str]) -> Vec<Vec<f64>> {
        let of_rank = |reducer: &mut Reducer| {
            let of = |parameter: &Parameter| {
                let mut owed = vec![0.0; parameter.numel()];
                let slots = slots.iter().filter_map(|slot| reducer.state(parameter.name(), slot));
                slots.for_each(|slot| super::add(&mut owed, &slot));
                owed
            };
            self.parameters.iter().flat_map(of).collect()
        };
        self.ranks.iter_mut().map(of_rank).collect()
    }

    /// Rank 0's.
    pub fn stats(&self) -> Stats {
        self.ranks[0].stats()
    }

    pub fn set_epoch(&mut self, epoch: u64) {
        self.ranks.iter_mut().for_each(|reducer| reducer.set_epoch(epoch));
    }

    pub fn logged(&self, rank: usize, level: Level) -> Vec<String> {
        let log = self.log.lock().unwrap();
        let lines = log.iter().filter(|line| (line.0, line.1) == (rank, level));
        lines.map(|(.., text)| text.clone()).collect()
    }
}

enum Typed {
    F32(Vec<f32>),
    F16(Vec<f16>),
    BF16(Vec<bf16>),
}

impl Typed {
    fn new(dtype: DType, values: impl Iterator<Item = f32>) -> Self {
        match dtype {
            DType::F16 => Self::F16(values.map(f16::from_f32).collect()),
            DType::BF16 => Self::BF16(values.map(bf16::from_f32).collect()),
            _ => Self::F32(values.collect()),
        }
    }

    fn bucket<'a>(&'a mut self, parameters: &'a [usize]) -> Bucket<'a> {
        match self {
            Self::F32(values) => Bucket::new(parameters, values),
            Self::F16(values) => Bucket::new(parameters, values),
            Self::BF16(values) => Bucket::new(parameters, values),
        }
    }

    fn widen(self) -> Vec<f32> {
        match self {
            Self::F32(values) => values,
            Self::F16(values) => values.into_iter().map(f32::from).collect(),
            Self::BF16(values) => values.into_iter().map(f32::from).collect(),
        }
    }
}
