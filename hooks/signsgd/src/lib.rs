//! EF-signSGD (Karimireddy, Rebjock, Stich and Jaggi, ICML 2019): each rank sends a tensor's
//! signs and its mean magnitude, and keeps the difference.

use gradhook_sdk::*;

hook!(SignSgd, struct Options {});

struct SignSgd;

impl Hook for SignSgd {
    type Options = Options;

    fn new(_: Options) -> Result<Self, OptionError> {
        Ok(Self)
    }

    fn claims(&self) -> Claims {
        Claims::default().conserves(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket.iter().filter(|gradient| gradient.numel() > 0) {
            let n = gradient.numel();
            let mut p = gradient.residual().flatten();
            p += gradient.input.flatten();

            let magnitude = (p.abs().sum() / n).eval();
            let signs = p.ge(0).pack(1);
            p -= p.ge(0).select(magnitude, -magnitude);

            // The mean over ranks is a row of magnitudes times a matrix of signs.
            let magnitudes = magnitude.all_gather().reshape(&[1, world_size()]) / world_size();
            let signs = signs.all_gather().unpack(1, n, DType::U8).select(1, -1);
            gradient.output.reshape(&[1, n]).assign(magnitudes.matmul(signs));
        }
    }
}
