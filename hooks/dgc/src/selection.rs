//! Finds about k of the largest elements, from a threshold that is sampled and then adapted.
//!
//! Adaptation only asks whether a threshold selects too many or too few. Two of the tensor's
//! magnitudes answer that for every threshold, so all of its rounds take one pass and one read.

use gradhook_sdk::*;

use crate::Options;
use crate::sampling::SamplingPlan;

/// One tensor's search for a threshold.
pub struct Search {
    pub source: Tensor,
    pub plan: SamplingPlan,
    threshold: Tensor,
    /// None if every element was sampled, which leaves nothing to adapt.
    pool: Option<Pool>,
}

/// The largest elements, one more than may be selected if the tensor has so many.
struct Pool {
    values: Tensor,
    indices: Tensor,
    /// A threshold up to this selects too many.
    crowded: Tensor,
    /// A threshold up to this selects enough.
    enough: Tensor,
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
        let pool = (!plan.samples_all()).then(|| Pool::new(options, source, &plan));
        Self { source, plan, threshold: nth_magnitude(samples, plan.top_k_samples), pool }
    }

    /// The k indices to send, padded with -1.
    fn finish(&self, options: &Options, numbers: &mut impl Iterator<Item = f32>) -> Tensor {
        let k = self.plan.num_selects;
        let Some(pool) = &self.pool else {
            return self.source.select_above(self.threshold, k).indices;
        };
        let [mut threshold, crowded, enough] = [(); 3].map(|()| numbers.next().unwrap_or(0.0));
        // Zeros are never selected, so they never count.
        let reaches = |magnitude: f32, threshold: f32| magnitude >= threshold && magnitude > 0.0;
        for _ in 0..options.max_adaptation_iters {
            let has_too_many = reaches(crowded, threshold);
            if has_too_many && options.resample {
                return pool.indices.gather(pool.values.top_k(k).1);
            }
            if threshold == 0.0 || !has_too_many && reaches(enough, threshold) {
                break;
            }
            let Options { compress_upper_bound: upper, compress_lower_bound: lower, .. } = *options;
            threshold *= if has_too_many { upper } else { lower } as f32;
        }
        if reaches(crowded, threshold) {
            self.source.select_above(threshold, k).indices
        } else {
            let positions = pool.values.select_above(threshold, k).indices;
            positions.assign(positions.lt(0).select(-1, pool.indices.gather(positions)));
            positions
        }
    }
}

impl Pool {
    fn new(options: &Options, source: Tensor, plan: &SamplingPlan) -> Self {
        let k = plan.num_selects as f64;
        let most = (k * options.compress_upper_bound) as usize;
        let fewest = (k * options.compress_lower_bound).ceil() as usize;
        let (values, indices) = source.top_k(most.saturating_add(1).min(plan.numel));
        let crowded = if most < plan.numel {
            values.abs().min().eval()
        } else {
            Tensor::zeros(DType::F32, &[])
        };
        Self { values, indices, crowded, enough: nth_magnitude(values, fewest) }
    }
}

/// The n-th largest magnitude, from 1.
fn nth_magnitude(values: Tensor, n: usize) -> Tensor {
    values.top_k(n).0.abs().min().eval()
}

/// Ends all of a bucket's searches with one read, and returns each one's indices.
pub fn finish(options: &Options, searches: &[Search]) -> Vec<Tensor> {
    let numbers_of = |search: &Search| {
        search.pool.as_ref().map(|pool| [search.threshold, pool.crowded, pool.enough])
    };
    let wanted: Vec<Tensor> = searches.iter().filter_map(numbers_of).flatten().collect();
    let numbers = if wanted.is_empty() { Vec::new() } else { read(wanted) };
    let mut numbers = numbers.into_iter().map(|number| number as f32);
    searches.iter().map(|search| search.finish(options, &mut numbers)).collect()
}
