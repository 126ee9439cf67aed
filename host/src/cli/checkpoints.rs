//! `--save` and `--resume`. The run's own tensors go into the hook's checkpoint, in one atomic step.

use std::path::{Path, PathBuf};

use super::ranks::Rank;
use crate::checkpoint::{CheckpointHeader, Folder, Tensor};
use crate::inspection::Inspection;
use crate::{DType, Error, Result, Snapshot, text};

const SEED: &str = "seed";

#[derive(Default)]
pub struct Checkpoints {
    pub resumed: Option<Resumed>,
    destination: Option<PathBuf>,
}

/// What rank 0 saved, which says how to launch the ranks that load the rest.
pub struct Resumed {
    folder: PathBuf,
    snapshot: Snapshot,
}

impl Checkpoints {
    /// Fails now, and not after the run, for a folder that can't be written.
    pub fn new(resume: Option<&Path>, save: Option<&Path>) -> Result<Self> {
        let resumed = resume.map(Resumed::open).transpose()?;
        if let Some(folder) = save {
            let probe =
                std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
            probe.map_err(|error| {
                refusal(
                    folder,
                    &format!("can't be saved to: {error}; give a folder that you can write"),
                )
            })?;
        }
        Ok(Self { resumed, destination: save.map(PathBuf::from) })
    }

    /// Loads the hook's state, and overwrites `tensors` with the saved ones of their names.
    pub fn resume(&self, rank: &mut Rank, tensors: &mut [(&str, &mut [f32])]) -> Result<()> {
        let Some(Resumed { folder, snapshot }) = &self.resumed else { return Ok(()) };
        rank.reducer.load(folder)?;
        for (name, values) in tensors {
            let fits = |saved: &&Tensor| saved.dtype == DType::F32 && saved.shape == [values.len()];
            let saved = snapshot.extras.get(*name).filter(fits).ok_or_else(|| {
                refusal(
                    folder,
                    &format!("holds no {name}; resume from what `gradhook run --save` wrote"),
                )
            })?;
            values
                .iter_mut()
                .zip(DType::F32.decode(&saved.bytes))
                .for_each(|(to, from)| *to = from);
        }
        Ok(())
    }

    pub fn save(&self, rank: &mut Rank, seed: u64, tensors: &[(&str, &[f32])]) -> Result<()> {
        let Some(folder) = &self.destination else { return Ok(()) };
        // The folder may hold the last good checkpoint.
        if !tensors.iter().all(|(_, values)| values.iter().all(|value| value.is_finite())) {
            return Err(Error::Hook(
                "training diverged, so nothing was saved; set a lower `lr` under [run]".into(),
            ));
        }
        let named = |&(name, values): &(&str, &[f32])| {
            let bytes = DType::F32.encode(values.iter().copied());
            (name.to_owned(), Tensor { dtype: DType::F32, shape: vec![values.len()], bytes })
        };
        let seed =
            Tensor { dtype: DType::I64, shape: Vec::new(), bytes: seed.to_le_bytes().into() };
        let extras = tensors.iter().map(named).chain([(SEED.into(), seed)]);
        let extras = if rank.number == 0 { extras.collect() } else { Default::default() };
        rank.reducer.save_with(folder, extras)
    }
}

impl Resumed {
    fn open(path: &Path) -> Result<Self> {
        let folder = Folder(path);
        let mut snapshot = folder.read(folder.current()?, 0)?;
        snapshot.tensors.clear();
        Ok(Self { folder: path.into(), snapshot })
    }

    pub fn header(&self) -> &CheckpointHeader {
        &self.snapshot.header
    }

    /// Another seed would hold out images that the saved weights were trained on.
    pub fn seed(&self, asked: Option<u64>) -> Result<Option<u64>> {
        let saved = self.snapshot.extras.get(SEED).and_then(|seed| seed.bytes[..].try_into().ok());
        match (saved.map(u64::from_le_bytes), asked) {
            (Some(saved), Some(asked)) if saved != asked => Err(refusal(
                &self.folder,
                &format!(
                    "was saved with the seed {saved}, not {asked}; leave the seed out to go on with it"
                ),
            )),
            (saved, _) => Ok(saved.or(asked)),
        }
    }

    /// For a run that names no hook, where a swap to the default one would be an accident.
    pub fn expect(&self, hook: &Inspection) -> Result<()> {
        let (saved, default) = (&self.header().hook.name, &hook.description.name);
        if saved == default {
            return Ok(());
        }
        let problem = format!(
            "was saved under the hook {saved}, and the default is {default}; name the hook to go on with"
        );
        Err(refusal(&self.folder, &problem))
    }

    /// What differs from the run that saved.
    pub fn changes(&self, hook: &Inspection, ranks: usize) -> Vec<String> {
        let CheckpointHeader { hook: saved, world_size, .. } = self.header();
        let mut changes = Vec::new();
        if saved.sha256 == hook.sha256 {
            for option in &hook.description.options {
                let now = hook.settings.get(&option.name).or(option.default.as_ref());
                let (was, now) =
                    (saved.options.get(&option.name).cloned(), now.map(ToString::to_string));
                if was != now {
                    let [was, now] = [was, now].map(|value| value.unwrap_or("unset".into()));
                    changes.push(format!("{} = {now} in place of {was}", option.name));
                }
            }
        } else if saved.name == hook.description.name {
            changes.push(format!("another build of the hook {}", saved.name));
        } else {
            changes.push(format!("the hook {} in place of {}", hook.description.name, saved.name));
        }
        if ranks != *world_size {
            changes.push(format!("{} in place of {world_size}", text::count(ranks as u64, "rank")));
        }
        changes.iter().map(|change| text::printable(change)).collect()
    }
}

fn refusal(folder: &Path, problem: &str) -> Error {
    Error::Checkpoint(text::printable(&format!("{} {problem}", folder.display())))
}
