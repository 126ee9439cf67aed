//! A checkpoint's folder: a file per rank, and an index that says which files count.
//!
//! Each save writes a new generation of files beside the last, and then replaces the index.
//! Ranks need not share a file system, so every rank writes the index and clears up.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{FORMAT, Run, Saver, Snapshot, file, parse_stamped, refusal};
use crate::{Result, files};

const INDEX: &str = "gradhook-checkpoint.json";
/// It is there during a save, and says whose that is.
const CLAIM: &str = "gradhook-saving.json";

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
    saver: Saver,
}

/// What the index and a claim both have.
#[derive(Serialize, Deserialize)]
struct Signed {
    saver: Saver,
}

/// Keeps other savers out of a folder until it is dropped.
pub struct Claim(PathBuf);

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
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

    /// Fails if another saver is writing here. One rank calls it, before [`Self::check_saver`].
    pub fn claim(&self, run: &Run) -> Result<Claim> {
        let path = self.0.join(CLAIM);
        let made = files::temporary_beside(&path).and_then(|mut file| {
            serde_json::to_writer(&mut file, &Signed { saver: run.saver })?;
            Ok(file.persist_noclobber(&path)?)
        });
        // A kill may have left the claim. A folder that can't be written fails the save later.
        if made.is_err() {
            self.check_signature(CLAIM, run, "an unfinished save")?;
        }
        Ok(Claim(path))
    }

    /// Fails if the checkpoint here is one that `run` may not replace.
    pub fn check_saver(&self, run: &Run) -> Result<()> {
        self.check_signature(INDEX, run, "the checkpoint")
    }

    fn check_signature(&self, name: &str, run: &Run, holding: &str) -> Result<()> {
        let json = std::fs::read(self.0.join(name)).unwrap_or_default();
        let signed = serde_json::from_slice::<Signed>(&json).ok();
        signed.and_then(|signed| run.conflict(signed.saver)).map_or(Ok(()), |other| {
            Err(refusal(format!(
                "{} holds {holding} of {other}, which this save would destroy; give each hook a folder of its own, or delete {name} there if that state is not needed",
                self.0.display()
            )))
        })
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
    pub fn commit(&self, version: u64, current: Generation, saver: Saver) -> Result<()> {
        let path = self.0.join(INDEX);
        self.writing(files::temporary_beside(&path).and_then(|mut file| {
            serde_json::to_writer_pretty(
                &mut file,
                &Index { format: FORMAT, version, current, saver },
            )?;
            writeln!(file)?;
            files::commit(file, &path)
        }))
    }

    /// Removes files of the generations that are no longer needed, and what a kill left behind.
    /// No rank may be writing.
    pub fn clear(&self, is_obsolete: impl Fn(u64) -> bool) {
        for name in self.names() {
            let is_own =
                |name: &str| [INDEX, CLAIM].contains(&name) || generation_of(name).is_some();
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
