//! A view bound to memory. Its loads and stores apply the loss scale and watch for
//! non-finite values, so neither costs a pass of its own.

use std::cell::Cell;
use std::mem::MaybeUninit;

use super::convert::{self, any_at_least};
use super::elementwise::TILE;
use super::scalar::{MAGNITUDE_BITS, magnitude};
use super::simd::Level;
use super::window::Window;
use crate::DType;
use crate::plan::{Bindings, Dim, Dims, Flag, Operands, Term, View, Watch, overflow_bits};

/// Runs that cut across memory are visited this many elements at a time, so that the next run
/// finds their lines still in L1.
const BAND: usize = 128;

/// What one thread needs to touch tensors.
pub struct Core {
    pub level: Level,
    raised: Cell<u8>,
}

impl Core {
    pub fn new(level: Level) -> Self {
        Self { level, raised: Cell::new(0) }
    }

    pub fn raise(&self, flag: Flag) {
        self.raised.set(self.raised.get() | flag.bit());
    }

    /// A bit for each flag that was raised since the last call.
    pub fn take_raised(&self) -> u8 {
        self.raised.take()
    }
}

#[derive(Clone, Copy)]
pub struct Binder<'a> {
    pub operands: &'a Operands,
    pub bindings: &'a Bindings,
    pub loss_scale: f32,
    /// That of the current pass.
    pub window: Option<Window>,
}

impl Binder<'_> {
    pub fn tensor(self, view: &View) -> Tensor {
        let (operand, mut outer) = (self.operands[view], view.merged_dims());
        let transient = self.window.zip(operand.transient);
        debug_assert!(transient.is_none() || view.offset == 0 && outer.len() <= 1);
        Tensor {
            address: match transient {
                Some((window, number)) => window.address(number),
                None => self.bindings.address(operand.slot) + view.offset * operand.dtype.size(),
            },
            wrap: transient.map(|(window, _)| [window.strip, window.chunk]),
            dtype: operand.dtype,
            len: view.len(),
            inner: outer.pop().unwrap_or(Dim { size: 1, stride: 1 }),
            outer,
            scale: if operand.scaled { self.loss_scale } else { 1.0 },
            is_input: operand.watch == Watch::Loads,
            on_overflow: operand.watch.on_overflow(),
        }
    }

    pub fn number(self, position: usize) -> f64 {
        self.bindings.arguments.numbers[position]
    }

    pub fn constant(self, term: &Term) -> Option<f64> {
        match *term {
            Term::Constant(value) => Some(value),
            Term::Number(position) => Some(self.number(position)),
            _ => None,
        }
    }
}

/// Elements are numbered in the view's row-major order.
///
/// # Safety
///
/// Its unsafe methods need its memory to be live, their elements to be below `len`, and no
/// other thread to be storing to those elements.
#[derive(Clone, Debug)]
pub struct Tensor {
    address: usize,
    /// For a transient one, the lengths of a strip and a chunk. It is contiguous within a strip.
    wrap: Option<[usize; 2]>,
    pub dtype: DType,
    pub len: usize,
    inner: Dim,
    outer: Dims,
    pub scale: f32,
    pub is_input: bool,
    pub on_overflow: Option<Flag>,
}

impl Tensor {
    pub fn is_transient(&self) -> bool {
        self.wrap.is_some()
    }

    pub fn is_contiguous(&self) -> bool {
        self.outer.is_empty() && self.inner.stride == 1
    }

    /// How many elements are evenly spaced before they start elsewhere, and their spacing. The
    /// count is `usize::MAX` if they never do.
    pub fn run(&self) -> (usize, usize) {
        let Dim { size, stride } = self.inner;
        (if self.outer.is_empty() { usize::MAX } else { size }, if size == 1 { 0 } else { stride })
    }

    /// Whether its runs are evenly spaced too, and more than one.
    pub fn is_matrix(&self) -> bool {
        self.outer.len() == 1
    }

    /// If each run repeats one element, those elements and the runs' length.
    pub fn without_repeats(&self) -> Option<(Self, usize)> {
        let (Dim { size, stride: 0 }, [outer @ .., inner]) = (self.inner, &self.outer[..]) else {
            return None;
        };
        Some((Self { len: self.len / size, inner: *inner, outer: outer.into(), ..*self }, size))
    }

    /// If it is tiles that each repeat one row, those rows and a tile's sides.
    pub fn without_repeated_rows(&self) -> Option<(Self, [usize; 2])> {
        let &[ref outer @ .., Dim { size: height, stride: 0 }] = &self.outer[..] else {
            return None;
        };
        let rows = Self { len: self.len / height, outer: outer.into(), ..*self };
        Some((rows, [height, self.inner.size]))
    }

    /// The bytes from one run to the next, if there are several.
    pub fn pitch(&self) -> Option<usize> {
        Some(self.outer.last()?.stride * self.dtype.size())
    }

    /// How many elements from `start` on lie in whole runs that are evenly spaced.
    pub fn in_even_runs(&self, start: usize) -> usize {
        let area = self.outer.last().map_or(0, |rows| rows.size * self.inner.size);
        if area > 0 && start.is_multiple_of(self.inner.size) { area - start % area } else { 0 }
    }

    /// The first element of a matrix's row, as it is stored. It must be f32 or bf16.
    #[inline(always)]
    pub unsafe fn first_of_row(&self, row: usize) -> f32 {
        let offset = row * self.outer[0].stride;
        match self.dtype {
            DType::F32 => *(self.address as *const f32).add(offset),
            _ => f32::from_bits(u32::from(*(self.address as *const u16).add(offset)) << 16),
        }
    }

    /// The address of an element, if kernels can work on this tensor where it is.
    pub fn direct(&self, index: usize) -> Option<*mut f32> {
        let is_plain = self.dtype == DType::F32 && self.scale == 1.0 && self.is_contiguous();
        is_plain.then(|| self.pointer(index).cast())
    }

    /// Its first element, if loads from it need no conversion and no check.
    pub fn plain(&self) -> Option<*mut f32> {
        self.direct(0).filter(|_| !self.is_input)
    }

    #[inline(always)]
    pub fn pointer(&self, index: usize) -> *mut u8 {
        let mut offset = index * self.inner.stride;
        if let [outermost, between @ ..] = &self.outer[..] {
            offset = index % self.inner.size * self.inner.stride;
            let mut rest = index / self.inner.size;
            for dim in between.iter().rev() {
                offset += rest % dim.size * dim.stride;
                rest /= dim.size;
            }
            offset += rest * outermost.stride;
        } else if let Some([strip, chunk]) = self.wrap {
            offset = index / chunk * strip + index % strip;
        }
        (self.address + offset * self.dtype.size()) as *mut u8
    }

    /// Whether both are the same elements in one piece of memory.
    pub fn coincides_with(&self, other: &Self) -> bool {
        let is_alike =
            (self.address, self.dtype, self.len) == (other.address, other.dtype, other.len);
        is_alike && self.is_contiguous() && other.is_contiguous()
    }

    /// An element whose magnitude has at least these bits is loaded as 0.
    pub fn input_limit(&self) -> u32 {
        if self.is_input { overflow_bits(DType::F32) } else { MAGNITUDE_BITS + 1 }
    }

    pub fn note_overflow(&self, core: &Core, has_overflowed: bool) {
        if let Some(flag) = self.on_overflow.filter(|_| has_overflowed) {
            core.raise(flag);
        }
    }

    /// Calls `visit(first element, elements before it, count)` for evenly spaced runs, in any order.
    fn runs(&self, start: usize, count: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
        let Some(&rows) = self.outer.last().filter(|_| count > 0) else {
            return if count > 0 {
                visit(self.pointer(start), 0, count)
            };
        };
        let (Dim { size, stride }, bytes, end) = (self.inner, self.dtype.size(), start + count);
        let band = if stride > rows.stride && count > size { BAND } else { size };
        for column in (0..size).step_by(band) {
            let (mut row, mut rows_left, mut pointer) = (start / size, 0, std::ptr::null_mut());
            while row * size < end {
                // Dividing is slow, so it is only for when an outer axis wraps around.
                if rows_left == 0 {
                    (rows_left, pointer) = (rows.size - row % rows.size, self.pointer(row * size));
                }
                let first = start.max(row * size + column);
                let last = end.min(row * size + size.min(column + band));
                if first < last {
                    let run = pointer.wrapping_add((first - row * size) * stride * bytes);
                    visit(run, first - start, last - first);
                }
                (row, rows_left) = (row + 1, rows_left - 1);
                pointer = pointer.wrapping_add(rows.stride * bytes);
            }
        }
    }

    /// Returns where the values are: in the tensor if they can be used there, else in `spare`.
    pub unsafe fn load(
        &self,
        core: &Core,
        start: usize,
        count: usize,
        spare: *mut f32,
    ) -> *const f32 {
        let is_bad = |values| {
            self.is_input && any_at_least(core.level, values, count, f32::INFINITY.to_bits())
        };
        if let Some(values) = self.direct(start).filter(|&values| !is_bad(values)) {
            return values;
        }
        let Dim { size: width, stride } = self.inner;
        if stride == 1
            && self.scale == 1.0
            && self.dtype == DType::F32
            && count <= self.in_even_runs(start)
            && count.is_multiple_of(width)
        {
            let (first, pitch) =
                (self.pointer(start).cast(), self.outer[self.outer.len() - 1].stride);
            if convert::copy_finite_rows(core.level, first, [width, pitch], spare, count) {
                return spare;
            }
        }
        self.runs(start, count, |run, done, length| {
            convert::widen(core.level, self.dtype, run, self.inner.stride, spare.add(done), length);
        });
        if self.scale != 1.0 {
            convert::scale(core.level, spare, 1.0 / self.scale, spare, count);
        }
        if is_bad(spare) {
            core.raise(Flag::BadInput);
            let values = std::slice::from_raw_parts_mut(spare, count);
            values.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = 0.0);
        }
        spare
    }

    /// `values` may be the tensor's own memory, where a kernel has already put them.
    pub unsafe fn store(&self, core: &Core, start: usize, count: usize, values: *const f32) {
        if self.scale == 1.0 {
            return self.store_scaled(core, start, count, values);
        }
        let mut tile = MaybeUninit::<[f32; TILE]>::uninit();
        let tile = tile.as_mut_ptr().cast();
        for done in (0..count).step_by(TILE) {
            let length = TILE.min(count - done);
            convert::scale(core.level, values.add(done), self.scale, tile, length);
            self.store_scaled(core, start + done, length, tile);
        }
    }

    unsafe fn store_scaled(&self, core: &Core, start: usize, count: usize, values: *const f32) {
        if let Some(flag) = self.on_overflow
            && any_at_least(core.level, values, count, overflow_bits(self.dtype))
        {
            core.raise(flag);
        }
        if self.direct(start) != Some(values.cast_mut()) {
            self.runs(start, count, |run, done, length| {
                convert::narrow(
                    core.level,
                    self.dtype,
                    values.add(done),
                    run,
                    self.inner.stride,
                    length,
                );
            });
        }
    }

    #[inline(always)]
    pub unsafe fn get(&self, core: &Core, index: usize) -> f64 {
        let mut value = convert::read_f64(self.dtype, self.pointer(index));
        if self.scale != 1.0 {
            value = f64::from(value as f32 * (1.0 / self.scale));
        }
        if self.is_input && !value.is_finite() {
            core.raise(Flag::BadInput);
            return 0.0;
        }
        value
    }

    #[inline(always)]
    pub unsafe fn set(&self, core: &Core, index: usize, mut value: f64) {
        if self.scale != 1.0 {
            value = f64::from(value as f32 * self.scale);
        }
        if let Some(flag) = self.on_overflow
            && magnitude(value as f32) >= overflow_bits(self.dtype)
        {
            core.raise(flag);
        }
        convert::write_f64(self.dtype, self.pointer(index), value);
    }

    /// An element of an i32 or i64 tensor.
    #[inline(always)]
    pub unsafe fn index(&self, position: usize) -> i64 {
        let pointer = self.pointer(position);
        if self.dtype == DType::I64 { *pointer.cast() } else { i64::from(*pointer.cast::<i32>()) }
    }

    #[inline(always)]
    pub unsafe fn set_index(&self, position: usize, index: i64) {
        let pointer = self.pointer(position);
        if self.dtype == DType::I64 {
            *pointer.cast() = index
        } else {
            *pointer.cast() = index as i32
        }
    }

    pub unsafe fn get_indices(&self, start: usize, indices: &mut [i64]) {
        let stride = self.inner.stride;
        self.runs(start, indices.len(), |run, done, length| {
            let places = indices[done..][..length].iter_mut().enumerate();
            if self.dtype == DType::I64 {
                places.for_each(|(at, index)| *index = *run.cast::<i64>().add(at * stride));
            } else {
                places
                    .for_each(|(at, index)| *index = (*run.cast::<i32>().add(at * stride)).into());
            }
        });
    }

    pub unsafe fn set_indices(&self, start: usize, indices: &[usize]) {
        let stride = self.inner.stride;
        self.runs(start, indices.len(), |run, done, length| {
            let places = indices[done..][..length].iter().enumerate();
            if self.dtype == DType::I64 {
                places.for_each(|(at, &index)| *run.cast::<i64>().add(at * stride) = index as i64);
            } else {
                places.for_each(|(at, &index)| *run.cast::<i32>().add(at * stride) = index as i32);
            }
        });
    }

    /// Whether these elements are next to each other.
    pub fn is_one_run(&self, start: usize, count: usize) -> bool {
        let (run, stride) = self.run();
        stride == 1 && start % run + count <= run
    }

    /// For u8.
    pub unsafe fn get_bytes(&self, start: usize, bytes: *mut u8, count: usize) {
        self.runs(start, count, |run, done, length| match self.inner.stride {
            1 => run.copy_to_nonoverlapping(bytes.add(done), length),
            stride => (0..length).for_each(|at| *bytes.add(done + at) = *run.add(at * stride)),
        });
    }

    pub unsafe fn set_bytes(&self, start: usize, bytes: &[u8]) {
        self.runs(start, bytes.len(), |run, done, length| match self.inner.stride {
            1 => run.copy_from_nonoverlapping(bytes[done..].as_ptr(), length),
            stride => (0..length).for_each(|at| *run.add(at * stride) = bytes[done + at]),
        });
    }

    /// Like [`Self::get`] for each of `values`.
    pub unsafe fn load_wide(&self, core: &Core, start: usize, values: &mut [f64]) {
        if !self.dtype.is_index() {
            return values
                .iter_mut()
                .zip(start..)
                .for_each(|(value, at)| *value = self.get(core, at));
        }
        let indices: &mut [i64] = bytemuck::cast_slice_mut(values);
        self.get_indices(start, indices);
        indices.iter_mut().for_each(|index| *index = (*index as f64).to_bits() as i64);
    }

    /// Like [`Self::set`] for each of `values`, which are at most a tile.
    pub unsafe fn store_wide(&self, core: &Core, start: usize, values: &[f64]) {
        let (first, places) = (self.pointer(start), values.iter().enumerate());
        match (self.dtype, self.is_contiguous()) {
            (dtype, _) if dtype.is_float() => {
                let mut tile = MaybeUninit::<[f32; TILE]>::uninit();
                let tile = tile.as_mut_ptr().cast::<f32>();
                places.for_each(|(at, &x)| tile.add(at).write(x as f32));
                self.store(core, start, values.len(), tile);
            }
            (DType::I32, true) => {
                places.for_each(|(at, &x)| *first.cast::<i32>().add(at) = x as i32)
            }
            (DType::I64, true) => {
                places.for_each(|(at, &x)| *first.cast::<i64>().add(at) = x as i64)
            }
            _ => places.for_each(|(at, &x)| self.set(core, start + at, x)),
        }
    }

    /// Whether copying from `source` changes no bit and raises no flag.
    pub fn copies_raw_from(&self, source: &Self) -> bool {
        self.dtype == source.dtype
            && self.scale == source.scale
            && !source.is_input
            && self.on_overflow.is_none()
    }

    /// Moves bytes, which keeps i64 values that no float can hold.
    pub unsafe fn copy_raw(&self, source: &Self, start: usize, count: usize) {
        let size = self.dtype.size();
        self.runs(start, count, |to, done, length| {
            source.runs(start + done, length, |from, done, length| {
                let to = to.add(done * self.inner.stride * size);
                if self.inner.stride == 1 && source.inner.stride == 1 {
                    return from.copy_to(to, length * size);
                }
                for index in 0..length {
                    let from = from.add(index * source.inner.stride * size);
                    from.copy_to(to.add(index * self.inner.stride * size), size);
                }
            });
        });
    }
}
