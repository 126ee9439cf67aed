//! The model and the gradients that a hook is tried on.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{DType, Parameter, random};

const LARGE: f32 = 1e4;
const LOSS_SCALE: f32 = 1024.0;
/// Enough to tell a wrong scale from a random hook's noise.
pub const STEADY_STEPS: usize = 48;

const SHAPES: [(&str, &[usize]); 13] = [
    ("primes", &[37, 53]),
    ("vector", &[37]),
    ("scalar", &[]),
    ("square", &[64, 64]),
    ("empty", &[0]),
    ("column", &[129, 1]),
    ("channels_last", &[16, 3, 3, 3]),
    ("no_columns", &[3, 0]),
    ("row", &[1, 257]),
    ("one_by_one", &[1, 1]),
    ("five_axes", &[2, 3, 5, 7, 2]),
    ("narrow", &[3, 2]),
    ("tall", &[150, 21]),
];

/// Buckets by their parameters, as DDP's become after its first step. Until then there is one.
const NEW_LAYOUT: [&[usize]; 4] = [&[12, 11, 10, 9, 8], &[7, 4], &[2], &[6, 5, 3, 1, 0]];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GradientKind {
    Zero,
    Tiny,
    Ordinary,
    NewLayout,
    LossScale,
    NaN,
    Infinity,
    Large,
    /// A 1 in each tensor, on all ranks. Sparse and low-rank methods can send that whole.
    Spike,
    /// All ones, on all ranks. Quantizers can send that whole.
    Flat,
    /// A 1 at the end of each tensor, where its indices are largest.
    LastSpike,
    /// The same in each step, but for noise. Sizes span four decades, and some rows are zero.
    Lasting,
}

/// Sizes only grow, so that what a step leaves in the state doesn't drown the next one.
const KINDS: [GradientKind; 15] = {
    use GradientKind::*;
    [
        Zero, Tiny, Tiny, Ordinary, Ordinary, NewLayout, Ordinary, LossScale, NaN, Ordinary,
        Infinity, Ordinary, Zero, Large, Large,
    ]
};

impl GradientKind {
    pub fn words(self) -> &'static str {
        match self {
            Self::Zero => "zero gradients",
            Self::Tiny => "tiny gradients",
            Self::Ordinary => "ordinary gradients",
            Self::NewLayout => "a new bucket layout",
            Self::LossScale => "a loss scale",
            Self::NaN => "a NaN on the last rank",
            Self::Infinity => "an infinity on the last rank",
            Self::Large => "gradients up to 1e4",
            Self::Spike => "a single 1 in each gradient",
            Self::Flat => "gradients of all ones",
            Self::LastSpike => "a single 1 at the end of each gradient",
            Self::Lasting => "a lasting gradient of uneven sizes",
        }
    }

    pub fn is_poisoned(self) -> bool {
        matches!(self, Self::NaN | Self::Infinity)
    }

    pub fn loss_scale(self) -> Option<f32> {
        (self == Self::LossScale).then_some(LOSS_SCALE)
    }

    fn magnitude(self, dtype: DType) -> f32 {
        match (self, dtype) {
            (Self::Zero, _) => 0.0,
            // Subnormal in f16. In the other dtypes, their squares are 0.
            (Self::Tiny, DType::F16) => 1e-6,
            (Self::Tiny, _) => 1e-25,
            (Self::Large, _) => LARGE,
            _ => self.loss_scale().unwrap_or(1.0),
        }
    }
}

pub struct Scenario {
    pub ranks: usize,
    pub dtype: DType,
    pub parameters: Vec<Parameter>,
    pub kinds: Vec<GradientKind>,
    /// A rank whose gradients change sign.
    pub negated: Option<usize>,
}

impl Scenario {
    /// `warm_up` is the number of steps before the hook compresses.
    pub fn new(ranks: usize, dtype: DType, warm_up: usize) -> Self {
        let parameter = |(name, shape)| match Parameter::new(name, shape, dtype) {
            parameter if name == "channels_last" => parameter.with_strides(&[27, 1, 9, 3]),
            parameter => parameter,
        };
        let kinds = std::iter::repeat_n(GradientKind::Zero, warm_up).chain(KINDS).collect();
        Self { ranks, dtype, parameters: SHAPES.map(parameter).into(), kinds, negated: None }
    }

    /// The same gradients in every step after the warm-up, in f32.
    pub fn steady(ranks: usize, kind: GradientKind, warm_up: usize) -> Self {
        let kinds = [vec![GradientKind::Zero; warm_up], vec![kind; STEADY_STEPS]].concat();
        Self { kinds, ..Self::new(ranks, DType::F32, warm_up) }
    }

    /// One bucket, whose parameters have one dtype.
    pub fn of(
        ranks: usize,
        parameters: Vec<Parameter>,
        kinds: &[GradientKind],
        warm_up: usize,
    ) -> Self {
        let dtype = parameters.first().map_or(DType::F32, Parameter::dtype);
        let kinds = [&vec![GradientKind::Zero; warm_up], kinds].concat();
        Self { ranks, dtype, parameters, kinds, negated: None }
    }

    /// Only a matrix, a vector and a scalar, in f32, so that many ranks take little time.
    pub fn small(ranks: usize, kinds: &[GradientKind], warm_up: usize) -> Self {
        let parameter = |&(name, shape)| Parameter::new(name, shape, DType::F32);
        Self::of(ranks, SHAPES[..3].iter().map(parameter).collect(), kinds, warm_up)
    }

    pub fn layout(&self, step: usize) -> Vec<Vec<usize>> {
        match self.kinds[..=step].contains(&GradientKind::NewLayout) {
            true => NEW_LAYOUT.map(Vec::from).into(),
            false => vec![(0..self.parameters.len()).collect()],
        }
    }

    /// The step to resume at: after the layout has changed, and before state is cleared of a NaN.
    pub fn cut(&self) -> usize {
        self.kinds.iter().take_while(|&&kind| kind != GradientKind::LossScale).count()
    }

    /// "on 2 ranks in f16, at step 3 with ordinary gradients".
    pub fn place(&self, step: usize) -> String {
        format!("{}, at step {step} with {}", self.case(), self.kinds[step].words())
    }

    pub fn case(&self) -> String {
        format!("on {} in {}", crate::text::count(self.ranks as u64, "rank"), self.dtype)
    }

    /// The bytes of each parameter's gradient. Only the first parameter is ever non-finite.
    pub fn gradients(&self, step: usize, rank: usize) -> Vec<Vec<u8>> {
        let kind = self.kinds[step];
        let sign = if self.negated == Some(rank) { -1.0 } else { 1.0 };
        let factor = sign * kind.magnitude(self.dtype);
        let mut random = ChaCha8Rng::seed_from_u64(random::stream(0, step as u64, 0, Some(rank)));
        let draw = |parameter: &Parameter| {
            let element = |at| match kind {
                GradientKind::Spike => f32::from(at == parameter.numel() / 2),
                GradientKind::LastSpike => f32::from(at + 1 == parameter.numel()),
                GradientKind::Flat => 1.0,
                GradientKind::Lasting => lasting(parameter, at) * random.random_range(0.5..1.5),
                _ => factor * random.random_range(-1.0..1.0),
            };
            (0..parameter.numel()).map(element).collect()
        };
        let mut values: Vec<Vec<f32>> = self.parameters.iter().map(draw).collect();
        if kind.is_poisoned() && rank + 1 == self.ranks {
            values[0][step] = if kind == GradientKind::NaN { f32::NAN } else { f32::INFINITY };
        }
        values.into_iter().map(|values| self.dtype.encode(values.into_iter())).collect()
    }
}

/// An element's mean. Rows and columns each come in sizes from 1 to 0.01, and a tenth of the rows
/// is zero, as an embedding's unused ones are.
fn lasting(parameter: &Parameter, at: usize) -> f32 {
    const SIZES: [f32; 5] = [1.0, 0.3, 0.1, 0.03, 0.01];
    let columns = parameter.shape().last().map_or(1, |&columns| columns);
    let (row, column) = (at / columns, at % columns);
    let bits = random::bits(0, at as u64);
    let value =
        (0.5 + f32::from(bits as u16) / 65_536.0) * if bits >> 63 == 0 { 1.0 } else { -1.0 };
    if row % 10 == 9 { 0.0 } else { value * SIZES[row % 5] * SIZES[column % 5] }
}
