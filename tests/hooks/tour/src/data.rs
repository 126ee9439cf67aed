use gradhook_sdk::*;

use crate::{floats, gives, has, holds, tensor};

pub fn tour() {
    dtypes();
    views();
    selection();
    bits();
    random();
}

fn dtypes() {
    let x = floats(&[2049.0, -257.0, 1.75, 2f64.powi(40)]);
    let casts = [
        (DType::F32, [2049.0, -257.0, 1.75, 2f64.powi(40)]),
        (DType::F16, [2048.0, -257.0, 1.75, f64::INFINITY]),
        (DType::BF16, [2048.0, -256.0, 1.75, 2f64.powi(40)]),
        (DType::I32, [2049.0, -257.0, 1.0, i32::MAX.into()]),
        (DType::I64, [2049.0, -257.0, 1.0, 2f64.powi(40)]),
        (DType::I8, [127.0, -128.0, 1.0, 127.0]),
        (DType::U8, [255.0, 0.0, 1.0, 255.0]),
    ];
    holds(casts.map(|(dtype, _)| dtype.size()) == [4, 2, 2, 4, 8, 1, 1]);
    for (dtype, expected) in casts {
        has(Tensor::zeros(dtype, &[2]), &[0.0, 0.0]);
        has(x.cast(dtype), &expected);
        holds(x.cast(dtype).dtype() == dtype);
    }
}

fn views() {
    let x = floats(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]).reshape(&[2, 3]);
    holds(x.shape() == [2, 3] && x.numel() == 6 && x.flatten().shape() == [6]);
    has(x.slice(1, 1..3), &[1.0, 2.0, 4.0, 5.0]);
    has(x.flatten().stride(0, 1..6, 2), &[1.0, 3.0, 5.0]);
    has(x.t(), &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    holds(x.reshape(&[1, 2, 3]).permute(&[2, 0, 1]).shape() == [3, 1, 2]);
    has(x.slice(1, 2..3).broadcast_to(&[2, 2]), &[2.0, 2.0, 5.0, 5.0]);
    x.slice(0, 0..1).assign(9);
    has(x, &[9.0, 9.0, 9.0, 3.0, 4.0, 5.0]);
    has(x.reshape(&[2, 3, 1]).join_rows(), &[9.0, 3.0, 9.0, 4.0, 9.0, 5.0]);
    holds(x.join_rows().shape() == [6]);
    holds(read([x.slice(1, 0..1), floats(&[7.0])]) == [9.0, 3.0, 7.0]);
}

fn selection() {
    let x = floats(&[1.0, -5.0, 0.0, 3.0, -3.0]);
    let selected = x.select_above(3, 4);
    has(selected.indices, &[1.0, 3.0, 4.0, -1.0]);
    has(selected.count, &[3.0]);
    has(x.gather(selected.indices), &[-5.0, 3.0, -3.0, 0.0]);
    has(x.select_above(0, 0).count, &[4.0]);
    (x + 5).select_above_into(6, selected.indices, selected.count);
    has(selected.indices, &[0.0, 3.0, -1.0, -1.0]);

    let (values, indices) = x.top_k(2);
    has(values, &[-5.0, 3.0]);
    has(indices, &[1.0, 3.0]);
    (x + 5).top_k_into(values, indices);
    has(values, &[6.0, 8.0]);

    let places = tensor(DType::I32, &[3], &[2.0, -1.0, 2.0]);
    x.scatter(places, floats(&[7.0, 8.0, 9.0]));
    has(x, &[1.0, -5.0, 9.0, 3.0, -3.0]);
    x.scatter_add(places, 0.5);
    has(x, &[1.0, -5.0, 10.0, 3.0, -3.0]);
}

fn bits() {
    let packed = floats(&[1.0, 2.0, 99.0]).pack(3);
    has(packed, &[0b1101_0001.into(), 1.0]);
    has(packed.unpack(3, 3, DType::I32), &[1.0, 2.0, 7.0]);
}

fn random() {
    const COUNT: usize = 4096;
    let (x, key) = (Tensor::zeros(DType::F32, &[COUNT]), Key::new("tour"));
    let mean_is_near = |values: Expr, expected: f64| {
        holds((read([(values.sum() / COUNT).eval()])[0] - expected).abs() < 0.1);
    };
    x.fill_uniform(key, 2.0, 4.0);
    gives((x.ge(2) * x.lt(4)).min(), &[1.0]);
    mean_is_near(x.into(), 3.0);
    x.fill_normal(key);
    mean_is_near(x.into(), 0.0);
    mean_is_near(x * x, 1.0);
    x.fill_integers(key, 3);
    gives((x.eq(0) + x.eq(1) + x.eq(2)).min(), &[1.0]);
    mean_is_near(x.into(), 1.0);

    x.fill_dither(key, 0);
    gives((x.ge(0) * x.lt(1)).min(), &[1.0]);
    mean_is_near(x.into(), 0.5);
    let later = Tensor::zeros(DType::F32, &[COUNT - 5]);
    later.fill_dither(key, 5);
    gives(later.eq(x.slice(0, 5..COUNT)).min(), &[1.0]);

    x.fill_signs(key, 0);
    gives(x.abs().eq(1).min(), &[1.0]);
    mean_is_near(x.into(), 0.0);
    later.fill_signs(key, 5);
    gives(later.eq(x.slice(0, 5..COUNT)).min(), &[1.0]);

    let draw = |key: Key| key.below(1 << 24);
    holds(draw(key) == draw(key) && draw(key) != draw(key.with(1)));
    for (key, is_alike) in [(key, true), (key.per_rank(), world_size() == 1)] {
        let drawn = floats(&[draw(key) as f64, 0.0]);
        drawn.slice(0, 1..2).fill_normal(key);
        let all = drawn.all_gather();
        gives(all.min_along(0).eq(all.max_along(0)), &[f64::from(u8::from(is_alike)); 2]);
    }
}
