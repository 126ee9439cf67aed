//! Measures what a hook does to a lasting gradient. None of it fails a hook, since a method may
//! trade it for bytes, but an optimizer that scales each element turns it into a worse loss.

use serde::Serialize;

use super::scenario::{GradientKind, Scenario};
use super::trial::{StepRecord, Trial};
use super::verdicts::dot;
use crate::text::figure;
use crate::{Claims, DType, Parameter};

const RANKS: usize = 2;
const STEPS: usize = 128;
/// Its rows line up with no usual block.
const SHAPE: [usize; 2] = [100, 96];
/// In standard errors, so that noise is not taken for bias.
const CERTAINTY: f64 = 5.0;

#[derive(Serialize)]
pub struct Tendencies {
    /// The error that doesn't average out over steps, as a share of the gradient's norm.
    bias: f64,
    /// The share of the elements with a gradient whose output was 0 in every step.
    starved_share: f64,
    /// The RMS output of rows without a gradient, as a share of the other rows'.
    zero_row_output: f64,
    #[serde(skip)]
    conserves: bool,
}

/// One rank's, for each element.
struct Sums {
    /// In the second and the fourth quarter of the steps.
    inputs: [Vec<f64>; 2],
    outputs: [Vec<f64>; 2],
    squared_outputs: Vec<f64>,
}

impl Tendencies {
    /// An error means that the hook didn't finish.
    pub fn measure(trial: &Trial, claims: Claims) -> Result<Self, String> {
        let (warm_up, matrix) =
            (claims.first_compressed_step as usize, Parameter::new("matrix", &SHAPE, DType::F32));
        let zeros = vec![0.0; matrix.numel()];
        let scenario = Scenario::of(RANKS, vec![matrix], &[GradientKind::Lasting; STEPS], warm_up);
        let stretches = || [zeros.clone(), zeros.clone()];
        let start =
            || Sums { inputs: stretches(), outputs: stretches(), squared_outputs: zeros.clone() };
        let add = |sums: &mut Sums, record: StepRecord| {
            let quarter = record.step.saturating_sub(warm_up) / (STEPS / 4);
            let [inputs, outputs] = [&record.inputs, &record.outputs]
                .map(|tensors| DType::F32.decode(&tensors[0]).map(f64::from));
            for (at, (input, output)) in inputs.zip(outputs).enumerate() {
                if quarter % 2 == 1 {
                    sums.inputs[quarter / 2][at] += input;
                    sums.outputs[quarter / 2][at] += output;
                }
                sums.squared_outputs[at] += output * output;
            }
        };
        let ranks = trial.fold(&scenario, start, add)?;
        let inputs = [0, 1].map(|stretch| {
            let mean =
                |at| ranks.iter().map(|sums| sums.inputs[stretch][at]).sum::<f64>() / RANKS as f64;
            Vec::from_iter((0..zeros.len()).map(mean))
        });

        let Sums { outputs, squared_outputs, .. } = &ranks[0];
        let (idle, fed): (Vec<usize>, Vec<usize>) =
            (0..zeros.len()).partition(|&at| inputs[0][at] == 0.0);
        let power = |elements: &[usize]| {
            elements.iter().map(|&at| squared_outputs[at]).sum::<f64>() / elements.len() as f64
        };
        let starved = fed.iter().filter(|&&at| squared_outputs[at] == 0.0).count();
        Ok(Self {
            bias: bias(&inputs, outputs, claims.rescales || claims.applies_momentum),
            starved_share: starved as f64 / fed.len() as f64,
            zero_row_output: if power(&idle) == 0.0 {
                0.0
            } else {
                (power(&idle) / power(&fed)).sqrt()
            },
            conserves: claims.conserves,
        })
    }

    pub fn rows(&self) -> [[String; 2]; 3] {
        let kept = if self.conserves { "; the residual keeps that for later" } else { "" };
        let bias = match self.bias {
            0.0 => format!("none found in {STEPS} steps"),
            bias => format!("{} of the gradient's norm over {STEPS} steps{kept}", figure(bias)),
        };
        let starved = match 100.0 * self.starved_share {
            0.0 => "none".into(),
            percent => format!("{}% got no gradient in {STEPS} steps{kept}", figure(percent)),
        };
        let zero_rows = match self.zero_row_output {
            0.0 => "stay zero".into(),
            share => format!(
                "move, by {} of the other rows' output; exclude embeddings that have such rows",
                figure(share)
            ),
        };
        [("bias", bias), ("starved elements", starved), ("zero rows", zero_rows)]
            .map(|(label, text)| [label.into(), text])
    }
}

/// Noise and delays differ between two stretches of steps that lie apart, so the product of their
/// errors holds only what lasts. With `any_scale`, outputs count at the scale that fits best.
fn bias(inputs: &[Vec<f64>; 2], outputs: &[Vec<f64>; 2], any_scale: bool) -> f64 {
    let [first, second] = [0, 1].map(|stretch| {
        let (inputs, outputs) = (&inputs[stretch], &outputs[stretch]);
        let gain = dot(outputs, inputs) / dot(inputs, inputs);
        let gain = if any_scale && gain > 0.0 { gain } else { 1.0 };
        Vec::from_iter(outputs.iter().zip(inputs).map(|(output, input)| output / gain - input))
    });
    let products = Vec::from_iter(first.iter().zip(second).map(|(first, second)| first * second));
    let (sum, by_chance) = (products.iter().sum::<f64>(), dot(&products, &products).sqrt());
    if sum <= CERTAINTY * by_chance { 0.0 } else { (sum / dot(&inputs[0], &inputs[1])).sqrt() }
}
