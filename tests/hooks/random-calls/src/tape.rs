//! Choices, read from bytes. Most are sensible, so that a program gets far, and a few are wild.

const SIZES: [u64; 12] = [1, 2, 3, 4, 0, 1, 2, 5, 6, 8, 17, 33];
const WILD: [u64; 12] = [
    0,
    9,
    1030,
    1 << 16,
    1 << 24,
    (1 << 31) - 1,
    1 << 31,
    1 << 32,
    1 << 40,
    1 << 48,
    1 << 63,
    u64::MAX,
];
const NUMBERS: [f64; 12] =
    [0.0, 1.0, -1.0, 2.0, 0.5, 3.0, 1e-40, 7e4, -3e9, 1e300, f64::INFINITY, f64::NAN];

/// Past its end, it reads as zeros.
pub struct Tape {
    bytes: Vec<u8>,
    position: usize,
}

impl Tape {
    pub const fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, position: 0 }
    }

    fn next(&mut self) -> u8 {
        self.position += 1;
        self.bytes.get(self.position - 1).copied().unwrap_or(0)
    }

    pub fn below(&mut self, count: u64) -> u64 {
        u64::from(self.next()) % count.max(1)
    }

    pub fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// Nearly always `sensible`.
    pub fn or_wild(&mut self, sensible: u64) -> u64 {
        if self.one_in(256) { self.pick(&WILD) } else { sensible }
    }

    /// One of the interface's `count` codes for something.
    pub fn code(&mut self, count: u64) -> u32 {
        let sensible = self.below(count);
        self.or_wild(sensible) as u32
    }

    pub fn size(&mut self) -> u64 {
        if self.one_in(32) { self.pick(&WILD) } else { self.pick(&SIZES) }
    }

    pub fn shape(&mut self) -> Vec<u64> {
        let axes = if self.one_in(128) { self.below(20) } else { self.below(3) };
        (0..axes).map(|_| self.size()).collect()
    }

    pub fn number(&mut self) -> f64 {
        if self.one_in(8) { self.pick(&NUMBERS) } else { self.pick(&NUMBERS[..6]) }
    }
}
