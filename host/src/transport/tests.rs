use std::time::{Duration, Instant};

use half::{bf16, f16};

use super::{LocalTransport, Operator, Transport};
use crate::{DType, Error, Result, random};

pub(super) const PATIENT: Duration = Duration::from_secs(120);
const WORLD_SIZES: [usize; 4] = [1, 2, 3, 64];

pub(super) fn on_ranks<T: Send>(
    size: usize,
    timeout: Duration,
    run: impl Fn(LocalTransport) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let ends = LocalTransport::group(size, timeout).unwrap();
        let threads: Vec<_> = ends.into_iter().map(|end| scope.spawn(|| run(end))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The last is large enough in any dtype for each rank to do its own share of the work.
fn counts(size: usize) -> [usize; 4] {
    [0, 1, 37, 300_000 / size + 1]
}

pub(super) fn noise(rank: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| random::bits(rank as u64, at as u64) as u8).collect()
}

#[track_caller]
fn assert_fails(outcome: &Result<()>, expected: &str) {
    let is_expected = matches!(outcome, Err(Error::Transport(text)) if text.contains(expected));
    assert!(is_expected, "expected an error with `{expected}`, and got {outcome:?}");
}

/// `sum` and `max` say what the ranks' elements, in rank order, should combine to.
fn check_all_reduce<T: bytemuck::Pod + Sync>(
    dtype: DType,
    element: fn(u64) -> T,
    sum: impl Fn(&[T]) -> T,
    max: impl Fn(&[T]) -> T,
) {
    for size in WORLD_SIZES {
        let longest = counts(size)[3];
        let data: Vec<Vec<T>> = (0..size as u64)
            .map(|rank| (0..longest as u64).map(|at| element(random::bits(rank, at))).collect())
            .collect();
        let (mut sums, mut maxima) = (Vec::new(), Vec::new());
        for at in 0..longest {
            let terms: Vec<T> = data.iter().map(|data| data[at]).collect();
            sums.push(sum(&terms));
            maxima.push(max(&terms));
        }
        on_ranks(size, PATIENT, |mut end| {
            for (operator, expected) in [(Operator::Sum, &sums), (Operator::Max, &maxima)] {
                for count in counts(size) {
                    let mut own = data[end.rank()][..count].to_vec();
                    let own: &mut [u8] = bytemuck::cast_slice_mut(&mut own);
                    end.all_reduce(own, dtype, operator).unwrap();
                    let is_right = own == bytemuck::cast_slice::<T, u8>(&expected[..count]);
                    assert!(is_right, "{operator:?} of {count} {dtype} on {size} ranks");
                }
            }
        });
    }
}

#[test]
fn floats_are_combined_in_f32_in_rank_order() {
    macro_rules! check {
        ($($dtype:ident $type:ty: $narrow:expr),*) => {$(
            let fold = |combine: fn(f32, f32) -> f32| move |terms: &[$type]| {
                $narrow(terms.iter().map(|&term| f32::from(term)).reduce(combine).unwrap())
            };
            let element = |bits| $narrow((random::unit(bits) - 0.5) * 100.0);
            check_all_reduce(DType::$dtype, element, fold(|a, b| a + b), fold(f32::max));
        )*};
    }
    check!(F32 f32: std::convert::identity, F16 f16: f16::from_f32, BF16 bf16: bf16::from_f32);
}

#[test]
fn integer_sums_wrap() {
    macro_rules! check {
        ($($dtype:ident $type:ty),*) => {$(
            check_all_reduce(
                DType::$dtype,
                |bits| bits as $type,
                |terms| terms.iter().map(|&term| i128::from(term)).sum::<i128>() as $type,
                |terms| *terms.iter().max().unwrap(),
            );
        )*};
    }
    check!(I32 i32, I64 i64, I8 i8, U8 u8);
}

#[test]
fn max_keeps_a_nan_from_any_rank() {
    on_ranks(3, PATIENT, |mut end| {
        let mut data = [1f32; 3];
        data[end.rank()] = f32::NAN;
        end.all_reduce(bytemuck::cast_slice_mut(&mut data), DType::F32, Operator::Max).unwrap();
        assert!(data.iter().all(|value| value.is_nan()));
    });
}

#[test]
fn all_gather_lists_ranks_in_order() {
    for size in WORLD_SIZES {
        for len in counts(size) {
            let expected: Vec<u8> = (0..size).flat_map(|rank| noise(rank, len)).collect();
            on_ranks(size, PATIENT, |mut end| {
                let mut received = vec![0; size * len];
                end.all_gather(&noise(end.rank(), len), &mut received).unwrap();
                assert!(received == expected, "{len} bytes on {size} ranks");
            });
        }
    }
}

#[test]
fn all_to_all_transposes_parts() {
    for size in WORLD_SIZES {
        on_ranks(size, PATIENT, |mut end| {
            for len in counts(size * size) {
                let (own, part) = (end.rank(), |from: usize, to| noise(from * size + to, len));
                let sent: Vec<u8> = (0..size).flat_map(|peer| part(own, peer)).collect();
                let mut received = vec![0; sent.len()];
                end.all_to_all(&sent, &mut received).unwrap();
                let expected = (0..size).flat_map(|peer| part(peer, own));
                assert!(received.into_iter().eq(expected), "{len} bytes on {size} ranks");
            }
        });
    }
}

#[test]
fn broadcast_copies_from_any_root() {
    for size in WORLD_SIZES {
        on_ranks(size, PATIENT, |mut end| {
            for root in [0, size / 2, size - 1] {
                for len in counts(size) {
                    let mut data = noise(end.rank(), len);
                    end.broadcast(&mut data, root).unwrap();
                    assert!(data == noise(root, len), "{len} bytes from {root} of {size}");
                }
            }
        });
    }
}

#[test]
fn a_fast_rank_does_not_mix_up_consecutive_collectives() {
    on_ranks(4, PATIENT, |mut end| {
        for turn in 0..500 {
            let mut data = vec![turn + end.rank() as i32; if turn % 3 == 0 { 20_000 } else { 2 }];
            end.all_reduce(bytemuck::cast_slice_mut(&mut data), DType::I32, Operator::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == 4 * turn + 6));
        }
    });
}

#[test]
fn a_dropped_peer_fails_the_others_at_once_but_not_its_last_collective() {
    let started = Instant::now();
    on_ranks(3, PATIENT, |mut end| {
        end.broadcast(&mut [0], 0).unwrap();
        if end.rank() != 1 {
            assert_fails(&end.broadcast(&mut [0], 0), "rank 1 left the group");
        }
    });
    assert!(started.elapsed() < PATIENT / 2);
}

#[test]
fn an_absent_peer_times_out_and_gets_the_same_error_when_it_comes() {
    let timeout = Duration::from_millis(50);
    let mut ends = LocalTransport::group(2, timeout).unwrap();
    let started = Instant::now();
    let outcome = ends[0].broadcast(&mut [1], 0);
    assert!(started.elapsed() >= timeout);
    assert_fails(&outcome, "rank 1 did not join a collective within 50ms");
    let mut late = [0];
    assert_eq!(ends[1].broadcast(&mut late, 0), outcome);
    assert_eq!(late, [0]);
}

#[test]
fn mismatched_calls_give_every_rank_the_same_lasting_error() {
    type Call = fn(&mut LocalTransport, &mut [u8]) -> Result<()>;
    let sum: Call = |end, data| end.all_reduce(data, DType::U8, Operator::Sum);
    let pairs: [[Call; 2]; 5] = [
        [sum, |end, data| end.all_reduce(data, DType::U8, Operator::Max)],
        [sum, |end, data| end.all_reduce(data, DType::I8, Operator::Sum)],
        [sum, |end, data| end.all_reduce(&mut data[..1], DType::U8, Operator::Sum)],
        [sum, |end, data| end.all_gather(&[0], data)],
        [|end, data| end.broadcast(data, 0), |end, data| end.broadcast(data, 1)],
    ];
    for calls in pairs {
        let outcomes = on_ranks(3, PATIENT, |mut end| {
            let (call, mut data) = (calls[end.rank() / 2], [7; 3]);
            let outcome = call(&mut end, &mut data);
            assert_eq!((data, &sum(&mut end, &mut data)), ([7; 3], &outcome));
            outcome
        });
        assert_fails(&outcomes[0], "and rank 2 called");
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
    }
}

#[test]
fn bad_arguments_are_refused_without_waiting() {
    let mut ends = LocalTransport::group(2, PATIENT).unwrap();
    let mut words = [0f32; 2];
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
    let outcomes = [
        LocalTransport::group(0, PATIENT).map(drop),
        LocalTransport::group(65, PATIENT).map(drop),
        ends[0].all_reduce(&mut bytes[1..5], DType::F32, Operator::Sum),
        ends[0].all_reduce(&mut bytes[..3], DType::F32, Operator::Sum),
        ends[0].all_gather(&[0; 3], bytes),
        ends[0].all_to_all(&[0; 3], &mut bytes[..3]),
        ends[0].all_to_all(&[0; 2], bytes),
        ends[0].broadcast(bytes, 2),
    ];
    for outcome in outcomes {
        assert!(matches!(outcome, Err(Error::Usage(_))), "{outcome:?}");
    }
}
