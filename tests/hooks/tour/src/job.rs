use gradhook_sdk::*;

use crate::{floats, has, holds};

pub fn tour(bucket: &Bucket) {
    report_context(bucket);
    state(bucket);
    collectives();
}

/// Only the test knows what these should be.
fn report_context(bucket: &Bucket) {
    set_metric("rank", rank() as f64);
    set_metric("world_size", world_size() as f64);
    set_metric("step", step() as f64);
    set_metric("epoch", epoch() as f64);
    set_metric("loss_scale", read([loss_scale()])[0]);
    set_metric("lr", trainer_value("lr").unwrap_or(-1.0));
    set_metric("largest_input", read([bucket[0].input.max().eval()])[0]);
    for parameter in parameters() {
        let (name, shape, dtype) = (parameter.name(), parameter.shape(), parameter.dtype());
        let (numel, matrix) = (parameter.numel(), parameter.matrix_shape());
        log(Level::Info, &format!("{name} {shape:?} {dtype:?} {numel} {matrix:?}"));
    }
    log(Level::Warning, bucket[0].name());
}

/// Each slot counts the buckets that have claimed it.
fn state(bucket: &Bucket) {
    let scopes =
        [("model", Scope::MODEL), ("layout", bucket.state()), ("parameter", bucket[0].state())];
    for (name, scope) in scopes {
        let slot = scope.shared("claims", DType::I64, &[]);
        let mut claims = slot.or_init(|new| new.assign(100));
        claims += 1;
        let claims = read([claims])[0];
        holds(slot.is_new == (claims == 101.0));
        set_metric(&format!("{name}_claims"), claims - 100.0);
    }
    bucket[0].state().per_rank("own", DType::F16, &[2]).tensor.assign(rank());
    holds(bucket[0].residual().shape() == bucket[0].shape());
}

fn collectives() {
    let (own, ranks) = (rank() as f64, world_size() as f64);
    let each = |value: &dyn Fn(f64) -> f64| -> Vec<f64> {
        (0..world_size()).map(|other| value(other as f64)).collect()
    };
    let [sum, max, root] = [(); 3].map(|()| floats(&[own + 1.0]));
    sum.all_reduce();
    max.all_reduce_max();
    root.broadcast_from(world_size() / 2);
    let gathered = floats(&[own]).cast(DType::I8).all_gather();
    let exchanged = floats(&each(&|other| 100.0 * own + other)).all_to_all();
    has(sum, &[ranks * (ranks + 1.0) / 2.0]);
    has(max, &[ranks]);
    has(root, &[(ranks / 2.0).floor() + 1.0]);
    has(gathered, &each(&|other| other));
    has(exchanged, &each(&|other| 100.0 * other + own));
}
