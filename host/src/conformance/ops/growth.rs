//! On a GPU, ten times the elements take ten times the work, and offsets have 64 bits.

use crate::conformance::harness::{Dice, Twin, of, once};
use crate::plan::{Reduction, Token};
use crate::{DType, Kernels, standin};

type Record = fn(&mut Twin, &mut Dice, usize) -> Box<dyn FnOnce(&mut Twin)>;

fn pass(twin: &mut Twin, dice: &mut Dice, len: usize) -> Box<dyn FnOnce(&mut Twin)> {
    let values = twin.constant(DType::F32, &[len], &[dice.integer(9), 2.0]);
    Box::new(move |twin| {
        twin.assign(&values, of(&values) * 2.0);
        twin.evaluate(of(&values).reduce(Reduction::Sum, None));
    })
}

fn selection<const ROW: usize>(
    twin: &mut Twin,
    dice: &mut Dice,
    len: usize,
) -> Box<dyn FnOnce(&mut Twin)> {
    let row = ROW.min(len);
    let source = twin.scratch(DType::F32, &[len / row, row]);
    twin.upload(&source, |_| dice.real());
    Box::new(move |twin| {
        let kept = [len / row, row / 20];
        let [values, indices] = [DType::F32, DType::I32].map(|dtype| twin.scratch(dtype, &kept));
        twin.top_k(&values, &indices, of(&source));
        let count = twin.scratch(DType::I32, &[len / row, 1]);
        twin.compact(&indices, &count, of(&source), 0.96.into());
    })
}

fn scatter<const ROW: usize, const PLACES: usize>(
    twin: &mut Twin,
    dice: &mut Dice,
    len: usize,
) -> Box<dyn FnOnce(&mut Twin)> {
    let (row, places) = (ROW.min(len), PLACES.min(len));
    let target = twin.constant(DType::F32, &[len / row, places], &[0.0]);
    let [values, indices] =
        [DType::F32, DType::I32].map(|dtype| twin.scratch(dtype, &[len / row, row]));
    twin.upload(&values, |_| dice.real());
    twin.upload(&indices, |_| dice.size(0..=places - 1) as f64);
    Box::new(move |twin| twin.scatter(&target, &indices, of(&values), true))
}

#[test]
fn passes_selection_and_scatter_grow_in_proportion() {
    const ALL: usize = usize::MAX;
    const CASES: [(&str, Record); 7] = [
        ("a pass", pass),
        ("selection from one row", selection::<ALL>),
        ("selection from short rows", selection::<40>),
        ("a scatter to different elements", scatter::<ALL, ALL>),
        ("a scatter to 50 elements", scatter::<ALL, 50>),
        ("a scatter to one element", scatter::<ALL, 1>),
        ("a scatter of short rows", scatter::<40, 16>),
    ];
    standin::isolated(standin::Options::default(), || {
        once(|twin, dice| {
            let kernels = twin.rig.lane.backend.kernels();
            for (name, record) in CASES.into_iter().filter(|_| kernels != Kernels::Cpu) {
                let [small, large] = [40_960, 409_600].map(|len| {
                    twin.begin(None);
                    let record = record(twin, dice, len);
                    twin.rig.run(false).unwrap();
                    let before = standin::steps(0);
                    record(twin);
                    twin.rig.run(false).unwrap();
                    let steps = standin::steps(0) - before;
                    twin.check_all();
                    steps as f64
                });
                println!("{name}, {kernels:?}: {:.1} times the work", large / small);
                assert!((5.0..=11.0).contains(&(large / small)), "{name}: {small} and {large}");
            }
        });
    });
}

#[test]
#[ignore = "it takes 9 GB, and some minutes on the stand-in"]
fn a_tensor_of_over_2_to_the_32_elements_is_reached_to_its_end() {
    const COLUMNS: usize = 1024;
    const ROWS: usize = (1 << 22) + 3;
    let test = || {
        once(|twin, _| {
            if twin.rig.lane.backend.kernels() != Kernels::Generated {
                return;
            }
            let rig = &mut twin.rig;
            let all = rig.recorder.scratch(DType::U8, &[ROWS * COLUMNS]).unwrap();
            let matrix = all.reshape(&[ROWS, COLUMNS]).unwrap();
            let end = all.slice(0, ROWS * COLUMNS - 2, 2, 1).unwrap();
            rig.recorder.assign(all.clone(), vec![Token::Constant(1.0)]).unwrap();
            rig.recorder.assign(end, vec![Token::Constant(9.0)]).unwrap();
            let mut sum = |view, axis| {
                let formula = vec![Token::Tensor(view), Token::Reduce(Reduction::Sum, axis)];
                let shape = if axis.is_some() { &[ROWS, 1][..] } else { &[] };
                let target = rig.recorder.scratch(DType::I64, shape).unwrap();
                rig.recorder.assign(target.clone(), formula).unwrap();
                target
            };
            let (total, by_row) = (sum(all, None), sum(matrix, Some(1)));
            assert_eq!(rig.read(&total).unwrap(), [(ROWS * COLUMNS + 16) as f64]);
            assert_eq!(
                rig.read(&by_row.slice(0, ROWS - 2, 2, 1).unwrap()).unwrap(),
                [1024.0, 1040.0]
            );
        });
    };
    if standin::is_real_gpu() {
        return test();
    }
    standin::isolated(standin::Options { mode: standin::Mode::Plain, ..Default::default() }, test);
}
