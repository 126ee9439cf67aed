use std::sync::OnceLock;

use crate::bindings::exports::gradhook::hook::policy;
use crate::host::context;
use crate::{DType, Scope, Tensor};

/// A parameter of the model.
#[derive(Debug)]
pub struct Parameter {
    index: u32,
    name: String,
    shape: Vec<usize>,
    dtype: DType,
}

impl Parameter {
    /// Its place in [`parameters`].
    pub fn index(&self) -> usize {
        self.index as usize
    }

    /// Its name in the model, which is the same on all ranks and in every run.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its axes in memory order, so a channels-last weight is `[out, height, width, in]`.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The dtype of its gradient.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// How many elements it has.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its first dimension by all the others. A scalar is 1 x 1.
    pub fn matrix_shape(&self) -> [usize; 2] {
        match self.shape.split_first() {
            Some((&rows, rest)) => [rows, rest.iter().product()],
            None => [1, 1],
        }
    }

    /// Its shape if it is a stack of matrices, as fused experts are, and else its
    /// [`matrix_shape`](Self::matrix_shape).
    ///
    /// A stack has three axes, and sides of at least 32 and an eighth of their number. A
    /// one-dimensional convolution's last axis is shorter than that.
    pub fn matrices_shape(&self) -> Vec<usize> {
        match self.shape[..] {
            [count, rows, columns] if rows.min(columns) >= (count / 8).max(32) => {
                self.shape.clone()
            }
            _ => self.matrix_shape().into(),
        }
    }

    /// The state slots that belong to this parameter.
    pub fn state(&self) -> Scope {
        Scope::parameter(self.index)
    }

    /// The slot `residual`: gradient that this rank has not sent yet, as f32 in the
    /// parameter's shape. At a swap, the host sees to it that none is lost.
    pub fn residual(&self) -> Tensor {
        self.state().residual(&self.shape)
    }
}

/// Every parameter of the model that the config does not exclude.
pub fn parameters() -> &'static [Parameter] {
    static PARAMETERS: OnceLock<Vec<Parameter>> = OnceLock::new();
    PARAMETERS.get_or_init(|| {
        let convert = |(parameter, index): (context::Parameter, u32)| Parameter {
            index,
            name: parameter.name,
            shape: crate::tensor::narrow(parameter.shape),
            dtype: DType::from_code(parameter.dtype),
        };
        context::parameters().into_iter().zip(0..).map(convert).collect()
    })
}

/// One parameter's gradient. It derefs to its [`Parameter`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gradient {
    /// This rank's gradient, read-only, with the loss scale divided out.
    pub input: Tensor,
    /// What the optimizer will get. It starts as zeros, and the hook must write to it.
    pub output: Tensor,
    parameter: &'static Parameter,
}

impl Gradient {
    /// Writes the exact mean over ranks to the output, for a tensor that is not worth compressing.
    pub fn average(&self) {
        self.output.assign_mean(self.input);
    }

    /// The same, with the sum sent in another float dtype.
    pub fn average_in(&self, dtype: DType) {
        let wire = Tensor::zeros(dtype, &self.input.shape());
        wire.assign_mean(self.input);
        self.output.assign(wire);
    }

    /// The same gradient, with its input and output in [`matrix_shape`](Parameter::matrix_shape).
    pub fn as_matrix(&self) -> Self {
        self.reshape(&self.matrix_shape())
    }

    /// The same gradient in its [`matrices_shape`](Parameter::matrices_shape).
    pub fn as_matrices(&self) -> Self {
        self.reshape(&self.matrices_shape())
    }

    /// The same gradient, with its input and output along one axis.
    pub fn flatten(&self) -> Self {
        self.reshape(&[self.numel()])
    }

    /// Error feedback: adds the input to the [residual](Parameter::residual), and returns that in
    /// the input's shape. Compress it in the input's place, and subtract what you send.
    pub fn add_to_residual(&self) -> Tensor {
        let mut unsent = self.residual().reshape(&self.input.shape());
        unsent += self.input;
        unsent
    }

    fn reshape(&self, shape: &[usize]) -> Self {
        Self { input: self.input.reshape(shape), output: self.output.reshape(shape), ..*self }
    }
}

impl std::ops::Deref for Gradient {
    type Target = Parameter;

    fn deref(&self) -> &Parameter {
        self.parameter
    }
}

/// Gradients that became ready together. It derefs to a slice of them.
///
/// The trainer may regroup parameters between steps.
#[derive(Debug)]
pub struct Bucket(Vec<Gradient>);

impl Bucket {
    pub(crate) fn new(gradients: &[policy::Gradient]) -> Self {
        let convert = |gradient: &policy::Gradient| Gradient {
            input: Tensor(gradient.input),
            output: Tensor(gradient.output),
            parameter: &parameters()[gradient.parameter as usize],
        };
        Self(gradients.iter().map(convert).collect())
    }

    /// The state slots that belong to this grouping of parameters, and end with it.
    pub fn state(&self) -> Scope {
        Scope::LAYOUT
    }
}

impl std::ops::Deref for Bucket {
    type Target = [Gradient];

    fn deref(&self) -> &[Gradient] {
        &self.0
    }
}

impl<'a> IntoIterator for &'a Bucket {
    type Item = &'a Gradient;
    type IntoIter = std::slice::Iter<'a, Gradient>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
