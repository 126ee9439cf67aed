//! Top-k sparsification with memory (Stich, Cordonnier and Jaggi, NeurIPS 2018), tensor by tensor.

use gradhook_sdk::*;

hook! {
    TopK,
    struct Options {
        /// The share of each tensor's elements to send, rounded up.
        compress_ratio: f64 = 0.01 => above(0.0, ..=1.0),
    }
}

struct TopK(Options);

impl Hook for TopK {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self(options))
    }

    fn claims(&self) -> Claims {
        Claims::default().conserves(true).repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket.iter().map(Gradient::flatten) {
            let k = (gradient.numel() as f64 * self.0.compress_ratio).ceil() as usize;
            let memory = gradient.add_to_residual();
            let (values, indices) = memory.top_k(k);
            memory.scatter(indices, 0.0);
            gradient.output.add_sparse_mean(indices, values);
        }
    }
}
