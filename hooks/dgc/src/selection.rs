//! Finds about k of the largest elements, from a threshold that is sampled and then adapted.

use gradhook_sdk::*;

use crate::Options;
use crate::sampling::SamplingPlan;

/// Room for this many times k selected elements. The k largest can then be taken from
/// those, without another pass over the tensor.
const SPARE_CAPACITY: usize = 12;

/// One tensor's search for a threshold.
pub struct Search {
    source: Tensor,
    plan: SamplingPlan,
    threshold: Tensor,
    selected: Selection,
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
        Self { source, plan, threshold, selected, largest: None }
    }

    pub fn source(&self) -> Tensor {
        self.source
    }

    /// The k indices to send, padded with -1.
    pub fn indices(&self) -> Tensor {
        self.largest.unwrap_or_else(|| self.selected.indices.slice(0, 0..self.plan.num_selects))
    }

    /// Acts on how many were selected. Returns whether it selected again.
    fn adapt(&mut self, options: &Options, count: f64, threshold: f64) -> bool {
        let k = self.plan.num_selects as f64;
        let factor = if count > k * options.compress_upper_bound {
            if options.resample {
                self.largest =
                    Some(self.take_largest(count as usize, capacity(options, &self.plan)));
                return false;
            }
            options.compress_upper_bound
        } else if count < k * options.compress_lower_bound {
            options.compress_lower_bound
        } else {
            return false;
        };
        if threshold == 0.0 {
            return false;
        }
        self.threshold *= factor;
        Expr::from(self.source).select_above_into(
            self.threshold,
            self.selected.indices,
            self.selected.count,
        );
        true
    }

    fn take_largest(&self, count: usize, capacity: usize) -> Tensor {
        if count > capacity {
            return self.source.top_k(self.plan.num_selects).1;
        }
        let candidates = self.selected.indices.slice(0, 0..count);
        candidates.gather(self.source.gather(candidates).top_k(self.plan.num_selects).1)
    }
}

fn capacity(options: &Options, plan: &SamplingPlan) -> usize {
    if !options.resample || plan.samples_all() {
        return plan.num_selects;
    }
    // Past a 16th of the tensor, gathering candidates is no cheaper than another pass.
    plan.num_selects.saturating_mul(SPARE_CAPACITY).min(plan.numel / 16).max(plan.num_selects)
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
            results.next().is_some_and(|pair| search.adapt(options, pair[0], pair[1]))
        });
    }
}
