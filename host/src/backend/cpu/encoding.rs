//! Loops that round scaled floats to codes of a byte each.

use super::convert::Stored;
use super::decoding::{Scaled, Term};
use super::elementwise::Instruction;
use super::lookahead::{INTERVAL, Lookahead};
use super::random::{Dither, Random};
use super::scales::{Rows, Scales, Spare, Stretch, TAME_SCALE, each_block, each_vector};
use super::simd::{LANES, Lanes, kernel};
use super::tensor::{Core, Tensor};
use crate::plan::{Binary, Law, Unary};

/// Adding this to a small float leaves the nearest whole number in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;

enum Steps {
    /// `round(source / row's scale)`
    Quotient(Tensor, Scales),
    /// `round(scaled)`
    Product(Scaled),
    /// `floor(scaled + tensor)`, once it is known that the loop may draw the tensor's dither itself.
    Dithered(Scaled, Tensor, Option<Box<Random>>),
}

/// `steps + offset`
pub struct Encoding {
    steps: Steps,
    offset: f32,
}

impl Steps {
    /// Takes them from the front, and returns the rest.
    fn parse(instructions: &[Instruction]) -> Option<(Self, &[Instruction])> {
        use Instruction::{Binary as Op, Load, Unary as Then};
        if let [Load(source), Load(rows), Op(Binary::Divide), Then(Unary::Round), rest @ ..] =
            instructions
        {
            let mut scales = Scales::default();
            return scales.take_rows(rows).then(|| (Self::Quotient(source.clone(), scales), rest));
        }
        let (term, rest) = Term::parse(instructions)?;
        let scaled = term.into_scaled()?;
        match rest {
            [Then(Unary::Round), rest @ ..] => Some((Self::Product(scaled), rest)),
            [Load(dither), Op(Binary::Add), Then(Unary::Floor), rest @ ..] => {
                Some((Self::Dithered(scaled, dither.clone(), None), rest))
            }
            _ => None,
        }
    }
}

impl Encoding {
    pub fn recognize(instructions: &[Instruction]) -> Option<Self> {
        let (steps, rest) = Steps::parse(instructions)?;
        let offset = match *rest {
            [] => 0.0,
            [Instruction::Constant(offset), Instruction::Binary(Binary::Add)]
                if offset.fract() == 0.0 =>
            {
                offset as f32
            }
            _ => return None,
        };
        Some(Self { steps, offset })
    }

    /// Takes over the op that fills its dither, if this is that op. Nothing else may load its target.
    pub fn take_dither(&mut self, random: &Random) -> bool {
        let Steps::Dithered(_, tensor, taken) = &mut self.steps else { return false };
        let fits = random.law == Law::Dither && random.target.coincides_with(tensor);
        *taken = fits.then(|| Box::new(random.clone()));
        fits
    }

    /// Stores at most a [`SPAN`](super::scales::SPAN) of codes. It declines unless all are from `low` to `high`.
    pub unsafe fn try_run(
        &self,
        (core, ahead): (&Core, &mut Lookahead),
        (start, count): (usize, usize),
        [low, high]: [f32; 2],
        codes: *mut u8,
    ) -> bool {
        let reach = (self.offset - low).min(high - self.offset);
        let numbers = [self.offset, reach + 0.5];
        match &self.steps {
            Steps::Dithered(.., None) => false,
            Steps::Dithered(scaled, _, Some(random)) => {
                let is_done = reach >= 0.0
                    && round_products(
                        (core, ahead),
                        (start, count),
                        (scaled, Some(random)),
                        numbers,
                        codes,
                    );
                if !is_done {
                    random.fill(core, start..start + count);
                }
                is_done
            }
            _ if reach < 0.0 => false,
            Steps::Quotient(source, scales) => {
                let (mut floats, mut spare) = (Stretch::new(), Spare::uninit());
                // A non-finite input is out of range, so it needs no check of its own.
                let values = match source.direct(start) {
                    Some(values) => values,
                    None => source.load(core, start, count, floats.floats()),
                };
                let rows = scales.load(core, start, count, &mut spare);
                divide_and_round(core.level, values, &rows, numbers, codes, count, ahead)
            }
            Steps::Product(scaled) => {
                round_products((core, ahead), (start, count), (scaled, None), numbers, codes)
            }
        }
    }
}

unsafe fn round_products(
    (core, ahead): (&Core, &mut Lookahead),
    (start, count): (usize, usize),
    (Scaled { floats, scales }, random): (&Scaled, Option<&Random>),
    numbers: [f32; 2],
    codes: *mut u8,
) -> bool {
    let (mut spare, mut done) = (Spare::uninit(), 0);
    while done < count {
        let (at, len) = (start + done, scales.reach(start + done).min(count - done));
        let sources =
            (floats.pointer(at).cast_const().cast(), random.map(|random| random.dither_from(at)));
        let rows = scales.load(core, at, len, &mut spare);
        if !multiply_and_round(core.level, sources, &rows, numbers, codes.add(done), len, ahead) {
            return false;
        }
        done += len;
    }
    true
}

/// Stores the codes of whole numbers, or of those nearest to `steps`.
#[inline(always)]
unsafe fn store_codes<L: Lanes>(steps: L, offset: f32, codes: *mut u8, lanes: usize) {
    let whole = steps.binary(Binary::Add, L::splat(ROUNDER)).binary(Binary::Add, L::splat(offset));
    codes.copy_from_nonoverlapping(whole.lowest_bytes().as_ptr(), lanes);
}

#[inline(always)]
unsafe fn multiply_and_round_as<L: Lanes, const HAS_COLUMNS: bool>(
    (values, dither): (*const f32, Option<Dither>),
    rows: &Rows,
    [offset, limit]: [f32; 2],
    codes: *mut u8,
    count: usize,
    ahead: &mut Lookahead,
) -> bool {
    let mut peak = L::splat(0.0);
    each_block! { rows, count, ahead, |scale, columns| {} |at, VECTORS, lanes| {
        let mut steps = [L::splat(0.0); VECTORS];
        for i in 0..VECTORS {
            steps[i] = f32::load::<L>(values.add(at + i * LANES), lanes).times(scale);
            if HAS_COLUMNS {
                let factors = f32::load(columns.wrapping_add(at + i * LANES), lanes);
                steps[i] = steps[i].binary(Binary::Multiply, factors);
            }
        }
        if let Some(dither) = dither {
            let drawn = dither.values::<{ VECTORS * LANES }>(at);
            for i in 0..VECTORS {
                steps[i] = steps[i].binary(Binary::Add, L::load(drawn.as_ptr().add(i * LANES))).unary(Unary::Floor);
            }
        }
        for i in 0..VECTORS {
            peak = peak.peak(steps[i]);
            store_codes(steps[i], offset, codes.add(at + i * LANES), lanes);
        }
    }}
    peak.at_least(limit.to_bits()) == 0
}

kernel! {
    /// Takes an offset and a limit, and returns whether each quotient's magnitude was below that.
    unsafe fn divide_and_round<L>(
        values: *const f32,
        rows: &Rows,
        numbers: [f32; 2],
        codes: *mut u8,
        count: usize,
        ahead: &mut Lookahead,
    ) -> bool {
        let ([offset, limit], mut peak) = (numbers, L::splat(0.0));
        each_vector!(rows, count, ahead, |scale, _columns| {
            let is_tame = (TAME_SCALE.recip()..TAME_SCALE).contains(&scale);
            let (reciprocal, negated) = (L::splat(scale.recip()), L::splat(-scale));
        } |at, lanes| {
            let x = f32::load::<L>(values.add(at), lanes);
            let quotient = if is_tame {
                // One correction by the exact remainder gives the rounded quotient (Markstein).
                let guess = x.binary(Binary::Multiply, reciprocal);
                guess.mul_add(negated, x).mul_add(reciprocal, guess)
            } else {
                x.binary(Binary::Divide, L::splat(scale))
            };
            peak = peak.peak(quotient);
            store_codes(quotient, offset, codes.add(at), lanes);
        });
        peak.at_least(limit.to_bits()) == 0
    }

    /// The same for products, of values that may have a dither.
    unsafe fn multiply_and_round<L>(
        sources: (*const f32, Option<Dither>),
        rows: &Rows,
        numbers: [f32; 2],
        codes: *mut u8,
        count: usize,
        ahead: &mut Lookahead,
    ) -> bool {
        // Each arm is a loop of its own, with no test in it.
        match (rows.columns.is_null(), sources) {
            (true, (values, None)) => multiply_and_round_as::<L, false>((values, None), rows, numbers, codes, count, ahead),
            (true, (values, Some(dither))) => multiply_and_round_as::<L, false>((values, Some(dither)), rows, numbers, codes, count, ahead),
            (false, (values, None)) => multiply_and_round_as::<L, true>((values, None), rows, numbers, codes, count, ahead),
            (false, (values, Some(dither))) => multiply_and_round_as::<L, true>((values, Some(dither)), rows, numbers, codes, count, ahead),
        }
    }
}
