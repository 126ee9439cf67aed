//! Finds about k of the largest elements, from a threshold that is sampled and then adapted.

use gradhook_sdk::*;

use crate::Options;
use crate::sampling::SamplingPlan;

/// One tensor's search for a threshold.
pub struct Search {
    source: Tensor,
    plan: SamplingPlan,
    /// What is searched: the source, until that is narrowed to the elements at `pool_indices`.
    pool: Tensor,
    pool_indices: Option<Tensor>,
    threshold: Tensor,
    selected: Selection,
    /// Positions in the pool, if resampling has taken the k largest.
    largest: Option<Tensor>,
}

impl Search {
    pub fn start(
        options: &Options,
        parameter: &Parameter,
        source: Tensor,
        plan: SamplingPlan,
    ) -> Self {
        let key = Key::new(parameter.name()).per_rank();
        let samples = if plan.samples_all() {
            source
        } else if options.strided_sample {
            source.stride(0, key.below(plan.stride)..plan.numel, plan.stride)
        } else {
            let positions = Tensor::zeros(DType::I64, &[plan.num_samples]);
            positions.fill_integers(key, plan.numel);
            source.gather(positions)
        };
        let threshold = samples.top_k(plan.top_k_samples).0.abs().min().eval();
        let selected = source.select_above(threshold, capacity(options, &plan));
        Self { source, plan, pool: source, pool_indices: None, threshold, selected, largest: None }
    }

    pub fn source(&self) -> Tensor {
        self.source
    }

    pub fn wanted(&self) -> usize {
        self.plan.num_selects
    }

    /// The k indices to send, padded with -1.
    pub fn indices(&self) -> Tensor {
        let positions =
            self.largest.unwrap_or_else(|| self.selected.indices.slice(0, 0..self.wanted()));
        self.pool_indices.map_or(positions, |indices| indices.gather(positions))
    }

    /// Acts on how many were selected. Returns whether it selected again.
    fn adapt(&mut self, options: &Options, count: usize, threshold: f64) -> bool {
        let most = self.wanted() as f64 * options.compress_upper_bound;
        let has_too_many = count as f64 > most;
        let has_too_few = (count as f64) < self.wanted() as f64 * options.compress_lower_bound;
        let may_narrow = options.resample && self.pool_indices.is_none();
        if has_too_many && options.resample {
            if may_narrow && count <= capacity(options, &self.plan) {
                let indices = self.selected.indices.slice(0, 0..count);
                (self.pool, self.pool_indices) = (self.source.gather(indices), Some(indices));
            }
            self.largest = Some(self.pool.top_k(self.wanted()).1);
            return false;
        }
        if !(has_too_many || has_too_few) || threshold == 0.0 {
            return false;
        }
        if may_narrow {
            // Selecting more than `most` ends the search, so no later round needs the others.
            let (values, indices) =
                self.source.top_k((most as usize).saturating_add(1).min(self.plan.numel));
            (self.pool, self.pool_indices) = (values, Some(indices));
        }
        self.threshold *=
            if has_too_many { options.compress_upper_bound } else { options.compress_lower_bound };
        Expr::from(self.pool).select_above_into(
            self.threshold,
            self.selected.indices,
            self.selected.count,
        );
        true
    }
}

/// With room to spare, resampling can take the k largest from those selected, and needs no
/// second pass over the tensor.
fn capacity(options: &Options, plan: &SamplingPlan) -> usize {
    const SPARE: usize = 4;
    let may_resample = options.resample && !plan.samples_all();
    plan.num_selects.saturating_mul(if may_resample { SPARE } else { 1 }).min(plan.numel)
}

/// Advances all of a bucket's searches together, so that each round is one read.
pub fn adapt(options: &Options, searches: &mut [Search]) {
    let mut open: Vec<_> =
        searches.iter_mut().filter(|search| !search.plan.samples_all()).collect();
    for _ in 0..options.max_adaptation_iters {
        if open.is_empty() {
            break;
        }
        let numbers =
            read(open.iter().flat_map(|search| [search.selected.count, search.threshold]));
        let mut results = numbers.chunks(2);
        open.retain_mut(|search| {
            results.next().is_some_and(|pair| search.adapt(options, pair[0] as usize, pair[1]))
        });
    }
}
