use gradhook_sdk::*;

use crate::{floats, gives, has, holds, tensor};

pub fn tour() {
    powers_and_fp8();
    blocks();
    rounding();
    means();
}

fn powers_and_fp8() {
    gives(floats(&[0.25, 1.0, 1024.0]).log2(), &[-2.0, 0.0, 10.0]);
    gives(floats(&[-2.0, 0.0, 10.0]).exp2(), &[0.25, 1.0, 1024.0]);
    let x = floats(&[17.0, -19.0, 0.002, 1e6]);
    has(x.cast(DType::F8E4M3), &[16.0, -20.0, 1.0 / 512.0, 448.0]);
    has(x.cast(DType::F8E5M2), &[16.0, -20.0, 1.0 / 512.0, 57344.0]);
    holds(x.cast(DType::F8E5M2).dtype() == DType::F8E5M2 && DType::F8E4M3.size() == 1);
}

fn blocks() {
    let matrix = tensor(DType::F32, &[3, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0]);
    let mut blocks = matrix.to_blocks([2, 2]);
    has(blocks, &[1, 2, 4, 5, 3, 0, 6, 0, 7, 8, 0, 0, 9, 0, 0, 0].map(f64::from));
    blocks -= 1;
    matrix.assign_blocks(blocks, [2, 2]);
    has(matrix, &[0, 1, 2, 3, 4, 5, 6, 7, 8].map(f64::from));
}

fn rounding() {
    let x = floats(&[-6.0, 0.5, 1.5, 4.0]);
    gives(x.quantize(Format::Int3).values(), &[-6.0, 0.0, 2.0, 4.0]);
    gives(x.quantize(Format::Int2).values(), &[-5.0, 1.0, 1.0, 5.0]);
    let all = x.quantize(Format::Sign).all_gather();
    gives(all.values(), &[-3.0, 3.0, 3.0, 3.0].repeat(world_size()));

    let (source, target) = (x.reshape(&[2, 2]), Tensor::zeros(DType::F32, &[2, 2]));
    let mut mean = QuantizedMean::new(Format::Sign, 4);
    mean.add_and_round(source, target);
    mean.run();
    has(source, &[-3.25, 3.25, 2.75, 2.75]);
    has(target, &[-3.25, 3.25, 2.75, 2.75]);
}

fn means() {
    let (ranks, mean) = (world_size(), Tensor::zeros(DType::F32, &[2]));
    let own = floats(&[(2 * rank() * ranks) as f64]);
    mean.assign_mean(own);
    has(mean, &[(ranks * (ranks - 1)) as f64; 2]);
    mean.add_sparse_mean(tensor(DType::I32, &[1], &[1.0]), (-own).eval());
    has(mean, &[(ranks * (ranks - 1)) as f64, 0.0]);

    let indices = tensor(DType::I32, &[2, 1], &[rank() as f64, 65535.0]);
    let expected = (0..ranks).map(|rank| rank as f64).chain(vec![65535.0; ranks]);
    has(indices.all_gather_indices(65536), &Vec::from_iter(expected));
}
