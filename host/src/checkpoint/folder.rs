//! A checkpoint's folder: a file per rank, and an index that says which files count.
//!
//! Each save writes a new generation of files beside the last, and then replaces the index.
//! Ranks need not share a file system, so every rank writes the index and clears up.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::saver::model_digest;
use super::{FORMAT, Held, Run, Saver, Snapshot, file, parse_stamped, refusal};
use crate::{Error, Result, files};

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
        self.index()?.ok_or_else(|| self.no_checkpoint())
    }

    /// The same, or None if this machine has no index, and perhaps no folder.
    pub fn index(&self) -> Result<Option<Generation>> {
        let path = self.0.join(INDEX);
        let index = match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|error| self.unreadable(&error))?,
        };
        parse_stamped(&String::from_utf8_lossy(&index))
            .map_err(|problem| refusal(format!("{} {problem}", path.display())))
    }

    /// The files of a save that are here. `indexed` is the save that the index here names.
    pub fn held(&self, saved: Generation, indexed: Option<Generation>) -> Result<Held> {
        // Files that are there, and can't be listed, must not pass for lost ones.
        if let Err(error) = std::fs::read_dir(self.0)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(self.unreadable(&error));
        }
        let files = self.names().filter_map(|name| generation_and_rank(&name));
        let ranks: BTreeSet<usize> = files
            .filter(|&(generation, rank)| generation == saved.generation && rank < saved.world_size)
            .map(|(_, rank)| rank)
            .collect();
        // One machine's stale folder must not take the job back to an earlier save.
        match indexed.filter(|&own| own != saved && ranks.is_empty()) {
            Some(own) => Err(refusal(format!(
                "the ranks' folders are from different steps or runs: {} holds save number {}, and another rank's holds number {}; remove the one that is out of date",
                self.0.display(),
                own.generation,
                saved.generation
            ))),
            None => Ok(Held { world_size: saved.world_size, ranks }),
        }
    }

    pub fn no_checkpoint(&self) -> Error {
        self.unreadable(&"no such file")
    }

    pub fn no_files(&self) -> Error {
        refusal(format!(
            "{} holds an index, and no rank's file; copy the checkpoint's whole folder",
            self.0.display()
        ))
    }

    fn unreadable(&self, cause: &dyn Display) -> Error {
        refusal(format!(
            "{} holds no checkpoint ({INDEX}: {cause}); give the folder that was saved to",
            self.0.display()
        ))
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
        let Ok(Signed { mut saver }) = serde_json::from_slice(&json) else { return Ok(()) };
        if saver.model != run.saver.model && run.conflict(saver).is_some() {
            saver.model = self.model_digest_of(saver).unwrap_or(saver.model);
        }
        run.conflict(saver).map_or(Ok(()), |other| {
            Err(refusal(format!(
                "{} holds {holding} of {other}, which this save would destroy; give each hook a folder of its own, or delete {name} there if that state is not needed",
                self.0.display()
            )))
        })
    }

    /// Made anew from the saved names, since an earlier release's digest has wrappers' levels in it.
    fn model_digest_of(&self, saver: Saver) -> Option<u64> {
        let saved = self.current().ok()?;
        let header = self.read(saved, *self.held(saved, None).ok()?.ranks.first()?).ok()?.header;
        let shapes = header.parameters.iter().map(|(name, shape)| (&**name, shape.clone()));
        (header.saver.model == saver.model).then(|| model_digest(shapes))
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
    generation_and_rank(name).map(|(generation, _)| generation)
}

fn generation_and_rank(name: &str) -> Option<(u64, usize)> {
    let numbers = name.strip_prefix("gradhook-")?.strip_suffix(".safetensors")?;
    let (generation, rank) = numbers.split_once("-rank-")?;
    generation.parse().ok().zip(rank.parse().ok())
}
