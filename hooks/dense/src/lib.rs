//! Plain averaging.

use gradhook_sdk::*;

hook!(Dense, struct Options {});

struct Dense;

impl Hook for Dense {
    type Options = Options;

    fn new(_: Options) -> Result<Self, OptionError> {
        Ok(Self)
    }

    fn claims(&self) -> Claims {
        Claims::default().conserves(true).repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket {
            gradient.output.assign(gradient.input / world_size());
            gradient.output.all_reduce();
        }
    }
}
