//! Lets one rank do its part of a larger job, to measure its traffic and its time there.

use crate::{DType, Operator, Result, Transport};

/// Rank 0 of a group whose other ranks all send what it sends.
pub struct Mirror {
    pub world_size: usize,
}

impl Transport for Mirror {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_reduce(&mut self, data: &mut [u8], dtype: DType, operator: Operator) -> Result<()> {
        match operator {
            Operator::Max => {}
            Operator::Sum if dtype.is_float() => {
                let sums = dtype.decode(data).map(|value| value * self.world_size as f32);
                let sums = dtype.encode(sums);
                data.copy_from_slice(&sums);
            }
            // The low bytes of a product are the same whether or not it is signed.
            Operator::Sum => data.chunks_exact_mut(dtype.size()).for_each(|element| {
                let mut wide = [0; size_of::<u64>()];
                wide[..element.len()].copy_from_slice(element);
                let sum = u64::from_le_bytes(wide).wrapping_mul(self.world_size as u64);
                element.copy_from_slice(&sum.to_le_bytes()[..element.len()]);
            }),
        }
        Ok(())
    }

    fn all_gather(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        receive.chunks_exact_mut(send.len().max(1)).for_each(|part| part.copy_from_slice(send));
        Ok(())
    }

    fn all_to_all(&mut self, send: &[u8], receive: &mut [u8]) -> Result<()> {
        self.all_gather(&send[..send.len() / self.world_size], receive)
    }

    fn broadcast(&mut self, _: &mut [u8], _: usize) -> Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gets_what_equal_ranks_would_give() {
        let mut mirror = Mirror { world_size: 3 };
        let (mut floats, mut integers, mut parts) = ([0.5f32, -2.0], [7i32, -2], [0; 6]);
        mirror
            .all_reduce(bytemuck::cast_slice_mut(&mut floats), DType::F32, Operator::Sum)
            .unwrap();
        mirror
            .all_reduce(bytemuck::cast_slice_mut(&mut integers), DType::I32, Operator::Sum)
            .unwrap();
        mirror.all_to_all(&[1, 2, 3, 4, 5, 6], &mut parts).unwrap();
        assert_eq!((floats, integers, parts), ([1.5, -6.0], [21, -6], [1, 2, 1, 2, 1, 2]));
    }
}
