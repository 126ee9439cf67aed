//! EF-signSGD (Karimireddy, Rebjock, Stich and Jaggi, ICML 2019): each rank sends a tensor's
//! signs and its mean magnitude, and keeps the difference. Rows of zeros are left out.

use gradhook_sdk::*;

const LONG_ROW: usize = 256;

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
            let [n, m] = match gradient.shape() {
                [] | [_] => [1, gradient.numel()],
                _ => gradient.matrix_shape(),
            };
            let (ranks, mut p) = (world_size(), gradient.add_to_residual().reshape(&[n, m]));

            // A sign can't say zero, so a row with nothing to send is marked, and gets no magnitude.
            let [down, along] = [n, m].map(sum_scale);
            let sums = (p * along).abs().sum_along(1).eval();
            let is_live = sums.gt(0).eval();
            let count = (is_live.sum() * m).maximum(1) * (down * along);
            let magnitude = ((sums * down).sum() / count).eval();
            let (marks, by_row) = (is_live.flatten().pack(1), (is_live * magnitude).eval());
            // Each packed row is padded to whole bytes, which would cost short ones too much.
            let rows = if m % 8 == 0 || m >= LONG_ROW { [n, m] } else { [1, n * m] };
            let signs = p.reshape(&rows).ge(0).pack(1);
            p -= p.ge(0).select(by_row, -by_row);

            let marks = marks.all_gather().unpack(1, n, DType::U8).reshape(&[ranks, n, 1]);
            let shares = magnitude.all_gather().reshape(&[ranks, 1, 1]) / ranks;
            let gaps = (shares * 2 * marks).eval();
            let signs = signs.all_gather().unpack(1, rows[1], DType::U8).reshape(&[ranks, n, m]);
            gradient.output.reshape(&[1, n, m]).assign(((signs - 0.5) * gaps).sum_along(0));
        }
    }
}
