//! A checkpoint's folder: a file per rank, and an index that says which files count.
//!
//! Each save writes a new generation of files beside the last, and then replaces the index.
//! Ranks need not share a file system, so every rank writes the index and clears up.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{FORMAT, Snapshot, VERSION, file, parse_stamped, refusal};
use crate::{Result, files};

const INDEX: &str = "gradhook-checkpoint.json";

pub struct Folder<'a>(pub &'a Path);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    pub generation: u64,
    pub world_size: usize,
}

#[derive(Serialize)]
struct Index {
    format: &'static str,
    version: u64,
    #[serde(flatten)]
    current: Generation,
}

impl Folder<'_> {
    /// The last save that finished.
    pub fn current(&self) -> Result<Generation> {
        let path = self.0.join(INDEX);
        let index = std::fs::read(&path).map_err(|error| {
            refusal(format!(
                "{} holds no checkpoint ({INDEX}: {error}); give the folder that was saved to",
                self.0.display()
            ))
        })?;
        parse_stamped(&String::from_utf8_lossy(&index))
            .map_err(|problem| refusal(format!("{} {problem}", path.display())))
    }

    pub fn read(&self, saved: Generation, rank: usize) -> Result<Snapshot> {
        let path = self.file(saved, rank);
        let snapshot = file::read(&path)?;
        let header = &snapshot.header;
        if (header.rank, header.world_size) != (rank, saved.world_size) {
            return Err(refusal(format!(
                "{} was saved by rank {} of {}, not rank {rank} of {}; copy the checkpoint's whole folder",
                path.display(),
                header.rank,
                header.world_size,
                saved.world_size
            )));
        }
        Ok(snapshot)
    }

    /// A number that no file here has yet.
    pub fn next_generation(&self) -> u64 {
        let taken = self.names().filter_map(|name| generation_of(&name));
        taken.max().unwrap_or(0).wrapping_add(1)
    }

    pub fn write(&self, saving: Generation, snapshot: &Snapshot) -> Result<()> {
        self.writing(file::write(snapshot, &self.file(saving, snapshot.header.rank)))
    }

    /// Call this once every rank has written.
    pub fn commit(&self, current: Generation) -> Result<()> {
        let path = self.0.join(INDEX);
        self.writing(files::temporary_beside(&path).and_then(|mut file| {
            serde_json::to_writer_pretty(
                &mut file,
                &Index { format: FORMAT, version: VERSION, current },
            )?;
            writeln!(file)?;
            files::commit(file, &path)
        }))
    }

    /// Removes files of the generations that are no longer needed, and what a kill left behind.
    /// No rank may be writing.
    pub fn clear(&self, is_obsolete: impl Fn(u64) -> bool) {
        for name in self.names() {
            let is_own = |name: &str| name == INDEX || generation_of(name).is_some();
            if files::intended_name(&name).is_some_and(is_own)
                || generation_of(&name).is_some_and(&is_obsolete)
            {
                // Another rank may have been first.
                let _ = std::fs::remove_file(self.0.join(name));
            }
        }
    }

    fn file(&self, Generation { generation, .. }: Generation, rank: usize) -> PathBuf {
        self.0.join(format!("gradhook-{generation}-rank-{rank}.safetensors"))
    }

    fn names(&self) -> impl Iterator<Item = String> {
        let entries = std::fs::read_dir(self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }

    fn writing(&self, outcome: io::Result<()>) -> Result<()> {
        outcome.map_err(|error| {
            refusal(format!(
                "a checkpoint can't be written to {}: {error}; choose a writable folder with enough space",
                self.0.display()
            ))
        })
    }
}

fn generation_of(name: &str) -> Option<u64> {
    let numbers = name.strip_prefix("gradhook-")?.strip_suffix(".safetensors")?;
    let (generation, rank) = numbers.split_once("-rank-")?;
    rank.parse::<usize>().ok().and(generation.parse().ok())
}
