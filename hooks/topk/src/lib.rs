//! Top-k sparsification with memory (Stich, Cordonnier and Jaggi, NeurIPS 2018), tensor by tensor.

use gradhook_sdk::*;

hook! {
    TopK,
    struct Options {
        /// The share of each tensor's elements to send, rounded up.
        compress_ratio: f64 = 0.01,
    }
}

struct TopK(Options);

impl Hook for TopK {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        let ratio = options.compress_ratio;
        ensure(ratio > 0.0 && ratio <= 1.0, "compress_ratio", "must be above 0 and at most 1")?;
        Ok(Self(options))
    }

    fn claims(&self) -> Claims {
        Claims::default().conserves(true).repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket {
            let k = (gradient.numel() as f64 * self.0.compress_ratio).ceil() as usize;
            let mut memory = gradient.residual().flatten();
            memory += gradient.input.flatten();

            let (values, indices) = memory.top_k(k);
            memory.scatter(indices, 0.0);

            let [values, indices] = [values, indices].map(|own| own.all_gather().join_rows());
            gradient.output.flatten().scatter_add(indices, values / world_size());
        }
    }
}
