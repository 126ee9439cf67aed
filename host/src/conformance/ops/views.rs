use crate::DType;
use crate::conformance::harness::{Dice, Tensor, Twin, cases};

/// Views of a tensor whose elements are their own offsets.
fn numbered_view(twin: &mut Twin, dice: &mut Dice) -> Tensor {
    let shape: Vec<usize> = (0..dice.size(0..=3)).map(|_| dice.pick(&[1, 2, 3, 4, 6])).collect();
    let numbers: Vec<f64> = (0..shape.iter().product::<usize>()).map(|at| at as f64).collect();
    let mut view = twin.constant(DType::F32, &shape, &numbers);
    for _ in 0..dice.size(0..=4) {
        let axes = view.shape.len();
        view = match dice.size(0..=3) {
            0 | 1 if axes > 0 => {
                let (axis, step) = (dice.size(0..=axes - 1), dice.size(1..=3));
                let start = dice.size(0..=view.shape[axis] / 2);
                let most = (view.shape[axis] - start).div_ceil(step);
                let count = if dice.one_in(4) { dice.size(0..=most) } else { most };
                view.slice(axis, start, count, step)
            }
            2 => view.permute(&dice.order(axes)),
            _ => {
                let grown = view.shape.iter().map(|&size| if size == 1 { 2 } else { size });
                view.broadcast(&dice.batch().into_iter().chain(grown).collect::<Vec<_>>())
            }
        };
    }
    view
}

fn factors(dice: &mut Dice, mut count: usize) -> Vec<usize> {
    let mut shape = Vec::new();
    for _ in 0..dice.size(0..=3) {
        let divisors: Vec<_> = (1..=count.max(3)).filter(|&n| count.is_multiple_of(n)).collect();
        shape.push(dice.pick(&divisors));
        count /= shape[shape.len() - 1];
    }
    shape.push(count);
    shape
}

/// Whether, in this shape, a step along any one axis always moves the same distance forward.
fn has_strides(offsets: &[usize], shape: &[usize]) -> bool {
    (0..shape.len()).all(|axis| {
        let inner: usize = shape[axis + 1..].iter().product();
        let steps: Vec<_> = (0..offsets.len())
            .filter(|at| !(at / inner).is_multiple_of(shape[axis]))
            .map(|at| offsets[at].checked_sub(offsets[at - inner]))
            .collect();
        steps.iter().all(|step| step.is_some() && *step == steps[0])
    })
}

#[test]
fn chains_of_views_show_the_right_elements() {
    cases(300, |twin, dice| {
        let view = numbered_view(twin, dice);
        assert_eq!(view.view.shape()[..], view.shape);
        twin.check(&view);
        let copy = twin.scratch(dice.in_turn(&[DType::F32, DType::I32]), &view.shape);
        twin.assign(&copy, &view);
        twin.check(&copy);
    });
}

#[test]
fn reshape_succeeds_exactly_when_it_needs_no_copy() {
    cases(600, |twin, dice| {
        let view = numbered_view(twin, dice);
        let shape = factors(dice, view.len());
        let is_possible = has_strides(&view.offsets, &shape);
        assert_eq!(view.view.reshape(&shape).is_ok(), is_possible, "{:?} to {shape:?}", view.view);
        if is_possible {
            twin.check(&view.reshape(&shape));
        }
    });
}
