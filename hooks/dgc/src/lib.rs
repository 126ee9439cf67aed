//! Deep Gradient Compression (Lin, Han, Mao, Wang and Dally, ICLR 2018), with the options of
//! the authors' code. Unlike that code it never selects a zero, which would starve a
//! mostly-zero gradient such as an embedding's.

mod sampling;
mod schedule;
mod selection;

use gradhook_sdk::*;

use sampling::SamplingPlan;
use selection::Search;

hook! {
    Dgc,
    struct Options {
        /// The share of each tensor's elements to send. A value above 1 means its reciprocal.
        compress_ratio: f64 = 0.001 => above(0.0, ..),
        /// The share of elements that the threshold is estimated from, clamped to 0.01 ... 1.
        sample_ratio: f64 = 0.01 => above(0.0, ..),
        /// Sample at a fixed stride from a random start, not at random indices.
        strided_sample: bool = true,
        /// Adapt when more than this multiple of the wanted count is selected.
        compress_upper_bound: f64 = 1.3 => 1..,
        /// Adapt when less than this multiple of the wanted count is selected.
        compress_lower_bound: f64 = 0.8 => above(0.0, ..=1.0),
        /// How many times the threshold may adapt in a step.
        max_adaptation_iters: u32 = 10,
        /// When too many are selected, take the largest, and don't raise the threshold.
        resample: bool = true,
        /// Send values as f16, not f32.
        fp16_values: bool = false,
        /// Send indices as i32, not i64.
        int32_indices: bool = false,
        /// Epochs before this one send more.
        warmup_epochs: i64 = -1,
        /// The factor by which the ratio falls each warm-up epoch, or the ratio for each.
        warmup_coeff: Option<NumberOrList> = None,
        /// Keep what was not sent. Without it there is no state, and so no momentum.
        use_error_feedback: bool = true,
        /// Momentum, which the hook applies in the optimizer's place.
        momentum: f64 = 0.9 => 0..1,
        /// Use Nesterov's momentum.
        nesterov: bool = false,
        /// Clear an element's momentum when it is sent.
        momentum_masking: bool = true,
        /// First scale each local tensor down to at most this norm.
        clip_norm: Option<f64> = None => above(0.0, ..),
        /// First clamp each local element to this magnitude.
        clip_value: Option<f64> = None => above(0.0, ..),
        /// Divide by the world size. False gives the sum.
        average: bool = true,
    }
}

struct Dgc(Options);

impl Hook for Dgc {
    type Options = Options;

    fn new(mut options: Options) -> Result<Self, OptionError> {
        schedule::check(&options)?;
        if !options.use_error_feedback {
            options.momentum = 0.0;
        }
        Ok(Self(options))
    }

    fn claims(&self) -> Claims {
        let o = &self.0;
        let rescales = !o.average || o.clip_norm.is_some() || o.clip_value.is_some();
        // A bucket with a tensor that is large enough to sample reads, and so is never replayed.
        let claims = Claims::default()
            .repeats(true)
            .applies_momentum(o.momentum > 0.0)
            .rescales(rescales)
            .conserves(o.use_error_feedback && o.momentum == 0.0 && !rescales && !o.fp16_values);
        // An optimizer's momentum on top of late, bunched updates needs smaller steps.
        claims.learning_rate(if o.momentum > 0.0 { 0.5 * (1.0 - o.momentum) } else { 0.05 })
    }

    fn trial_options() -> Vec<(&'static str, Value)> {
        vec![("compress_ratio", Value::Number(0.01))]
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let ratio = schedule::ratio_at(&self.0, epoch());
        set_metric("compress_ratio", ratio);

        let (mut layers, mut searches, mut dense) = (Vec::new(), Vec::new(), Vec::new());
        for gradient in bucket {
            let is_sparse = ratio < 1.0 && is_sparsified(gradient);
            let layer = self.claim(gradient, is_sparse);
            if is_sparse {
                let v = self.accumulate(&layer);
                let plan = SamplingPlan::new(gradient.numel(), ratio, self.0.sample_ratio);
                searches.push(Search::start(&self.0, gradient, v, plan));
                layers.push(layer);
            } else {
                dense.push(layer);
            }
        }
        let selected = selection::finish(&self.0, &searches);
        for ((layer, search), indices) in layers.iter().zip(&searches).zip(selected) {
            self.exchange(layer, search, indices);
        }
        for layer in &dense {
            match layer.residual {
                Some(v) => self.send_whole(layer, v),
                None => self.average_densely(layer),
            }
        }
    }
}

/// A gradient and its state. They are flat if it is sparsified.
struct Layer<'a> {
    gradient: &'a Gradient,
    input: Tensor,
    momentum: Option<Tensor>,
    residual: Option<Tensor>,
}

fn is_sparsified(parameter: &Parameter) -> bool {
    parameter.shape().len() >= 2 && parameter.numel() > 0
}

impl Dgc {
    fn claim<'a>(&self, gradient: &'a Gradient, is_sparse: bool) -> Layer<'a> {
        let view =
            |tensor: Tensor| if is_sparse { tensor.reshape(&[gradient.numel()]) } else { tensor };
        let momentum =
            || gradient.state().per_rank("momentum", DType::F32, gradient.shape()).tensor;
        let keeps_residual = self.0.use_error_feedback && is_sparsified(gradient);
        Layer {
            gradient,
            input: view(gradient.input),
            momentum: (self.0.momentum > 0.0).then(momentum).map(view),
            residual: keeps_residual.then(|| view(gradient.residual())),
        }
    }

    fn clipped(&self, input: Tensor) -> Expr {
        let mut g = Expr::from(input);
        if let Some(limit) = self.0.clip_norm {
            let scale = sum_scale(input.numel().isqrt() + 1);
            g = g * (limit * scale / (input * scale).norm()).minimum(1.0).eval();
        }
        if let Some(limit) = self.0.clip_value {
            g = g.clamp(-limit, limit);
        }
        g
    }

    /// Momentum correction. Returns the tensor to select from.
    fn accumulate(&self, layer: &Layer) -> Tensor {
        let g = self.clipped(layer.input);
        let Some(mut v) = layer.residual else {
            return g.eval();
        };
        match layer.momentum {
            None => v += g,
            Some(u) if self.0.nesterov => {
                u.assign(self.0.momentum * (u + g.clone()));
                v += u + g;
            }
            Some(u) => {
                u.assign(self.0.momentum * u + g);
                v += u;
            }
        }
        v
    }

    fn exchange(&self, layer: &Layer, search: &Search, indices: Tensor) {
        let values = search.source.gather(indices);
        let masked = layer.momentum.filter(|_| self.0.momentum_masking);
        for sent in layer.residual.into_iter().chain(masked) {
            sent.scatter(indices, 0.0);
        }

        let fits_i32 = i32::try_from(layer.gradient.numel()).is_ok();
        let index_dtype = if self.0.int32_indices && fits_i32 { DType::I32 } else { DType::I64 };
        let k = search.plan.num_selects;
        let padded = Tensor::zeros(index_dtype, &[k]);
        padded.assign(indices.maximum(0));
        let values = if self.0.fp16_values { values.cast(DType::F16) } else { values };

        let from_all = |own: Tensor| own.all_gather().reshape(&[world_size() * k]);
        let output = layer.gradient.output.reshape(&[layer.gradient.numel()]);
        output.scatter_add(from_all(padded), from_all(values) / self.divisor());
    }

    fn average_densely(&self, layer: &Layer) {
        let output = layer.gradient.output;
        let dtype = if self.0.fp16_values { DType::F16 } else { DType::F32 };
        let mean = Tensor::zeros(dtype, layer.gradient.shape());
        mean.assign(self.clipped(layer.input) / self.divisor());
        mean.all_reduce();
        match layer.momentum {
            None => output.assign(mean),
            Some(u) if self.0.nesterov => {
                u.assign(self.0.momentum * (u + mean));
                output.assign(u + mean);
            }
            Some(u) => {
                u.assign(self.0.momentum * u + mean);
                output.assign(u);
            }
        }
    }

    /// `average_densely` for a tensor at ratio 1. Earlier sparse steps leave each rank with a u and
    /// a v of its own, so both travel with the gradient.
    fn send_whole(&self, layer: &Layer, v: Tensor) {
        let (m, nesterov) = (self.0.momentum, self.0.nesterov);
        let gain = if nesterov { 1.0 + m } else { 1.0 };
        let own = (self.clipped(layer.input) * gain + v) / self.divisor();
        let dtype = if self.0.fp16_values { DType::F16 } else { DType::F32 };
        let result = Tensor::zeros(dtype, layer.gradient.shape());
        result.assign(layer.momentum.iter().fold(own, |own, &u| own + m * u / world_size()));
        result.all_reduce();
        layer.gradient.output.assign(result);
        if let Some(u) = layer.momentum {
            // Less its own v, each rank's u is such that their mean is right.
            let step = result - v * world_size() / self.divisor();
            u.assign(if nesterov { m * (u + step) / gain } else { step });
        }
        v.assign(0.0);
    }

    fn divisor(&self) -> usize {
        if self.0.average { world_size() } else { 1 }
    }
}
