mod options;

use crate::support::*;

/// With no momentum, so that the output shows the values that were selected.
fn dgc(ratio: f64) -> Config {
    builtin("dgc").option("compress_ratio", ratio).option("momentum", 0)
}
