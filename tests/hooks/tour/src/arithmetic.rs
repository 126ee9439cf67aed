use gradhook_sdk::*;

use crate::{floats, gives, has, holds, tensor};

pub fn tour() {
    one_argument();
    two_arguments();
    reductions();
    linear_algebra();
    transforms();
}

fn one_argument() {
    let x = floats(&[-2.5, 0.0, 1.5]);
    gives(-x, &[2.5, 0.0, -1.5]);
    gives(x.abs(), &[2.5, 0.0, 1.5]);
    gives(x.sign(), &[-1.0, 0.0, 1.0]);
    gives((x * x).sqrt(), &[2.5, 0.0, 1.5]);
    gives(x.round(), &[-2.0, 0.0, 2.0]);
    gives(x.floor(), &[-3.0, 0.0, 1.0]);
    gives((1.0 / x).is_finite(), &[1.0, 0.0, 1.0]);
}

fn two_arguments() {
    let (mut x, y) = (floats(&[1.0, 2.0, 6.0]), floats(&[4.0, 2.0, 3.0]));
    gives(x + y, &[5.0, 4.0, 9.0]);
    gives(x - y, &[-3.0, 0.0, 3.0]);
    gives(x * y, &[4.0, 4.0, 18.0]);
    gives(x / y, &[0.25, 1.0, 2.0]);
    gives(10.0 - (x + 1 + 1usize + 1f32), &[6.0, 5.0, 1.0]);
    gives(x.minimum(y), &[1.0, 2.0, 3.0]);
    gives(x.maximum(y), &[4.0, 2.0, 6.0]);
    gives(x.clamp(1.5, 5), &[1.5, 2.0, 5.0]);
    gives(x.lt(y), &[1.0, 0.0, 0.0]);
    gives(x.le(y), &[1.0, 1.0, 0.0]);
    gives(x.gt(y), &[0.0, 0.0, 1.0]);
    gives(x.ge(y), &[0.0, 1.0, 1.0]);
    gives(x.eq(y), &[0.0, 1.0, 0.0]);
    gives(x.ne(y), &[1.0, 0.0, 1.0]);
    gives((x - y).select(x, -7), &[1.0, -7.0, 6.0]);
    x += y;
    x *= 4;
    x -= y;
    x /= 2;
    has(x, &[8.0, 7.0, 16.5]);
}

fn reductions() {
    let x = tensor(DType::F32, &[2, 2], &[0.0, 4.0, -3.0, 0.0]);
    gives(x.sum(), &[1.0]);
    gives(x.min(), &[-3.0]);
    gives(x.max(), &[4.0]);
    gives(x.norm(), &[5.0]);
    gives(x.sum_along(0), &[-3.0, 4.0]);
    gives(x.min_along(1), &[0.0, -3.0]);
    gives(x.max_along(0), &[0.0, 4.0]);
    gives(x.norm_along(1), &[4.0, 3.0]);
    holds(x.sum().eval().shape().is_empty() && x.sum_along(1).eval().shape() == [2, 1]);
}

fn linear_algebra() {
    let a = tensor(DType::F32, &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let c = a.matmul(a.t()).eval();
    has(c, &[14.0, 32.0, 32.0, 77.0]);
    c.assign(2.0 * a.matmul(a.t()) + 0.5 * c);
    has(c, &[35.0, 80.0, 80.0, 192.5]);
    gives(a.reshape(&[2, 1, 3]).matmul(a.reshape(&[2, 3, 1])), &[14.0, 77.0]);

    let columns = tensor(DType::F32, &[3, 2], &[2.0, 5.0, 0.0, 0.0, 0.0, -4.0]);
    columns.orthonormalize(0.0);
    has(columns, &[1.0, 0.0, 0.0, 0.0, 0.0, -1.0]);
    let column = tensor(DType::F32, &[2, 1], &[0.0, 3.0]);
    column.orthonormalize(1.0);
    has(column, &[0.0, 0.75]);
}

fn transforms() {
    let rows = tensor(DType::F32, &[2, 4], &[1.0, 2.0, 3.0, 4.0, 0.0, 0.0, 0.0, 2.0]);
    gives(rows.hadamard(), &[5.0, -1.0, -2.0, 0.0, 1.0, -1.0, -1.0, 1.0]);
    let table = floats(&[0.0, 1.5, 3.0]);
    gives(rows.bucketize(table), &[1.0, 2.0, 2.0, 3.0, 0.0, 0.0, 0.0, 2.0]);
    gives((rows - 0.5).look_up(-table), &[0.0, -1.5, -3.0, -3.0, 0.0, 0.0, 0.0, -1.5]);
}
