//! What goes wrong on one GPU is an error on every rank.

use gradhook::{Bucket, Device, LocalTransport, Reducer};

use crate::standin::{self, Mode, Options};
use crate::support::*;
use crate::{Link, TIMEOUT, on_gpus};

/// Whichever allocation is the first to fail: the bucket's, state, scratch, tables or working memory.
#[test]
fn running_out_of_device_memory_fails_all_ranks_and_leaves_the_gradients() {
    standin::isolated(Options::default(), || {
        let model = model(&[&[150, 130], &[7]]);
        let (mut room, mut causes) = (1 << 10, Vec::new());
        loop {
            let mut group = on_gpus(&builtin("powersgd"), &model, 2, Link::Nccl);
            standin::set_memory(1, standin::counters(1).bytes_in_use as u64 + room);
            let inputs = group.gradients(0);
            let (outcomes, outputs) = group.try_step(&inputs);
            standin::set_memory(1, 1 << 30);
            if outcomes.iter().all(Result::is_ok) {
                break;
            }
            let error = same_error(outcomes);
            assert!(matches!(error, Error::OutOfMemory(_)), "{error:?}");
            assert_mentions(&error, &["rank 1", "GPU", "memory"]);
            assert!(outputs == inputs, "the inputs changed: {error}");
            causes.push(error);
            // Less than the residual takes, so that it too gets its turn.
            room += 70_000;
        }
        causes.dedup();
        assert!(causes.len() >= 3, "{causes:#?}");
    });
}

#[test]
fn a_gpu_that_has_crashed_fails_all_ranks() {
    standin::isolated(Options::default(), || {
        let mut group = on_gpus(&builtin("dgc"), &model(MIXED), 2, Link::Nccl);
        group.seeded_step(0);
        standin::break_device(1);
        let error = group.failing_step(1);
        assert!(matches!(error, Error::Device(_)), "{error:?}");
        assert_mentions(&error, &["rank 1", "CUDA_ERROR_LAUNCH_FAILED"]);
    });
}

/// Each new driver adds codes.
#[test]
fn a_result_code_that_is_unknown_is_given_by_number() {
    standin::isolated(Options::default(), || {
        let mut group = on_gpus(&builtin("dense"), &model(MIXED), 1, Link::MainMemory);
        standin::break_device_with(0, 950);
        let error = group.failing_step(0);
        assert!(matches!(error, Error::Device(_)), "{error:?}");
        assert_mentions(&error, &["CUDA error 950"]);
    });
}

#[test]
fn compiling_calls_the_driver_from_no_other_thread() {
    standin::isolated(Options { mode: Mode::CountOnly, ..Options::default() }, || {
        standin::while_capturing(|| {
            let (alone, model) =
                (LocalTransport::group(1, TIMEOUT).unwrap(), model(&[&[300, 300]]));
            let (alone, on_gpu) = (alone.into_iter().next().unwrap(), Device::Cuda(0));
            let settings = Settings::default().device(on_gpu);
            let mut reducer = Reducer::new(&builtin("int8"), &model, alone, settings).unwrap();
            reducer.reduce(Bucket::new(&[0], &mut vec![1f32; 90_000])).unwrap();
            assert!(standin::counters(0).compilations > 0);
        });
    });
}

#[test]
fn a_gpu_that_is_not_there_is_refused_on_all_ranks() {
    standin::load();
    let on = |rank| Settings::default().device(Device::Cuda(rank * 99));
    let error = same_error(connect(2, |rank| (builtin("dense"), model(MIXED), on(rank))));
    assert!(matches!(error, Error::Usage(_)), "{error:?}");
    assert_mentions(&error, &["rank 1", "no GPU 99"]);
}
