use std::hint::black_box;

use gradhook_sdk::*;

pub const NAMES: [&str; 34] = [
    "none",
    "endless_loop",
    "recursion",
    "panic",
    "trap",
    "out_of_bounds",
    "division_by_zero",
    "memory_hog",
    "tensor_hog",
    "state_hog",
    "handle_hog",
    "op_hog",
    "work_hog",
    "send_hog",
    "read_hog",
    "empty_reads",
    "log_flood",
    "control_characters",
    "bad_handle",
    "stale_handle",
    "bad_shape",
    "bad_index",
    "bad_slice",
    "bad_root",
    "no_output",
    "different_collective",
    "different_count",
    "different_dtype",
    "extra_collective",
    "drift",
    "late_overflow",
    // These are legal: they change only the local work between the same collectives.
    "chained_collectives",
    "local_read",
    "model_state",
];

const MEBIBYTE: usize = 1 << 20;

pub fn commit(fault: &str, repeats: u64, from_an_earlier_call: Option<Tensor>) {
    let floats = |count| Tensor::zeros(DType::F32, &[count]);
    let turns = 0..repeats;
    match fault {
        "endless_loop" => turns.for_each(|turn| _ = black_box(turn)),
        "recursion" => _ = recurse(repeats),
        "panic" => panic!("on purpose"),
        "trap" => std::process::abort(),
        // SAFETY: none, but WebAssembly defines this as a trap.
        "out_of_bounds" => _ = unsafe { (black_box(3usize << 30) as *const u8).read_volatile() },
        "division_by_zero" => {
            // SAFETY: as above. Rust's own check would panic instead.
            let zero = unsafe { std::num::NonZero::new_unchecked(black_box(0u32)) };
            black_box(black_box(1u32) / zero);
        }
        "memory_hog" => {
            turns.for_each(|_| std::mem::forget(black_box(Vec::<u8>::with_capacity(MEBIBYTE))));
        }
        "tensor_hog" => turns.for_each(|_| _ = floats(MEBIBYTE / 4)),
        "state_hog" => turns.for_each(|turn| {
            Scope::MODEL.per_rank(&format!("slot{turn}"), DType::F32, &[MEBIBYTE / 4]);
        }),
        "handle_hog" => turns.for_each(|_| _ = floats(0)),
        "op_hog" => repeat(repeats, floats(1), |tensor| tensor.assign(1.0)),
        "work_hog" => repeat(repeats, floats(1_000_000), |tensor| tensor.assign(1.0)),
        "send_hog" => repeat(repeats, floats(MEBIBYTE / 4), Tensor::all_reduce),
        "read_hog" => repeat(repeats, floats(MEBIBYTE / 8), |tensor| _ = read([tensor])),
        "empty_reads" => {
            (0..50_000).for_each(|_| _ = floats(0));
            turns.for_each(|_| _ = bindings::gradhook::hook::ops::read(&[]));
        }
        "log_flood" => turns.for_each(|_| log(Level::Debug, &"x".repeat(1000))),
        "control_characters" => {
            const TEXT: &str = "one\x1b[2J\ntwo";
            log(Level::Info, TEXT);
            set_metric(TEXT, 1.0);
            fail(TEXT);
        }
        "bad_handle" => _ = bindings::gradhook::hook::tensors::axis_count(12345),
        "stale_handle" => _ = from_an_earlier_call.map(Tensor::shape),
        "bad_shape" => multiply_misfits(),
        "bad_index" => {
            let index = Tensor::zeros(DType::I64, &[1]);
            index.assign(4);
            floats(4).scatter(index, 1.0);
        }
        "bad_slice" => _ = floats(4).slice(0, 2..5),
        "bad_root" => floats(4).broadcast_from(world_size()),
        "different_collective" => _ = floats(4).all_gather(),
        "different_count" => floats(5).all_reduce(),
        "different_dtype" => Tensor::zeros(DType::I32, &[4]).all_reduce(),
        "model_state" => _ = Scope::MODEL.per_rank("shared_by_buckets", DType::F32, &[]),
        "extra_collective" => usual_collective(),
        _ => {}
    }
}

/// What the other ranks call in place of a `different_` fault.
pub fn usual_collective() {
    Tensor::zeros(DType::F32, &[4]).all_reduce();
}

fn repeat(repeats: u64, tensor: Tensor, call: fn(Tensor)) {
    (0..repeats).for_each(|_| call(tensor));
}

/// It keeps nothing in guest memory, so the stack that runs out is the host's.
#[inline(never)]
fn recurse(depth: u64) -> u64 {
    match depth {
        0 => step(),
        _ => recurse(depth - 1).rotate_left(7).wrapping_add(step()),
    }
}

#[inline(never)]
fn multiply_misfits() {
    Tensor::zeros(DType::F32, &[2, 3]).matmul(Tensor::zeros(DType::F32, &[4, 5])).eval();
}
