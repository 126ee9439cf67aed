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
        bucket.iter().for_each(Gradient::average);
    }
}
