//! The handwritten digits. `host/data/README.md` says where they come from.

use std::io::Read;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::{Error, Result};

pub const PIXELS: usize = 64;
pub const CLASSES: usize = 10;
const BRIGHTEST: f32 = 16.0;

#[derive(Clone)]
pub struct Image {
    /// From 0 to 1.
    pub pixels: [f32; PIXELS],
    pub label: usize,
}

pub struct Digits {
    pub training: Vec<Image>,
    pub held_out: Vec<Image>,
}

impl Digits {
    /// Holds out a random fifth.
    pub fn load(seed: u64) -> Result<Self> {
        let mut csv = String::new();
        let unzipped =
            flate2::read::GzDecoder::new(&include_bytes!("../../../data/digits.csv.gz")[..])
                .read_to_string(&mut csv);
        let images = unzipped.ok().and_then(|_| csv.lines().map(parse).collect::<Option<Vec<_>>>());
        let mut training = images.ok_or_else(|| {
            Error::Usage("the embedded digits are damaged; install gradhook again".into())
        })?;
        training.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        let held_out = training.split_off(training.len() - training.len() / 5);
        Ok(Self { training, held_out })
    }
}

fn parse(line: &str) -> Option<Image> {
    let numbers: Vec<u8> =
        line.split(',').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let (&label, pixels) = numbers.split_last()?;
    let pixels = <[u8; PIXELS]>::try_from(pixels).ok()?.map(|pixel| f32::from(pixel) / BRIGHTEST);
    Some(Image { pixels, label: label.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seeded_fifth_is_held_out() {
        let labels = |seed| -> Vec<_> {
            Digits::load(seed).unwrap().held_out.iter().map(|image| image.label).collect()
        };
        let digits = Digits::load(0).unwrap();
        assert_eq!((digits.training.len(), digits.held_out.len()), (1438, 359));
        assert_eq!(labels(0), labels(0));
        assert_ne!(labels(0), labels(1));
    }
}
