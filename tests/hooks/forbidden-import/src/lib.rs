//! A hook that imports a clock, which the host must refuse to load.
#![cfg(target_family = "wasm")]

use gradhook_sdk::*;

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    safe fn clock_time_get(clock: u32, precision: u64, nanoseconds: &mut u64) -> u32;
}

hook!(Clock, struct Options {});

struct Clock;

impl Hook for Clock {
    type Options = Options;

    fn new(_: Options) -> Result<Self, OptionError> {
        Ok(Self)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        let mut now = 0;
        clock_time_get(0, 1, &mut now);
        bucket.iter().for_each(|gradient| gradient.output.assign(now as f64));
    }
}
