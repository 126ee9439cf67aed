use std::time::Duration;

use super::*;
use crate::message::Message;
use crate::transport::LocalTransport;
use crate::transport::tests::{PATIENT, noise, on_ranks};

const DTYPES: [DType; 7] =
    [DType::F32, DType::F16, DType::BF16, DType::I32, DType::I64, DType::I8, DType::U8];

/// Notes each call and the bytes that it sends, and moves no data.
#[derive(Default)]
struct Spy {
    ranks: usize,
    calls: Vec<(&'static str, usize)>,
}

impl Spy {
    fn note(&mut self, call: &'static str, send: &[u8]) -> Result<()> {
        self.calls.push((call, send.len()));
        Ok(())
    }
}

impl Transport for Spy {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        self.ranks
    }

    fn all_reduce(&mut self, data: &mut [u8], _: DType, _: Operator) -> Result<()> {
        self.note("all_reduce", data)
    }

    fn all_gather(&mut self, send: &[u8], _: &mut [u8]) -> Result<()> {
        self.note("all_gather", send)
    }

    fn all_to_all(&mut self, send: &[u8], _: &mut [u8]) -> Result<()> {
        self.note("all_to_all", send)
    }

    fn broadcast(&mut self, data: &mut [u8], _: usize) -> Result<()> {
        self.note("broadcast", data)
    }

    fn device_link(&mut self) -> Option<&mut dyn DeviceLink> {
        Some(self)
    }
}

impl DeviceLink for Spy {
    unsafe fn enqueue(&mut self, _: &Message, _: usize) -> Result<()> {
        self.note("enqueue", &[])
    }

    fn wait(&mut self, _: &mut dyn FnMut() -> Result<bool>) -> Result<()> {
        self.note("wait", &[])
    }
}

fn spy(ranks: usize) -> Direct<Spy> {
    Direct::new(Spy { ranks, ..Spy::default() })
}

type Call = fn(&mut dyn Transport, usize) -> Result<()>;

const SUM: Call = |end, bytes| end.all_reduce(&mut vec![0; bytes], DType::U8, Operator::Sum);
const GATHER: Call =
    |end, bytes| end.all_gather(&vec![0; bytes], &mut vec![0; bytes * end.world_size()]);
const BROADCAST: Call = |end, bytes| end.broadcast(&mut vec![0; bytes], 0);

fn inner_calls(call: Call, ranks: usize, bytes: usize) -> Vec<(&'static str, usize)> {
    let mut end = spy(ranks);
    call(&mut end, bytes).unwrap();
    end.inner.calls
}

/// Floats are finite and of like size, so that the order of a sum shows in its bits.
fn elements(rank: usize, bytes: usize, dtype: DType) -> AlignedBytes {
    let mut buffer = AlignedBytes::default();
    buffer.first(bytes).copy_from_slice(&noise(rank, bytes));
    if matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
        let highest = buffer.first(bytes).iter_mut().skip(dtype.size() - 1).step_by(dtype.size());
        highest.for_each(|byte| *byte = *byte & 0x83 | 0x40);
    }
    buffer
}

fn check_all_reduce(end: &mut Direct<LocalTransport>, count: usize, dtype: DType) {
    let (bytes, ranks) = (count * dtype.size(), end.world_size());
    let own = elements(end.rank(), bytes, dtype);
    for operator in [Operator::Sum, Operator::Max] {
        let (mut found, mut expected) = (AlignedBytes(own.0.clone()), AlignedBytes(own.0.clone()));
        end.all_reduce(found.first(bytes), dtype, operator).unwrap();
        end.inner.all_reduce(expected.first(bytes), dtype, operator).unwrap();
        assert!(found.0 == expected.0, "{operator:?} of {count} {dtype} on {ranks} ranks");
    }
}

#[test]
fn all_reduce_gives_the_bits_of_a_sum_in_rank_order() {
    for ranks in 1..=9 {
        on_ranks(ranks, PATIENT, |end| {
            let mut end = Direct::new(end);
            for dtype in DTYPES {
                let most = ONE_EXCHANGE_BYTES / ranks / dtype.size();
                let divides = (most + 1).next_multiple_of(ranks);
                for count in [0, 1, 37, most, most + 1, divides, divides + 1, 5] {
                    check_all_reduce(&mut end, count, dtype);
                }
            }
        });
    }
}

#[test]
fn all_reduce_is_right_where_the_inner_transport_takes_over() {
    on_ranks(3, PATIENT, |end| {
        let mut end = Direct::new(end);
        for count in [TWO_EXCHANGES_BYTES / 4, TWO_EXCHANGES_BYTES / 4 + 1] {
            check_all_reduce(&mut end, count, DType::F32);
        }
    });
}

#[test]
fn all_gather_lists_ranks_in_order() {
    let small = (1..=9).flat_map(|ranks| [0, 1, 37, 40_001].map(|bytes| (ranks, bytes)));
    for (ranks, bytes) in small.chain([(3, GATHERED_BYTES / 3), (3, GATHERED_BYTES / 3 + 1)]) {
        let parts: Vec<_> = (0..ranks).map(|rank| noise(rank, bytes)).collect();
        let expected = parts.concat();
        on_ranks(ranks, PATIENT, |end| {
            let (own, mut found) = (&parts[end.rank()], vec![0; ranks * bytes]);
            Direct::new(end).all_gather(own, &mut found).unwrap();
            assert!(found == expected, "{bytes} bytes on {ranks} ranks");
        });
    }
}

#[test]
fn broadcast_copies_from_any_root() {
    for ranks in 1..=9 {
        on_ranks(ranks, PATIENT, |end| {
            let (mut end, most) = (Direct::new(end), ONE_EXCHANGE_BYTES / ranks);
            for root in [0, ranks / 2, ranks - 1] {
                for bytes in [0, 1, 37, most, most + 1] {
                    let mut data = noise(end.rank(), bytes);
                    end.broadcast(&mut data, root).unwrap();
                    assert!(data == noise(root, bytes), "{bytes} bytes from {root} of {ranks}");
                }
            }
        });
    }
}

#[test]
fn size_decides_how_many_exchanges_there_are() {
    for ranks in [2, 3, 8, MAX_RANKS] {
        let one = |bytes: usize| vec![("all_to_all", bytes * ranks)];
        let two = |bytes: usize| vec![("all_to_all", bytes.next_multiple_of(ranks)); 2];
        let (small, medium) = (ONE_EXCHANGE_BYTES / ranks, TWO_EXCHANGES_BYTES);
        let gathered = GATHERED_BYTES / ranks;
        for (call, bytes, expected) in [
            (SUM, 1, one(1)),
            (SUM, small, one(small)),
            (SUM, small + 1, two(small + 1)),
            (SUM, medium, two(medium)),
            (SUM, medium + 1, vec![("all_reduce", medium + 1)]),
            (GATHER, gathered, one(gathered)),
            (GATHER, gathered + 1, vec![("all_gather", gathered + 1)]),
            (BROADCAST, small, one(small)),
            (BROADCAST, small + 1, vec![("broadcast", small + 1)]),
        ] {
            assert_eq!(inner_calls(call, ranks, bytes), expected, "{bytes} bytes, {ranks} ranks");
        }
    }
}

#[test]
fn one_rank_many_ranks_and_empty_messages_go_to_the_inner_transport() {
    for (ranks, bytes) in [(1, 8), (MAX_RANKS + 1, 8), (4, 0)] {
        for (call, name) in [(SUM, "all_reduce"), (GATHER, "all_gather"), (BROADCAST, "broadcast")]
        {
            assert_eq!(inner_calls(call, ranks, bytes), [(name, bytes)]);
        }
    }
}

#[test]
fn all_to_all_and_the_device_link_pass_through() {
    let mut end = spy(2);
    end.all_to_all(&[0; 6], &mut [0; 6]).unwrap();
    end.device_link().unwrap().wait(&mut || Ok(true)).unwrap();
    assert_eq!(end.inner.calls, [("all_to_all", 6), ("wait", 0)]);
}

#[test]
fn a_repeated_step_keeps_its_buffers() {
    let mut end = spy(3);
    let mut step = || {
        [(SUM, 9), (SUM, ONE_EXCHANGE_BYTES), (GATHER, 500_000), (BROADCAST, 5)].map(
            |(call, bytes)| {
                call(&mut end, bytes).unwrap();
                let Direct { send, receive, addresses, .. } = &end;
                [&send.0, &receive.0].map(|words| (words.as_ptr(), words.len(), addresses.as_ptr()))
            },
        )
    };
    let [.., settled] = step();
    assert_eq!(step(), [settled; 4]);
}

#[test]
fn a_lost_peer_fails_every_collective() {
    let mut ends = LocalTransport::group(2, Duration::from_millis(50)).unwrap();
    ends.pop();
    let mut end = Direct::new(ends.remove(0));
    let large = ONE_EXCHANGE_BYTES;
    for (call, bytes) in [(SUM, 1), (SUM, large), (SUM, large + 1), (GATHER, 1), (BROADCAST, 1)] {
        assert!(matches!(call(&mut end, bytes), Err(Error::Transport(_))));
    }
}

#[test]
fn bad_arguments_are_refused_before_any_exchange() {
    let mut end = spy(2);
    for outcome in [
        end.all_reduce(&mut [0; 3], DType::F32, Operator::Sum),
        end.all_gather(&[0; 3], &mut [0; 8]),
        end.broadcast(&mut [0], 2),
    ] {
        assert!(matches!(outcome, Err(Error::Usage(_))), "{outcome:?}");
    }
    assert_eq!(end.inner.calls, []);
}
