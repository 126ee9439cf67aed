//! PowerSGD (Vogels, Karimireddy and Jaggi, NeurIPS 2019) with a rank for each layer. Once a
//! period it measures each layer's error, and shares out a budget of bytes again.

mod budget;

use gradhook_sdk::*;
use power_iteration::{approximate, claim_q};

use budget::Demand;

fn compress(gradient: &Gradient, layer: &Layer, rank: usize) {
    let gradient = gradient.as_matrices();
    let mut matrix = gradient.add_to_residual();
    let q = layer.q.slice(matrix.shape().len() - 1, 0..rank);
    gradient.output.assign(approximate(matrix, q, 0.0));
    matrix -= gradient.output;
}

/// A rank's own residual says little, as most of it cancels against those of the others. But for
/// normal U and V, each element of U^T R V has the variance |R|^2, and sketches can be averaged.
fn measure(parameter: &Parameter, layer: &Layer) {
    let [count, n, m] = sides(parameter);
    let (n, residual) = (count * n, layer.residual.reshape(&[count * n, m]));
    let normal = Tensor::zeros(DType::F32, &[n + m, SKETCH]);
    normal.fill_normal(Key::new(parameter.name()).with(1));
    // A norm can overflow where no element does, so the sketch is made smaller.
    let [down, along] = [n, m].map(norm_scale);
    let (u, v) =
        ((normal.slice(0, 0..n) * down).eval(), (normal.slice(0, n..n + m) * along).eval());
    let sketch = (u.t().matmul(residual.matmul(v)) / (SKETCH * world_size())).eval();
    sketch.all_reduce();
    let (small, growth) = (sketch.norm().eval(), 1.0 / (down * along));
    let fits = || (small * growth).is_finite();
    layer.error.assign(fits().select(small * growth, small));
    layer.error_unit.assign(fits().select(1, growth));
}

/// Keeps the norm of so many elements finite, and their sum with normal weights.
fn norm_scale(elements: usize) -> f64 {
    sum_scale(4 * elements.isqrt())
}

/// How many matrices it has, and their rows and columns.
fn sides(parameter: &Parameter) -> [usize; 3] {
    let [n, m] = parameter.matrix_shape();
    parameter.matrices_shape().try_into().unwrap_or([1, n, m])
}

fn elements_per_rank(parameter: &Parameter) -> usize {
    let [count, n, m] = sides(parameter);
    count * (n + m)
}

hook! {
    Adaptive,
    struct Options {
        /// The highest rank that a layer may get.
        max_rank: usize = 8 => 1..,
        /// Send this many times fewer bytes than the gradients have, uncompressed tensors included.
        target_compression: f64 = 50.0 => 1..,
        /// Choose the ranks again every this many steps.
        period: u64 = 50 => 1..,
        /// Steps before this one are averaged without compression.
        start_powerSGD_iter: u64 = 1000,
    }
}

/// The side of the random sketch that a layer's error is measured from.
const SKETCH: usize = 16;

struct Adaptive {
    options: Options,
    /// A copy of each parameter's slot `rank`, so that most steps read nothing.
    ranks: Vec<usize>,
    has_warned: bool,
}

/// A compressed parameter's state. All but the residual is the same on every rank.
struct Layer {
    residual: Tensor,
    /// Has a column for each rank that the layer may get. The first `rank` are in use.
    q: Tensor,
    rank: Tensor,
    /// The norm of the mean residual, as last measured, in units that are 1 if it fits f32.
    error: Tensor,
    error_unit: Tensor,
    /// 1 once that has been used to choose a rank.
    is_stale: Tensor,
}

impl Hook for Adaptive {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self { options, ranks: Vec::new(), has_warned: false })
    }

    fn claims(&self) -> Claims {
        let start = self.options.start_powerSGD_iter;
        Claims::default().conserves(true).first_compressed_step(start).repeats(true).linear(true)
    }

    fn trial_options() -> Vec<(&'static str, Value)> {
        vec![
            ("start_powerSGD_iter", Value::Integer(0)),
            ("target_compression", Value::Number(20.0)),
            ("period", Value::Integer(5)),
        ]
    }

    fn begin_step(&mut self) {
        if self.ranks.is_empty() && step() >= self.options.start_powerSGD_iter {
            self.recall_ranks();
        }
        if step().checked_sub(1).is_some_and(|last| self.measures_at(last)) {
            self.choose_ranks();
        }
        if self.measures_at(step()) {
            calls_change();
        }
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket {
            // State is claimed from step 0, so that memory can't run out when compression starts.
            match self.claim(gradient) {
                Some(layer) if step() >= self.options.start_powerSGD_iter => {
                    compress(gradient, &layer, self.ranks[gradient.index()]);
                    if self.measures_at(step()) {
                        measure(gradient, &layer);
                        layer.is_stale.assign(0);
                    }
                }
                _ => gradient.average(),
            }
        }
    }
}

impl Adaptive {
    fn measures_at(&self, step: u64) -> bool {
        let since_start = step.checked_sub(self.options.start_powerSGD_iter);
        since_start.is_some_and(|steps| steps.is_multiple_of(self.options.period))
    }

    /// The highest rank that still more than halves the tensor, which is `powersgd`'s test.
    fn highest_rank(&self, parameter: &Parameter) -> usize {
        let halving = parameter.numel().saturating_sub(1) / 2 / elements_per_rank(parameter).max(1);
        halving.min(self.options.max_rank)
    }

    fn claim(&self, parameter: &Parameter) -> Option<Layer> {
        let highest = Some(self.highest_rank(parameter)).filter(|&rank| rank > 0)?;
        let (shape, state) = (parameter.matrices_shape(), parameter.state());
        let (stack, &[_, m]) = shape.split_last_chunk()?;
        Some(Layer {
            residual: parameter.residual(),
            q: claim_q(state, &[stack, &[m, highest]].concat(), Key::new(parameter.name()), true),
            rank: state.shared("rank", DType::I32, &[]).or_init(|rank| rank.assign(1)),
            error: state.shared("error", DType::F32, &[]).tensor,
            error_unit: state.shared("error_unit", DType::F32, &[]).or_init(|unit| unit.assign(1)),
            is_stale: state.shared("is_stale", DType::I32, &[]).tensor,
        })
    }

    fn layers(&self) -> Vec<(&'static Parameter, Layer)> {
        parameters().iter().filter_map(|p| Some((p, self.claim(p)?))).collect()
    }

    fn recall_ranks(&mut self) {
        let layers = self.layers();
        let saved = read(layers.iter().map(|(_, layer)| layer.rank));
        self.ranks = vec![0; parameters().len()];
        for ((parameter, _), rank) in layers.iter().zip(saved) {
            self.ranks[parameter.index()] = (rank as usize).clamp(1, self.highest_rank(parameter));
        }
    }

    fn choose_ranks(&mut self) {
        let layers = self.layers();
        let columns = |(parameter, layer): &(&Parameter, Layer)| {
            let highest = layer.q.shape().pop().unwrap_or(1);
            let q = layer.q.reshape(&[layer.q.numel() / highest, highest]);
            (q * norm_scale(parameter.numel())).norm_along(0).eval()
        };
        let read_all = || {
            let measured =
                layers.iter().flat_map(|each| [each.1.error, each.1.error_unit, columns(each)]);
            let mut numbers = read(measured.chain(layers.iter().map(|(_, layer)| layer.is_stale)));
            (numbers.split_off(numbers.len() - layers.len()), numbers)
        };
        let (stale, mut numbers) = read_all();
        // A layer that was idle in the last step, as experts often are, still has its residual.
        let idle = layers.iter().zip(stale).filter(|&(_, is_stale)| is_stale != 0.0);
        let idle = Vec::from_iter(idle);
        idle.iter().for_each(|((parameter, layer), _)| measure(parameter, layer));
        if !idle.is_empty() {
            (_, numbers) = read_all();
        }
        let mut numbers = numbers.into_iter();
        let demand = |(parameter, _): &(&Parameter, Layer)| Demand {
            bytes_per_rank: 4.0 * elements_per_rank(parameter) as f64,
            rank: self.ranks[parameter.index()],
            error: numbers.by_ref().take(2).product(),
            columns: numbers
                .by_ref()
                .take(self.highest_rank(parameter))
                .map(|norm| norm / norm_scale(parameter.numel()))
                .collect(),
        };
        let demands: Vec<_> = layers.iter().map(demand).collect();

        let bytes = |p: &Parameter| p.numel() as f64 * p.dtype().size() as f64;
        let dense: f64 = parameters().iter().map(bytes).sum();
        let exact = dense - layers.iter().map(|(parameter, _)| bytes(parameter)).sum::<f64>();
        let sketches = (4 * SKETCH * SKETCH * layers.len()) as f64 / self.options.period as f64;
        let budget = dense / self.options.target_compression - exact - sketches;
        let (ranks, spent) = budget::share_out(budget, &demands);

        for ((parameter, layer), rank) in layers.iter().zip(ranks) {
            self.ranks[parameter.index()] = rank;
            layer.rank.assign(rank);
            layer.is_stale.assign(1);
        }
        let rate = dense.max(1.0) / (spent + exact + sketches).max(1.0);
        set_metric("compression_rate", rate);
        if spent > budget && !std::mem::replace(&mut self.has_warned, true) {
            let problem = format!("even rank 1 sends only {rate:.1} times fewer bytes");
            log(Level::Warning, &format!("{problem}, so target_compression can't be met"));
        }
    }
}
