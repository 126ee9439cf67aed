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
        Claims::default().conserves(true).repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket.iter().filter(|gradient| gradient.numel() > 0) {
            let (n, ranks) = (gradient.numel(), world_size());
            let mut p = gradient.flatten().add_to_residual();

            let magnitude = (p.abs().sum() / n).eval();
            let signs = p.ge(0).pack(1);
            p -= p.ge(0).select(magnitude, -magnitude);

            let shares = (magnitude.all_gather().reshape(&[ranks, 1]) / ranks).eval();
            let signs = signs.all_gather().unpack(1, n, DType::U8);
            gradient.output.reshape(&[1, n]).assign(signs.select(shares, -shares).sum_along(0));
        }
    }
}
