//! These run on the stand-in, or with `GRADHOOK_TEST_GPU=1` on as many GPUs as there are.

use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, result};
use half::{bf16, f16};

use super::{Api, NcclTransport};
use crate::message::{Message, Pattern};
use crate::standin::{self, Options};
use crate::{DType, Error, LocalTransport, Operator, Result, Transport, random};

const PATIENT: Duration = Duration::from_secs(120);

/// Enough to connect on a busy machine.
fn short_timeout() -> Duration {
    Duration::from_secs(if standin::is_real_gpu() { 20 } else { 2 })
}

/// The stand-in does one thing at a time, so another test's kernel could use up a short timeout.
fn alone(test: impl FnOnce()) {
    if standin::is_real_gpu() { test() } else { standin::isolated(Options::default(), test) }
}

fn has_gpus(count: usize) -> bool {
    standin::load();
    let has = CudaContext::device_count().unwrap() as usize >= count;
    if !has {
        standin::skip(&format!("the part with {count} ranks needs as many GPUs"));
    }
    has
}

fn on_threads<T: Send>(size: usize, run: impl Fn(LocalTransport) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let ends = LocalTransport::group(size, PATIENT).unwrap();
        let threads: Vec<_> = ends.into_iter().map(|end| scope.spawn(|| run(end))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn on_ranks(size: usize, timeout: Duration, run: impl Fn(&mut Rank) + Sync) {
    if has_gpus(size) {
        on_threads(size, |host| {
            let number = host.rank();
            let transport = NcclTransport::connect(host, number, timeout).unwrap();
            let stream = CudaContext::new(number).unwrap().new_stream().unwrap();
            run(&mut Rank { number, transport, stream, memory: Vec::new() });
        });
    }
}

struct Rank {
    number: usize,
    transport: NcclTransport,
    stream: Arc<CudaStream>,
    /// The last is the last collective's result.
    memory: Vec<CudaSlice<u8>>,
}

impl Rank {
    fn upload(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: the slice owns the memory, which is written before it is read. As in the backend,
        // it is not from the driver's pools, which NCCL's peers can't see.
        let (address, mut memory) = unsafe {
            let address = result::malloc_sync(bytes.len()).unwrap();
            (address, self.stream.upgrade_device_ptr(address, bytes.len()))
        };
        self.stream.memcpy_htod(bytes, &mut memory).unwrap();
        self.memory.push(memory);
        address as usize
    }

    fn enqueue(&mut self, pattern: Pattern, dtype: DType, data: &[u8]) -> Result<()> {
        let (send, send_bytes) = (self.upload(data), data.len());
        let receive_bytes = match pattern {
            Pattern::AllGather => send_bytes * self.transport.world_size(),
            _ => send_bytes,
        };
        let receive = match pattern {
            Pattern::AllGather | Pattern::AllToAll => self.upload(&vec![0; receive_bytes]),
            _ => send,
        };
        let control_bytes = [0; 2];
        let message =
            Message { pattern, dtype, send, send_bytes, receive, receive_bytes, control_bytes };
        // SAFETY: the rank keeps the stream and the memory.
        unsafe {
            self.transport.device_link().unwrap().enqueue(&message, self.stream.cu_stream() as _)
        }
    }

    fn enqueue_any(&mut self) -> Result<()> {
        self.enqueue(Pattern::AllReduce(Operator::Sum), DType::U8, &[1])
    }

    fn wait(&mut self) -> Result<()> {
        let event = self.stream.record_event(None).unwrap();
        // SAFETY: the event is live.
        let mut is_done = || Ok(unsafe { result::event::query(event.cu_event()) }.is_ok());
        self.transport.device_link().unwrap().wait(&mut is_done)
    }

    fn exchange(&mut self, pattern: Pattern, dtype: DType, data: &[u8]) -> Vec<u8> {
        self.enqueue(pattern, dtype, data).and_then(|()| self.wait()).unwrap();
        self.stream.clone_dtoh(self.memory.last().unwrap()).unwrap()
    }
}

fn noise(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| random::bits(seed as u64, at as u64) as u8).collect()
}

#[track_caller]
fn assert_fails<T>(outcome: &Result<T>, expected: &str) {
    let error = outcome.as_ref().err().map(Error::to_string);
    assert!(error.as_ref().is_some_and(|text| text.contains(expected)), "got {error:?}");
}

/// The terms are small whole numbers, so that any order of adding gives the same sum.
fn check_all_reduce<T: bytemuck::Pod>(rank: &mut Rank, dtype: DType, from: fn(i32) -> T) {
    let offset = if dtype == DType::U8 { 0 } else { 15 };
    let term = |rank: usize, at: u64| (random::bits(rank as u64, at) % 31) as i32 - offset;
    let bytes = |element: &dyn Fn(u64) -> i32| {
        bytemuck::cast_slice(&(0..37).map(|at| from(element(at))).collect::<Vec<T>>()).to_vec()
    };
    let (own, size) = (bytes(&|at| term(rank.number, at)), rank.transport.world_size());
    let terms = |at| (0..size).map(move |rank| term(rank, at));
    for (operator, expected) in [
        (Operator::Sum, bytes(&|at| terms(at).sum())),
        (Operator::Max, bytes(&|at| terms(at).max().unwrap())),
    ] {
        let result = rank.exchange(Pattern::AllReduce(operator), dtype, &own);
        assert_eq!(result, expected, "{operator:?} of {dtype} on {size} ranks");
    }
}

#[test]
fn all_reduce_takes_every_dtype_and_operator() {
    for size in [1, 2, 3, 8] {
        on_ranks(size, PATIENT, |rank| {
            check_all_reduce(rank, DType::F32, |value| value as f32);
            let large = vec![1f32 + rank.number as f32; 1 << 20];
            let sum = Pattern::AllReduce(Operator::Sum);
            let sum = rank.exchange(sum, DType::F32, bytemuck::cast_slice(&large));
            let expected = ((size * (size + 1) / 2) as f32).to_ne_bytes();
            assert!(sum.chunks(4).all(|element| element == expected));
            check_all_reduce(rank, DType::F16, |value| f16::from_f32(value as f32));
            check_all_reduce(rank, DType::BF16, |value| bf16::from_f32(value as f32));
            check_all_reduce(rank, DType::I32, |value| value);
            check_all_reduce(rank, DType::I64, |value| i64::from(value) << 30);
            check_all_reduce(rank, DType::I8, |value| value as i8);
            check_all_reduce(rank, DType::U8, |value| value as u8);
        });
    }
}

#[test]
fn the_other_collectives_move_bytes_to_their_places() {
    for size in [1, 2, 3, 8] {
        on_ranks(size, PATIENT, |rank| {
            let own = rank.number;
            let each =
                |part: &dyn Fn(usize) -> Vec<u8>| (0..size).flat_map(part).collect::<Vec<_>>();
            // NCCL changes its protocol with the size.
            for len in [4, 4100, (4 << 20) / size / 4 * 4] {
                let gathered = rank.exchange(Pattern::AllGather, DType::F32, &noise(own, len));
                assert_eq!(gathered, each(&|peer| noise(peer, len)));

                let sent = each(&|peer| noise(own * size + peer, len));
                let received = rank.exchange(Pattern::AllToAll, DType::F16, &sent);
                assert_eq!(received, each(&|peer| noise(peer * size + own, len)));

                let root = size - 1;
                let copy = rank.exchange(Pattern::Broadcast { root }, DType::I32, &noise(own, len));
                assert_eq!(copy, noise(root, len));
            }
            let mut numbers = vec![0; size];
            rank.transport.all_gather(&[own as u8], &mut numbers).unwrap();
            assert_eq!(numbers, each(&|peer| vec![peer as u8]));
        });
    }
}

#[test]
fn a_peer_that_never_arrives_times_out_on_the_others_and_then_fails_too() {
    alone(|| {
        let (timeout, given_up) = (short_timeout(), Barrier::new(2));
        on_ranks(2, timeout, |rank| {
            if rank.number == 1 {
                given_up.wait();
                assert_fails(&rank.enqueue_any().and_then(|()| rank.wait()), "NCCL");
                return;
            }
            let started = Instant::now();
            let outcome = rank.enqueue_any().and_then(|()| rank.wait());
            given_up.wait();
            assert!(started.elapsed() >= timeout);
            assert_fails(&outcome, &format!("NCCL timed out after {timeout:?}"));
            assert_eq!(rank.enqueue_any(), outcome);
            assert_eq!(rank.wait(), outcome);
            assert_eq!(rank.transport.broadcast(&mut [0], 0), outcome);
        });
    });
}

#[test]
fn a_thread_that_is_blocked_in_the_driver_gets_out_at_the_timeout() {
    alone(|| {
        let given_up = Barrier::new(3);
        on_ranks(3, short_timeout(), |rank| {
            // Real NCCL makes its connections in the first collective, which can't return before.
            rank.exchange(Pattern::AllReduce(Operator::Sum), DType::U8, &[1]);
            let outcome = (rank.number != 1).then(|| {
                rank.enqueue_any().unwrap();
                rank.stream.synchronize().unwrap();
                rank.transport.broadcast(&mut [0], 0)
            });
            given_up.wait();
            outcome.iter().for_each(|outcome| assert_fails(outcome, "NCCL"));
        });
    });
}

#[test]
fn a_peer_that_has_left_aborts_what_is_enqueued_at_once() {
    let started = Instant::now();
    on_ranks(2, PATIENT, |rank| {
        rank.exchange(Pattern::AllReduce(Operator::Sum), DType::U8, &[1]);
        if rank.number == 0 {
            rank.enqueue_any().unwrap();
            assert!(matches!(rank.transport.broadcast(&mut [0], 0), Err(Error::Transport(_))));
            rank.stream.synchronize().unwrap();
        }
    });
    assert!(started.elapsed() < PATIENT / 2);
}

#[test]
fn an_abort_or_a_destroy_that_blocks_holds_nobody_up() {
    standin::isolated(Options::default(), || {
        standin::load();
        // SAFETY: this is the stand-in, which is loaded already, and the control takes nothing.
        unsafe {
            let nccl = libloading::Library::new("libnccl.so.2").unwrap();
            nccl.get::<extern "C" fn()>(b"standin_block_endings").unwrap()();
        }
        let (started, given_up) = (Instant::now(), Barrier::new(2));
        on_ranks(2, short_timeout(), |rank| {
            let outcome = (rank.number == 0).then(|| rank.enqueue_any().and_then(|()| rank.wait()));
            given_up.wait();
            outcome.iter().for_each(|outcome| assert_fails(outcome, "NCCL timed out"));
        });
        on_ranks(2, short_timeout(), |_| {});
        assert!(started.elapsed() < PATIENT / 2);
    });
}

#[test]
fn idle_time_does_not_count_against_the_next_collective() {
    alone(|| {
        on_ranks(2, short_timeout(), |rank| {
            for pause in [Duration::ZERO, short_timeout() + Duration::from_millis(200)] {
                std::thread::sleep(pause + Duration::from_millis(150) * rank.number as u32);
                assert_eq!(rank.exchange(Pattern::AllReduce(Operator::Sum), DType::U8, &[1]), [2]);
            }
        });
    });
}

#[test]
fn enqueueing_never_waits_for_the_device() {
    standin::isolated(Options::default(), || {
        on_ranks(2, PATIENT, |rank| {
            let before = standin::counters(rank.number);
            (0..10).for_each(|_| rank.enqueue_any().unwrap());
            let used = standin::counters(rank.number) - before;
            assert_eq!((used.collectives, used.syncs, used.device_syncs), (10, 0, 0));
        });
    });
}

#[test]
fn neither_watching_nor_closing_invalidates_a_trainers_capture() {
    standin::isolated(Options::default(), || {
        standin::while_capturing(|| {
            let host = LocalTransport::group(1, PATIENT).unwrap().remove(0);
            let transport = NcclTransport::connect(host, 0, PATIENT).unwrap();
            let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
            let mut rank = Rank { number: 0, transport, stream, memory: Vec::new() };
            let before = standin::counters(0).queries;
            rank.enqueue_any().unwrap();
            while standin::counters(0).queries == before {
                std::thread::sleep(Duration::from_millis(10));
            }
        });
    });
}

#[test]
fn an_error_of_nccl_or_of_the_gpu_becomes_ours() {
    standin::isolated(Options::default(), || {
        type Fault = fn(usize);
        let faults: [(Fault, &str); 2] = [
            (standin::break_link, "while running a collective: remote process exited"),
            (standin::break_device, "the GPU failed to finish its work: unspecified launch"),
        ];
        for (fault, expected) in faults {
            let given_up = Barrier::new(2);
            on_ranks(2, PATIENT, |rank| {
                let outcome = (rank.number == 0).then(|| {
                    rank.enqueue_any().unwrap();
                    fault(0);
                    rank.transport.device_link().unwrap().wait(&mut || Ok(false))
                });
                given_up.wait();
                outcome.iter().for_each(|outcome| assert_fails(outcome, expected));
            });
        }
    });
}

#[test]
fn a_rank_without_a_gpu_of_its_own_fails_all_ranks_alike() {
    for (gpus, expected) in
        [([0, 99], "on rank 1: there is no GPU 99"), ([0, 0], "a GPU of its own")]
    {
        standin::load();
        let outcomes = on_threads(2, |host| {
            let gpu = gpus[host.rank()];
            NcclTransport::connect(host, gpu, PATIENT).map(drop)
        });
        assert_fails(&outcomes[0], expected);
        assert_eq!(outcomes[0], outcomes[1]);
    }
}

#[test]
fn a_peer_that_dies_while_connecting_times_out() {
    alone(|| {
        if has_gpus(2) {
            let outcomes = on_threads(2, |mut host| match host.rank() {
                0 => NcclTransport::connect(host, 0, short_timeout()).map(drop),
                _ => {
                    crate::comm::share(&mut host, Ok(Vec::<u8>::new()))??;
                    crate::comm::share(&mut host, Ok(()))?.map(drop)
                }
            });
            assert_fails(&outcomes[0], "while connecting, so a peer is dead or absent");
            assert_eq!(outcomes[0], outcomes[1]);
        }
    });
}

#[test]
fn a_missing_or_foreign_library_says_how_to_install_nccl() {
    for name in ["libnccl.so.0.absent", "libc.so.6"] {
        assert_fails(&Api::load(name), "install NCCL 2.26 or later");
    }
}
