//! Every invalid call gives an error that says what is wrong.

use crate::conformance::harness::once;
use crate::limits::{Limits, Meter, Scale};
use crate::message::Pattern;
use crate::plan::{Binary, Distribution, Formula, Recorder, Reduction, TableUse, Token, View};
use crate::{DType, Error, Operator, Result};

use DType::{F16, F32, I32, I64, U8};

const HUGE: usize = usize::MAX;

/// A recorder with the default limits. Nothing runs, so it needs no memory.
fn recorder() -> Recorder {
    Recorder::new(Meter::new(&Limits::default(), Scale::default()))
}

fn load(view: &View) -> Formula {
    vec![Token::Tensor(view.clone())]
}

fn apply(arguments: &[&View], token: Token) -> Formula {
    arguments.iter().flat_map(|view| load(view)).chain([token]).collect()
}

/// A view of any shape that takes no memory.
fn ghost(recorder: &mut Recorder, dtype: DType, shape: &[usize]) -> View {
    recorder.scratch(dtype, &[]).unwrap().broadcast(shape).unwrap()
}

#[track_caller]
fn rejects<T>(outcome: Result<T>, expected: &str) {
    match outcome.map(drop) {
        Err(Error::Hook(message)) if message.contains(expected) => {}
        other => panic!("expected an error with `{expected}`, and got {other:?}"),
    }
}

/// Binds a recorder, and scratch tensors in it.
macro_rules! given {
    ($recorder:ident; $($name:ident: $dtype:ident $shape:expr),*) => {
        let mut $recorder = recorder();
        $(let $name = $recorder.scratch($dtype, &$shape).unwrap();)*
    };
}

#[test]
fn bad_shapes_and_views() {
    given!(r; x: F32[2, 3]);
    rejects(r.scratch(F32, &[1; 17]), "17 axes are more than the 16 allowed");
    for shape in [[HUGE, 1], [1 << 32, 1 << 32], [0, HUGE]] {
        rejects(r.scratch(F32, &shape), "too many elements");
        rejects(x.reshape(&shape), "too many elements");
        rejects(x.broadcast(&shape), "too many elements");
    }
    rejects(x.slice(2, 0, 1, 1), "has no axis 2");
    rejects(x.slice(0, 0, 1, 0), "step must be at least 1");
    for (start, count, step) in [(3, 1, 1), (4, 0, 1), (1, 2, 2), (HUGE, 2, 1), (0, HUGE, HUGE)] {
        rejects(x.slice(1, start, count, step), "is outside axis 1 of the shape [2, 3]");
    }
    rejects(x.reshape(&[5]), "[2, 3] can't become [5]");
    rejects(x.permute(&[1, 0]).unwrap().reshape(&[6]), "copy it first");
    for axes in [&[0][..], &[0, 0], &[0, HUGE], &[0, 1, 2]] {
        rejects(x.permute(axes), "is not an order of the axes");
    }
    for shape in [&[3][..], &[2, 1], &[4, 3]] {
        rejects(x.broadcast(shape), "doesn't broadcast to");
    }
}

#[test]
fn bad_formulas() {
    given!(r; x: F32[2, 3], row: F32[2], empty: F32[0, 3], batch: F32[2, 3, 3], other: F32[3, 3, 3]);
    let add = || Token::Binary(Binary::Add);
    rejects(r.evaluate(Vec::new()), "lacks an argument");
    for token in [add(), Token::Select, Token::Matmul, Token::Table(TableUse::LookUp)] {
        rejects(r.evaluate(apply(&[&x], token)), "lacks an argument");
    }
    for shape in [&[][..], &[0], &[4, 3], &[8192]] {
        let rows = r.scratch(F32, shape).unwrap();
        rejects(r.evaluate(apply(&[&rows], Token::Hadamard)), "a power of two up to 4096");
    }
    for shape in [&[][..], &[0], &[1, 3], &[257]] {
        let (table, search) = (r.scratch(F32, shape).unwrap(), Token::Table(TableUse::Search));
        rejects(r.evaluate(apply(&[&x, &table], search)), "a vector of 1 to 256 entries");
    }
    rejects(r.evaluate([load(&x), load(&x)].concat()), "leaves 1 values unused");
    rejects(r.evaluate(vec![Token::Constant(0.0); 129]), "has over 128 terms");
    rejects(r.evaluate(apply(&[&x, &row], add())), "[2, 3] and [2] don't broadcast");
    rejects(r.assign(row.clone(), load(&x)), "[2, 3] doesn't fit a target of shape [2]");
    for axis in [2, HUGE] {
        rejects(r.evaluate(apply(&[&x], Token::Reduce(Reduction::Sum, Some(axis)))), "has no axis");
    }
    for token in [Token::Reduce(Reduction::Min, None), Token::Reduce(Reduction::Max, Some(0))] {
        rejects(r.evaluate(apply(&[&empty], token)), "has no min or max");
    }
    for factors in [[&x, &x], [&row, &x], [&batch, &other]] {
        rejects(r.evaluate(apply(&factors, Token::Matmul)), "matmul can't multiply");
    }
    let [tall, wide] = [[1 << 40, 1], [1, 1 << 40]].map(|shape| ghost(&mut r, F32, &shape));
    for token in [add(), Token::Matmul] {
        rejects(r.evaluate(apply(&[&tall, &wide], token)), "too many elements");
    }
}

#[test]
fn read_only_targets() {
    given!(r; indices: I32[2]);
    let targets = [
        (r.gradient(64, F16, &[2], false).input, "a gradient's input is read-only"),
        (ghost(&mut r, F32, &[2]), "a broadcast view is read-only"),
    ];
    for (target, message) in targets {
        let (view, one) = (|| target.clone(), || vec![Token::Constant(1.0)]);
        rejects(r.assign(view(), one()), message);
        rejects(r.upload(view(), vec![0.0; 2]), message);
        rejects(r.random(view(), Distribution::Integers { low: 0, count: 1 }, 0), message);
        rejects(r.orthonormalize(view().reshape(&[2, 1]).unwrap(), 0.0), message);
        rejects(r.scatter(view(), indices.clone(), one(), true), message);
        rejects(r.gather(view(), indices.clone(), indices.clone()), message);
        rejects(r.collective(Pattern::AllReduce(Operator::Sum), view(), view(), 2), message);
    }
    rejects(r.upload(r.loss_scale(), vec![2.0]), "the loss scale is read-only");
}

#[test]
fn bad_orthonormalization() {
    given!(r; tall: F32[3, 2], wide: F32[2, 3], vector: F32[3], integers: I32[3, 2]);
    rejects(r.orthonormalize(wide, 0.0), "no more columns than rows");
    rejects(r.orthonormalize(vector, 0.0), "it needs matrices");
    rejects(r.orthonormalize(integers, 0.0), "it needs f32, f16 or bf16, and got i32");
    for epsilon in [-1.0, f64::NAN] {
        rejects(r.orthonormalize(tall.clone(), epsilon), "epsilon must not be negative");
    }
}

#[test]
fn bad_selection() {
    given!(r; x: F32[2, 5], y: F32[2, 3], i: I32[2, 3], count: I32[2, 1], flat: I32[3], scalar: I32[], empty: F32[2, 0]);
    let one = || vec![Token::Constant(1.0)];
    let mut compact = |indices: &View, count: &View, source, threshold| {
        r.compact(indices.clone(), count.clone(), source, threshold)
    };
    rejects(compact(&flat, &count, load(&x), one()), "differ only in it");
    rejects(compact(&scalar, &scalar, one(), one()), "must have a last axis");
    rejects(compact(&i, &i, load(&x), one()), "the count's last axis must be 1");
    rejects(compact(&y, &count, load(&x), one()), "must be i32 or i64, not f32");
    rejects(compact(&i, &count, load(&x), load(&x)), "doesn't broadcast to [2, 1]");
    rejects(compact(&i, &i.slice(1, 0, 1, 1).unwrap(), load(&x), one()), "two results overlap");

    rejects(r.top_k(x.clone(), i.clone(), load(&x)), "[2, 5], and the indices [2, 3]");
    rejects(r.top_k(y.clone(), i.clone(), load(&count)), "can't take 3 elements from rows of 1");
    rejects(r.top_k(i.clone(), i.clone(), load(&x)), "two results overlap");
    let long = ghost(&mut r, F32, &[2, 1 << 31]);
    rejects(r.top_k(y.clone(), i.clone(), load(&long)), "need i64 indices");

    rejects(r.gather(x.clone(), x.clone(), i.clone()), "[2, 5], and the indices [2, 3]");
    rejects(r.gather(y.clone(), flat.clone(), i.clone()), "differ only in it");
    rejects(r.gather(y.clone(), x.clone(), y.clone()), "must be i32 or i64");
    rejects(r.scatter(x.clone(), flat, one(), false), "differ only in it");
    rejects(r.scatter(x.clone(), y, one(), false), "must be i32 or i64");
    rejects(r.scatter(x.clone(), i.clone(), load(&x), false), "doesn't broadcast to [2, 3]");
    rejects(r.scatter(empty, i, one(), false), "can't scatter into an empty tensor");
}

#[test]
fn bad_bits_and_uploads() {
    given!(r; fields: F32[9], bytes: U8[2], words: I32[2]);
    let cases = [
        (&bytes, 0, "1 to 16 bits, not 0"),
        (&bytes, 17, "1 to 16 bits, not 17"),
        (&bytes, u32::MAX, "1 to 16 bits"),
        (&words, 1, "must be u8, not i32"),
        (&bytes, 2, "rows of 9 2-bit fields take 3 bytes, not 2"),
    ];
    for (packed, bits, message) in cases {
        rejects(r.pack(packed.clone(), load(&fields), bits), message);
        rejects(r.unpack(fields.clone(), packed.clone(), bits), message);
    }
    rejects(r.upload(fields, vec![0.0; 8]), "8 values don't fill the shape [9]");
}

#[test]
fn bad_collectives() {
    given!(r; x: F32[3], pair: F32[2, 3], halves: F16[2, 3]);
    let mut call = |pattern, target: &View, source: &View| {
        r.collective(pattern, target.clone(), source.clone(), 2)
    };
    rejects(call(Pattern::AllGather, &x, &x), "must have the shape [2, 3], not [3]");
    rejects(call(Pattern::AllGather, &halves, &x), "the source is f32, and the target f16");
    rejects(call(Pattern::AllToAll, &x, &x), "an entry for each of 2 ranks");
    rejects(call(Pattern::AllToAll, &x, &pair), "must have the shape [2, 3], not [3]");
    rejects(call(Pattern::Broadcast { root: 2 }, &x, &x), "there is no rank 2 among 2");
}

#[test]
fn huge_ops_pass_a_limit_before_they_run() {
    type Attempt = fn(&mut Recorder, View) -> Result<()>;
    let attempts: [(Attempt, &str); 6] = [
        (|r, huge| r.scratch(F32, &huge.shape()).map(drop), "tensor_bytes"),
        (|r, huge| r.evaluate(load(&huge)).map(drop), "tensor_bytes"),
        (|r, huge| r.prepare_read(&huge), "read_bytes_per_bucket"),
        (
            |r, huge| r.evaluate(apply(&[&huge], Token::Reduce(Reduction::Sum, None))).map(drop),
            "work_per_bucket",
        ),
        (
            |r, huge| {
                let target = r.scratch(I64, &[1])?;
                r.scatter(target, huge, vec![Token::Constant(1.0)], true)
            },
            "work_per_bucket",
        ),
        (
            |r, huge| r.collective(Pattern::AllGather, huge.reshape(&[1, 1 << 48])?, huge, 1),
            "sent_bytes_per_bucket",
        ),
    ];
    for (attempt, limit) in attempts {
        let mut r = recorder();
        let huge = ghost(&mut r, I64, &[1 << 48]);
        rejects(attempt(&mut r, huge), limit);
    }
}

/// Backends expand a broadcast factor in working space, where running out would abort.
#[test]
fn a_product_of_huge_broadcast_factors_passes_the_limit_on_memory() {
    let mut r = recorder();
    let [a, b] = [[1, 1 << 27], [1 << 27, 1]].map(|shape| ghost(&mut r, F32, &shape));
    rejects(r.evaluate(apply(&[&a, &b], Token::Matmul)), "tensor_bytes");
}

#[test]
fn scratch_that_no_device_can_hold_fails_before_anything_runs() {
    once(|twin, _| {
        let scratch = twin.rig.recorder.scratch(I64, &[1 << 48]).unwrap();
        twin.rig.recorder.assign(scratch, vec![Token::Constant(1.0)]).unwrap();
        assert!(matches!(twin.rig.run(true), Err(Error::OutOfMemory(_))));
    });
}
