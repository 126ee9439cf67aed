//! A few numbers that stand for a tensor. They are linear in it, and their norm is close to its.
//!
//! Element i is added to number i mod [`WIDTH`], with a random sign. Drawing a sign for each
//! element would take far longer than the sum. So one table of signs serves every block, and each
//! block's sums get signs of their own.

use super::Lane;
use crate::backend::LossScale;
use crate::limits::Meter;
use crate::plan::{Binary, Buffer, Distribution, Kind, Recorder, Reduction, Token, Unary, View};
use crate::{DType, Result};

/// A norm is then off by about 1 / sqrt(2 WIDTH), or 4.5%. Both sizes are prime, so that they don't
/// line up with a matrix's rows.
const WIDTH: usize = 251;
const BLOCK_ROWS: usize = 127;
const BLOCK: usize = BLOCK_ROWS * WIDTH;

/// How many numbers stand for so many elements. Up to [`WIDTH`], they lose nothing.
pub fn sketch_len(elements: usize) -> usize {
    elements.min(WIDTH)
}

impl Lane {
    /// One for each buffer. Those of one length and `stream` can be added and compared.
    ///
    /// # Safety
    ///
    /// The buffers and the scale must be live, and used by nothing else.
    pub unsafe fn sketches(
        &mut self,
        buffers: &[Buffer],
        loss_scale: LossScale,
        stream: u64,
    ) -> Result<Vec<Vec<f64>>> {
        let longest = buffers.iter().map(|buffer| buffer.len).max().unwrap_or(0);
        if longest == 0 {
            return Ok(vec![Vec::new(); buffers.len()]);
        }
        let mut recorder = Recorder::new(Meter::unlimited());
        let table = signs(&mut recorder, BLOCK_ROWS.min(longest.div_ceil(WIDTH)), stream)?;
        let of_blocks = signs(&mut recorder, longest / BLOCK + 2, !stream)?;
        let record = |buffer: &Buffer| {
            let id = recorder.attach(buffer.clone().of_kind(Kind::Scratch));
            let whole = recorder.buffers.whole(id);
            sketch(&mut recorder, &whole, &table, &of_blocks)
        };
        let sketches = buffers.iter().filter(|buffer| buffer.len > 0).map(record);
        let sketches = sketches.collect::<Result<_>>()?;
        // SAFETY: the caller vouches for the buffers and the scale.
        let mut numbers = unsafe { self.evaluate(recorder, sketches, loss_scale) }?.into_iter();
        let next = |buffer: &Buffer| numbers.by_ref().take(sketch_len(buffer.len)).collect();
        Ok(buffers.iter().map(next).collect())
    }
}

fn signs(recorder: &mut Recorder, rows: usize, stream: u64) -> Result<View> {
    let noise = recorder.scratch(DType::F32, &[rows, WIDTH])?;
    recorder.random(noise.clone(), Distribution::Uniform { low: -1.0, high: 1.0 }, stream)?;
    recorder.evaluate(vec![Token::Tensor(noise), Token::Unary(Unary::Sign)])
}

fn sketch(recorder: &mut Recorder, whole: &View, table: &View, of_blocks: &View) -> Result<View> {
    let part = |view: &View, start, count| view.slice(0, start, count, 1);
    let signed_sum = |values: View, signs: &View, axis: usize| -> Result<_> {
        let signs = part(signs, 0, values.shape()[axis])?;
        let times = Token::Binary(Binary::Multiply);
        let sum = Token::Reduce(Reduction::Sum, Some(axis));
        Ok(vec![Token::Tensor(values), Token::Tensor(signs), times, sum])
    };
    let len = whole.len();
    let (blocks, rows, rest) = (len / BLOCK, len % BLOCK / WIDTH, len % WIDTH);
    if len <= WIDTH {
        return recorder.evaluate(vec![Token::Tensor(whole.clone())]);
    }

    // A row for each whole block, one for the whole rows after those, and one for the rest.
    let sums = recorder.scratch(DType::F32, &[blocks + 2, WIDTH])?;
    for (first, count, height) in [(0, blocks, BLOCK_ROWS), (blocks, 1, rows)] {
        if count * height > 0 {
            let values = part(whole, first * BLOCK, count * height * WIDTH)?;
            let sum = signed_sum(values.reshape(&[count, height, WIDTH])?, table, 1)?;
            recorder.assign(part(&sums, first, count)?.reshape(&[count, 1, WIDTH])?, sum)?;
        }
    }
    let last = View::contiguous(sums.buffer, (blocks + 1) * WIDTH, &[rest]);
    recorder.assign(last, vec![Token::Tensor(part(whole, len - rest, rest)?)])?;
    recorder.evaluate(signed_sum(sums, of_blocks, 0)?)
}
