//! PowerSGD in float64, from the paper's steps.

use crate::support::{add, mean};

#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    columns: usize,
    pub values: Vec<f64>,
}

impl Matrix {
    pub fn new(rows: usize, values: Vec<f64>) -> Self {
        Self { rows, columns: values.len() / rows, values }
    }

    fn from_fn(rows: usize, columns: usize, element: impl Fn(usize, usize) -> f64) -> Self {
        Self::new(rows, (0..rows * columns).map(|at| element(at / columns, at % columns)).collect())
    }

    fn at(&self, row: usize, column: usize) -> f64 {
        self.values[row * self.columns + column]
    }

    pub fn transposed(&self) -> Self {
        Self::from_fn(self.columns, self.rows, |row, column| self.at(column, row))
    }

    pub fn times(&self, other: &Self) -> Self {
        assert_eq!(self.columns, other.rows);
        Self::from_fn(self.rows, other.columns, |row, column| {
            (0..self.columns).map(|inner| self.at(row, inner) * other.at(inner, column)).sum()
        })
    }

    pub fn orthonormalized(&self, epsilon: f64) -> Self {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let mut done: Vec<Vec<f64>> = Vec::new();
        for column in self.transposed().values.chunks(self.rows) {
            let mut column = column.to_vec();
            for earlier in &done {
                let share = dot(earlier, &column) / dot(earlier, earlier);
                column.iter_mut().zip(earlier).for_each(|(value, other)| *value -= share * other);
            }
            let norm = dot(&column, &column).sqrt();
            done.push(column.iter().map(|value| value / (norm + epsilon)).collect());
        }
        Self::new(self.columns, done.concat()).transposed()
    }
}

/// One compressed tensor, on all ranks.
pub struct Layer {
    pub q: Matrix,
    pub residuals: Vec<Vec<f64>>,
    pub epsilon: f64,
}

impl Layer {
    pub fn new(q: Matrix) -> Self {
        Self { q, residuals: Vec::new(), epsilon: 0.0 }
    }

    pub fn step(&mut self, gradients: &[Vec<f32>]) -> Vec<f64> {
        let (ranks, length) = (gradients.len(), gradients[0].len());
        let (n, m) = (length / self.q.rows, self.q.rows);
        self.residuals.resize(ranks, vec![0.0; length]);
        self.residuals.iter_mut().zip(gradients).for_each(|(sum, gradient)| add(sum, gradient));
        let mean_over_ranks = |product: &dyn Fn(Matrix) -> Matrix| {
            let of_rank = |values: &Vec<f64>| product(Matrix::new(n, values.clone())).values;
            mean(&self.residuals.iter().map(of_rank).collect::<Vec<_>>())
        };

        let q = self.q.orthonormalized(self.epsilon);
        let p = mean_over_ranks(&|matrix| matrix.times(&q));
        let p = Matrix::new(n, p.iter().map(|mean| mean * ranks as f64).collect());
        let p = p.orthonormalized(self.epsilon);
        self.q = Matrix::new(m, mean_over_ranks(&|matrix| matrix.transposed().times(&p)));
        let output = p.times(&self.q.transposed()).values;
        for residual in &mut self.residuals {
            residual.iter_mut().zip(&output).for_each(|(value, sent)| *value -= sent);
        }
        output
    }
}
