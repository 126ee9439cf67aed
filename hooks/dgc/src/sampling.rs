//! How many elements to send, and which to look at for the threshold.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingPlan {
    pub numel: usize,
    pub num_selects: usize,
    pub num_samples: usize,
    pub top_k_samples: usize,
    pub stride: usize,
}

impl SamplingPlan {
    pub fn new(numel: usize, ratio: f64, sample_ratio: f64) -> Self {
        let share = |count: usize, ratio: f64| (count as f64 * ratio).ceil() as usize;
        let sample_ratio = sample_ratio.clamp(0.01, 1.0);
        // With fewer, the threshold would be the largest sample.
        let fewest_samples = (2.0 / ratio).ceil() as usize;

        let mut stride = 1;
        if sample_ratio < 1.0 && numel > fewest_samples {
            let wanted = share(numel, sample_ratio).max(fewest_samples);
            // Odd strides don't fall into step with a tensor's rows.
            stride = 32 * (numel as f64 / wanted as f64 / 32.0).ceil() as usize + 1;
            while numel / stride < wanted {
                stride -= 8;
            }
        }
        let num_samples = numel / stride;
        Self {
            numel,
            num_selects: share(numel, ratio),
            num_samples,
            top_k_samples: share(num_samples, ratio),
            stride,
        }
    }

    pub fn samples_all(&self) -> bool {
        self.num_samples == self.numel
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Options, schedule};

    #[test]
    fn matches_the_authors_plans() {
        let plans = &schedule::tests::vectors()["plans"];
        let plans = plans.as_array().unwrap();
        assert_eq!(plans.len(), 78);
        for case in plans {
            let count = |key: &str| case[key].as_u64().unwrap() as usize;
            let compress_ratio = case["compress_ratio"].as_f64().unwrap();
            let ratio = schedule::ratio_at(&Options { compress_ratio, ..Options::default() }, 0);
            let expected = SamplingPlan {
                numel: count("numel"),
                num_selects: count("num_selects"),
                num_samples: count("num_samples"),
                top_k_samples: count("top_k_samples"),
                stride: count("sample_stride"),
            };
            let sample_ratio = case["sample_ratio"].as_f64().unwrap();
            assert_eq!(SamplingPlan::new(expected.numel, ratio, sample_ratio), expected, "{case}");
        }
    }
}
