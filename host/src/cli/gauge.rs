//! Follows a hook's error over a run, in which every rank's inputs are at hand.

use serde::Serialize;

use crate::Parameter;
use crate::deviation::{SquaredNorms, as_map};

/// Errors are norms, as a share of the exact mean's norm.
#[derive(Serialize)]
pub struct Deviation {
    /// Of each step's output, over all steps.
    pub relative_error: f64,
    /// Of the sum of all steps' outputs, which is what error feedback keeps small.
    pub cumulative_error: f64,
    /// None for a step that came back non-finite.
    pub error_by_step: Vec<Option<f64>>,
    /// In the model's order.
    #[serde(serialize_with = "as_map")]
    pub error_by_parameter: Vec<(String, f64)>,
    pub non_finite_steps: usize,
}

pub struct Gauge<'a> {
    parameters: &'a [Parameter],
    by_step: Vec<Option<f64>>,
    by_parameter: Vec<SquaredNorms>,
    /// For each element, its errors and its exact values summed over steps.
    sums: Vec<Vec<[f32; 2]>>,
    of_sums: SquaredNorms,
}

impl<'a> Gauge<'a> {
    pub fn new(parameters: &'a [Parameter]) -> Self {
        Self {
            parameters,
            by_step: Vec::new(),
            by_parameter: vec![SquaredNorms::default(); parameters.len()],
            sums: vec![Vec::new(); parameters.len()],
            of_sums: SquaredNorms::default(),
        }
    }

    /// `input` takes a rank and a parameter's index. All bytes are in their parameter's dtype.
    pub fn add_step<'b>(
        &mut self,
        ranks: usize,
        input: impl Fn(usize, usize) -> &'b [u8],
        outputs: &[&[u8]],
    ) {
        let is_finite = |(parameter, output): (&Parameter, &&[u8])| {
            parameter.dtype().decode(output).all(f32::is_finite)
        };
        if !self.parameters.iter().zip(outputs).all(is_finite) {
            return self.by_step.push(None);
        }
        let (mut of_step, mut of_sums) = (SquaredNorms::default(), SquaredNorms::default());
        for (index, parameter) in self.parameters.iter().enumerate() {
            let mut totals = vec![0.0; parameter.numel()];
            for rank in 0..ranks {
                let values = parameter.dtype().decode(input(rank, index));
                totals.iter_mut().zip(values).for_each(|(total, value)| *total += f64::from(value));
            }
            self.sums[index].resize(totals.len(), [0.0; 2]);
            let mut of_parameter = SquaredNorms::default();
            let output = parameter.dtype().decode(outputs[index]);
            for ((output, total), sums) in output.zip(totals).zip(&mut self.sums[index]) {
                let exact = total / ranks as f64;
                let error = f64::from(output) - exact;
                of_parameter += SquaredNorms::new(error, exact);
                *sums = [sums[0] + error as f32, sums[1] + exact as f32];
                of_sums += SquaredNorms::new(sums[0].into(), sums[1].into());
            }
            self.by_parameter[index] += of_parameter;
            of_step += of_parameter;
        }
        self.of_sums = of_sums;
        self.by_step.push(Some(of_step.relative()));
    }

    /// The error of the sum of the outputs so far.
    pub fn cumulative_error(&self) -> f64 {
        self.measured(self.of_sums)
    }

    pub fn finish(self) -> Deviation {
        let total = self.by_parameter.iter().fold(SquaredNorms::default(), |sum, &own| sum + own);
        let named = |(parameter, &squares): (&Parameter, _)| {
            (parameter.name().to_owned(), self.measured(squares))
        };
        Deviation {
            relative_error: self.measured(total),
            cumulative_error: self.cumulative_error(),
            error_by_parameter: self.parameters.iter().zip(&self.by_parameter).map(named).collect(),
            non_finite_steps: self.by_step.iter().filter(|error| error.is_none()).count(),
            error_by_step: self.by_step,
        }
    }

    fn measured(&self, squares: SquaredNorms) -> f64 {
        if self.by_step.iter().any(Option::is_some) { squares.relative() } else { f64::NAN }
    }
}
