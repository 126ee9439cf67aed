//! Gathers jobs into launches, and lays out the tables that they read.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::Matrices;
use crate::Result;
use crate::backend::cuda::code::{Code, Command, Launch, Reloc, Relocatable};
use crate::backend::cuda::generate::KernelKey;
use crate::backend::cuda::kernel::{Kernel, THREADS};
use crate::backend::cuda::too_large;
use crate::plan::VECTOR_BYTES;

/// A line of the GPU's cache.
const WORKSPACE_ALIGNMENT: usize = 128;
/// Each takes an entry in a table. At 4,096 elements a block, this is 2^38 of them.
const MOST_BLOCKS: usize = 1 << 26;
/// Past this much working memory, later jobs wait for the earlier ones and use theirs again.
/// The conformance suite's tensors are small, and must get there too.
const WORKSPACE_WORTH_REUSING: usize = if cfg!(test) { 4 << 10 } else { 64 << 20 };

/// A job for a generated kernel.
pub struct KernelJob {
    pub key: KernelKey,
    pub words: Vec<Reloc>,
    pub blocks: usize,
}

/// The jobs of one launch.
#[derive(Default)]
struct Batch {
    jobs: Vec<u8>,
    relocs: Vec<usize>,
    blocks: Vec<usize>,
    threads: usize,
}

#[derive(Default)]
pub struct Tables {
    code: Code,
    keys: HashMap<KernelKey, usize, Xxh3DefaultBuilder>,
    workspace_in_use: usize,
    zeros_in_use: usize,
    /// The next job goes in a launch of this level, and the one after it a level later.
    pub level: u32,
    /// Set by a job whose kernel is too large to compile.
    pub has_large_key: bool,
    open: BTreeMap<(u32, Kernel), Batch>,
}

fn append<T: Relocatable>(items: &[T], bytes: &mut Vec<u8>, relocs: &mut Vec<usize>) {
    (0..items.len()).for_each(|index| T::find_relocs(bytes.len() + index * size_of::<T>(), relocs));
    bytes.extend_from_slice(bytemuck::cast_slice(items));
}

fn take(bytes: usize, in_use: &mut usize, most: &mut usize) -> usize {
    let start = *in_use;
    *in_use += bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
    *most = (*most).max(*in_use);
    start
}

impl Tables {
    pub fn put<T: Relocatable>(&mut self, items: &[T]) -> Reloc {
        Reloc::table(self.offset_of(items))
    }

    /// Some of the arguments' numbers.
    pub fn upload(&mut self, positions: Range<usize>) -> Reloc {
        let start = self.offset_of::<u8>(&[]);
        self.code.tables.resize(start + positions.len() * size_of::<f64>(), 0);
        self.code.uploads.push((start, positions));
        Reloc::table(start)
    }

    /// Uninitialised memory, for the jobs up to the next `close`.
    pub fn workspace(&mut self, bytes: usize) -> Reloc {
        Reloc::workspace(take(bytes, &mut self.workspace_in_use, &mut self.code.workspace_bytes))
    }

    /// The same, and cleared.
    pub fn zeros(&mut self, bytes: usize) -> Reloc {
        Reloc::zeros(take(bytes, &mut self.zeros_in_use, &mut self.code.zeros_bytes))
    }

    /// Starts on jobs that depend on none since the last `close`.
    pub fn begin_pass(&mut self) -> Result<()> {
        if self.workspace_in_use + self.zeros_in_use > WORKSPACE_WORTH_REUSING {
            self.close()?;
        }
        (self.level, self.has_large_key) = (0, false);
        Ok(())
    }

    pub fn add(&mut self, kernel: Kernel, job: &impl Relocatable, blocks: usize) {
        self.add_with_threads(kernel, std::slice::from_ref(job), blocks, THREADS);
    }

    /// Whether a job with this key would now join a launch.
    pub fn has_launch(&self, key: &KernelKey) -> bool {
        let kernel = self.keys.get(key).map(|&position| Kernel::Generated(position));
        kernel.is_some_and(|kernel| self.open.contains_key(&(self.level, kernel)))
    }

    pub fn add_generated(&mut self, KernelJob { key, words, blocks }: KernelJob) {
        self.has_large_key |= key.is_too_large();
        let count = self.keys.len();
        let kernel = Kernel::Generated(*self.keys.entry(key).or_insert(count));
        self.add_with_threads(kernel, &words, blocks, THREADS);
    }

    /// A launch has the most threads that any of its jobs asks for.
    pub fn add_with_threads(
        &mut self,
        kernel: Kernel,
        job: &[impl Relocatable],
        blocks: usize,
        threads: usize,
    ) {
        if blocks > 0 {
            let batch = self.open.entry((self.level, kernel)).or_default();
            append(job, &mut batch.jobs, &mut batch.relocs);
            batch.blocks.push(blocks);
            batch.threads = batch.threads.max(threads);
            self.level += 1;
        }
    }

    /// Makes launches of the jobs so far. Later jobs run after all of them.
    pub fn close(&mut self) -> Result<()> {
        let zeros = std::mem::take(&mut self.zeros_in_use);
        self.code.commands.extend((zeros > 0).then_some(Command::Clear(zeros)));
        for ((_, kernel), batch) in std::mem::take(&mut self.open) {
            let (mut firsts, mut total) = (Vec::new(), 0);
            for &blocks in &batch.blocks {
                if blocks > MOST_BLOCKS - total {
                    return Err(too_large());
                }
                firsts.push(total as u32);
                total += blocks;
            }
            let jobs = self.offset_of(&batch.jobs);
            self.code.relocs.extend(batch.relocs.iter().map(|at| jobs + at));
            let (firsts, owners) = (self.offset_of(&firsts), self.code.owners.add(&batch.blocks));
            let (blocks, threads) = (total as u32, batch.threads as u32);
            let launch = Launch { kernel, jobs, firsts, owners, blocks, threads };
            self.code.commands.push(Command::Launch(launch));
        }
        self.workspace_in_use = 0;
        Ok(())
    }

    /// The same, and later jobs also run after these have been orthonormalised.
    pub fn close_and_stop_for(&mut self, matrices: Vec<Matrices>) -> Result<()> {
        self.close()?;
        self.code
            .stops
            .extend((!matrices.is_empty()).then_some((self.code.commands.len(), matrices)));
        Ok(())
    }

    /// Takes the code so far. Later jobs start another segment, with tables of its own.
    pub fn end_segment(&mut self) -> Result<Code> {
        self.close()?;
        Ok(std::mem::take(&mut self.code))
    }

    /// Those of the generated kernels, in order.
    pub fn into_keys(self) -> Vec<KernelKey> {
        let mut keys: Vec<_> = self.keys.into_iter().collect();
        keys.sort_unstable_by_key(|&(_, position)| position);
        keys.into_iter().map(|(key, _)| key).collect()
    }

    fn offset_of<T: Relocatable>(&mut self, items: &[T]) -> usize {
        let start = self.code.tables.len().next_multiple_of(VECTOR_BYTES);
        self.code.tables.resize(start, 0);
        append(items, &mut self.code.tables, &mut self.code.relocs);
        start
    }
}
