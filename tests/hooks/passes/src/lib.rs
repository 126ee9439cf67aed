//! Averages gradients, after work on each matrix that fuses, or that doesn't for a known reason.

use gradhook_sdk::*;

hook! {
    Passes,
    struct Options {
        /// What to do to a matrix; `reduce` lists the choices.
        work: String = "fused".into(),
    }
}

struct Passes(Options);

impl Hook for Passes {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self(options))
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket.iter().filter(|gradient| gradient.shape().len() == 2) {
            let x = gradient.input.abs().eval();
            match &*self.0.work {
                "fused" => _ = x.sqrt().eval(),
                "logged" => log(Level::Debug, &format!("{x} and {:?}", x.t().cast(DType::BF16))),
                "transposed" => _ = x.t().sqrt().eval(),
                "sliced" => _ = x.slice(0, 0..2).sqrt().eval(),
                "long" => (0..12).for_each(|_| x.assign(x.sqrt())),
                "selected" => {
                    x.top_k(1);
                    x.assign(x.sqrt());
                }
                "orthonormal" => x.reshape(&[256, x.numel() / 256]).orthonormalize(1e-8),
                "awaited" => {
                    x.t().floor().eval();
                    gradient.input.sqrt().eval();
                }
                "sent" => {
                    x.all_reduce();
                    x.sqrt().eval();
                }
                "rotated" => [256, 4096].into_iter().for_each(|length| rotate_and_round(x, length)),
                _ => fail("there is no such work"),
            }
        }
        bucket.iter().for_each(Gradient::average);
    }
}

fn rotate_and_round(x: Tensor, length: usize) {
    let shape = [x.numel() / length, length];
    let rows = x.flatten().slice(0, 0..shape[0] * length).reshape(&shape);
    let (signs, table) = (
        Tensor::zeros(DType::F32, &shape),
        Tensor::from_values(DType::F32, &[3], &[-1.0, 0.0, 1.0]),
    );
    signs.fill_signs(Key::new("signs"), 0);
    rows.assign((rows * signs).hadamard().bucketize(table).look_up(table));
}
