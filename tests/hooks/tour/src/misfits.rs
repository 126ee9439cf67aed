use gradhook_sdk::*;

#[inline(never)]
pub fn call(op: &str) {
    let [a, b] = [[2, 3], [4, 5]].map(|shape| Tensor::zeros(DType::F32, &shape));
    let indices = Tensor::zeros(DType::I32, &[4, 5]);
    match op {
        "assign" => a.assign(b),
        "add" => a.assign(a + b),
        "compare" => _ = a.lt(b).eval(),
        "select" => _ = a.select(1, b).cast(DType::U8),
        "matmul" => _ = a.matmul(b).eval(),
        "hadamard" => _ = a.hadamard().eval(),
        "bucketize" => _ = a.bucketize(b).eval(),
        "reduce" => _ = a.sum_along(2).eval(),
        "reshape" => _ = a.reshape(&[4, 5]),
        "slice" => _ = a.slice(1, 2..4),
        "permute" => _ = a.permute(&[0, 0]),
        "broadcast" => _ = a.broadcast_to(&[4, 5]),
        "orthonormalize" => a.orthonormalize(0.0),
        "select_above" => _ = a.select_above(b, 1),
        "top_k" => _ = a.top_k(4),
        "gather" => _ = a.gather(indices),
        "scatter" => b.scatter(indices, a),
        "unpack" => _ = a.cast(DType::U8).unpack(8, 4, DType::U8),
        "upload" => a.upload(&[1.0]),
        "all_to_all" => _ = b.all_to_all(),
        "to_blocks" => _ = a.flatten().to_blocks([2, 2]),
        "fp8_sum" => a.cast(DType::F8E4M3).all_reduce(),
        "fp8_state" => _ = Scope::MODEL.shared("small", DType::F8E5M2, &[2]),
        _ => {}
    }
    fail("the host took it");
}
