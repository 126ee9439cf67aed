//! Seeded shapes, views and values.

use std::cell::{Cell, RefCell};
use std::ops::RangeInclusive;
use std::panic::Location;
use std::rc::Rc;

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Coverage, Tensor, Twin};
use crate::DType;

/// Ties, subnormals, and values on both sides of each dtype's limits.
#[rustfmt::skip]
pub const SPECIAL_VALUES: [f64; 34] = [
    0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 1.00390625, 1.00048828125,
    127.0, 127.9, 128.0, -128.0, -129.0, 255.0, 256.0, 65504.0, 65519.0, 65520.0,
    16777217.0, 2147483647.0, 2147483648.0, -2147483649.0, 1e19, -1e19, 3.39e38, 3.4e38,
    6e-8, 1e-40, f64::INFINITY, f64::NEG_INFINITY, f64::NAN,
];

/// Around the widths of vectors and tiles.
pub const LENGTHS: [usize; 19] =
    [0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 130, 1023, 1025, 2100];

pub struct Dice {
    seed: u64,
    coverage: Rc<RefCell<Coverage>>,
    /// Whether this may be the only case of some list's choice. Its random shapes are then not empty.
    is_chosen: Cell<bool>,
    rng: ChaCha8Rng,
}

impl Dice {
    pub(super) fn new(seed: u64, coverage: &Rc<RefCell<Coverage>>) -> Self {
        let (coverage, rng) = (coverage.clone(), ChaCha8Rng::seed_from_u64(seed));
        Self { seed, coverage, is_chosen: Cell::new(false), rng }
    }

    /// Goes through the choices in turn, one for each case. Every backend takes them all.
    /// Lists of one length move together; for every combination, use [`super::pairs`].
    #[track_caller]
    pub fn in_turn<T: Copy>(&self, choices: &[T]) -> T {
        let choice = self.seed as usize % choices.len();
        self.coverage.borrow_mut().note(Location::caller(), choices.len(), choice);
        self.is_chosen.set(self.is_chosen.get() || choice as u64 == self.seed);
        choices[choice]
    }

    /// For variety only, since a backend that runs few cases may never see some of the choices.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.random_range(0..choices.len())].clone()
    }

    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.random_range(range)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.rng.random_ratio(1, count)
    }

    /// Sums and products of these are exact, in any order.
    pub fn integer(&mut self, largest: i32) -> f64 {
        self.rng.random_range(-largest..=largest).into()
    }

    /// An f32 in (-1, 1).
    pub fn real(&mut self) -> f64 {
        self.rng.random_range(-1f32..1.0).into()
    }

    pub fn any_value(&mut self) -> f64 {
        match self.size(0..=7) {
            0 => self.pick(&SPECIAL_VALUES),
            1..=3 => self.integer(4),
            _ => self.real() * self.pick(&[1e-3, 1.0, 300.0]),
        }
    }

    pub fn order(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        order.shuffle(&mut self.rng);
        order
    }

    pub fn length(&mut self) -> usize {
        self.pick(&LENGTHS).max(self.is_chosen.get().into())
    }

    /// The axes in front of a row or a matrix.
    pub fn batch(&mut self) -> Vec<usize> {
        let empty: &[usize] = if self.is_chosen.get() { &[4] } else { &[0] };
        self.pick::<&[usize]>(&[&[], &[], &[], &[1], &[2], &[3], &[5], &[2, 3], &[3, 1], empty])
            .into()
    }

    /// Up to three axes, of which any one may be long. Some are scalars, and some are empty.
    pub fn shape(&mut self) -> Vec<usize> {
        if self.one_in(10) {
            return self.batch();
        }
        let length = self.length();
        self.shape_with(length)
    }

    /// Up to three axes, of which any one has this length.
    pub fn shape_with(&mut self, length: usize) -> Vec<usize> {
        let mut shape = self.batch();
        shape.insert(self.size(0..=shape.len()), length);
        shape
    }

    /// A shape that broadcasts to the given one.
    pub fn smaller(&mut self, shape: &[usize]) -> Vec<usize> {
        if !self.one_in(3) {
            return shape.into();
        }
        let kept = &shape[self.size(0..=shape.len())..];
        kept.iter().map(|&size| if self.one_in(3) { 1 } else { size }).collect()
    }

    /// Zeros in new scratch, often with its axes out of order and gaps between its elements.
    pub fn view(&mut self, twin: &mut Twin, dtype: DType, shape: &[usize]) -> Tensor {
        if self.one_in(2) {
            return twin.scratch(dtype, shape);
        }
        let order = self.order(shape.len());
        let mut cuts = vec![(0, 0, 1); shape.len()];
        for (&size, &axis) in shape.iter().zip(&order) {
            let (start, step) = self.pick(&[(0, 1), (0, 1), (0, 1), (1, 1), (1, 2)]);
            cuts[axis] = (start, size, step);
        }
        let whole: Vec<_> = cuts.iter().map(|(start, size, step)| start + size * step).collect();
        let mut view = twin.scratch(dtype, &whole);
        for (axis, (start, size, step)) in cuts.into_iter().enumerate() {
            view = view.slice(axis, start, size, step);
        }
        view.permute(&order)
    }

    /// Such a view, filled with values.
    pub fn filled(
        &mut self,
        twin: &mut Twin,
        dtype: DType,
        shape: &[usize],
        mut value: impl FnMut(&mut Self) -> f64,
    ) -> Tensor {
        let view = self.view(twin, dtype, shape);
        twin.upload(&view, |_| value(self));
        view
    }
}

impl Drop for Dice {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the failing case has the seed {}", self.seed);
        }
    }
}
