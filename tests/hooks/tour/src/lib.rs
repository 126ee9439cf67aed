//! Calls every SDK function and reads the results back, to show that the SDK's codes mean the
//! same to the host. A wrong result fails the hook. The metric `checks` counts the right ones.

mod arithmetic;
mod data;
mod helpers;
mod job;
mod misfits;

use gradhook_sdk::*;

hook! {
    Tour,
    struct Options {
        /// A boolean.
        flag: bool = false,
        /// A signed integer.
        signed: i64 = -1,
        /// An unsigned integer.
        count: u32 = 1,
        /// A number.
        number: f64 = 0.5 => above(0.0, ..10.0),
        /// Some text.
        text: String = "plain".into(),
        /// A list.
        list: Vec<f64> = vec![1.0] => 0..=1,
        /// A number or a list, with no default.
        either: Option<NumberOrList> = None,
        /// Only report `Key::new(name).per_rank().below(this)`, as a metric for each parameter.
        draw_below: Option<usize> = None => 1..,
        /// Give this op shapes that don't fit.
        misfit: Option<String> = None,
    }
}

struct Tour(Options);

impl Hook for Tour {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        ensure(!options.text.is_empty(), "text", "must not be empty")?;
        log(Level::Debug, &format!("{options:?}"));
        Ok(Self(options))
    }

    fn claims(&self) -> Claims {
        Claims::default()
            .applies_momentum(self.0.flag)
            .conserves(true)
            .learning_rate(self.0.number)
            .first_compressed_step(self.0.count.into())
    }

    fn trial_options() -> Vec<(&'static str, Value)> {
        vec![("count", Value::Integer(0))]
    }

    fn begin_step(&mut self) {
        add_metric("steps_begun", 1.0);
    }

    fn reduce(&mut self, bucket: &Bucket) {
        if let Some(op) = &self.0.misfit {
            misfits::call(op);
        }
        if let Some(bound) = self.0.draw_below {
            for gradient in bucket {
                let draw = Key::new(gradient.name()).per_rank().below(bound);
                set_metric(gradient.name(), draw as f64);
            }
        } else {
            arithmetic::tour();
            data::tour();
            helpers::tour();
            job::tour(bucket);
        }
        bucket.iter().for_each(Gradient::average);
    }
}

fn tensor(dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::from_values(dtype, shape, values)
}

fn floats(values: &[f64]) -> Tensor {
    tensor(DType::F32, &[values.len()], values)
}

#[track_caller]
fn holds(condition: bool) {
    assert!(condition);
    add_metric("checks", 1.0);
}

#[track_caller]
fn has(tensor: Tensor, expected: &[f64]) {
    assert_eq!(read([tensor]), expected);
    add_metric("checks", 1.0);
}

#[track_caller]
fn gives(expression: Expr, expected: &[f64]) {
    let (shape, result) = (expression.shape(), expression.eval());
    assert_eq!(shape, result.shape());
    has(result, expected);
}
