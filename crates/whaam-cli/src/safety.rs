//! Keeps a run from being lost: to Ctrl-C, to a full disk, or to another run's checkpoint.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use indicatif::HumanBytes;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use whaam::internal::ir::{ensure, error};
use whaam::{Result, Trainer};

use crate::arguments::Train;
use crate::output::{self, folder_of};

const LONGEST_INTERVAL: usize = 500;

/// A flag that Ctrl-C sets, and a scheduler's SIGTERM too. A second one ends the process at once.
pub(crate) fn interrupt_flag() -> Result<Arc<AtomicBool>> {
    let is_set = Arc::default();
    for signal in [SIGINT, SIGTERM] {
        let handler = flag::register_conditional_default(signal, Arc::clone(&is_set))
            .and_then(|_| flag::register(signal, Arc::clone(&is_set)));
        handler.map_err(|why| error!(Io, "cannot handle Ctrl-C: {why}"))?;
    }
    Ok(is_set)
}

/// Fails if the disk that `path` is on has fewer than `bytes` free.
pub(crate) fn check_room(path: &Path, bytes: u64) -> Result<()> {
    let free = fs4::available_space(folder_of(path)).unwrap_or(u64::MAX);
    ensure!(
        free >= bytes,
        Io,
        "cannot write '{}': the disk has {} free, and the run needs about {}",
        path.display(),
        HumanBytes(free),
        HumanBytes(bytes)
    );
    Ok(())
}

pub(crate) struct Checkpoints {
    pub path: PathBuf,
    /// Whether they are saved all along, and not just on Ctrl-C.
    is_regular: bool,
    every: Option<usize>,
    pub resumes: bool,
}

impl Checkpoints {
    pub fn new(arguments: &Train) -> Result<Self> {
        let (saving, default) =
            (&arguments.saving, arguments.out.with_added_extension("checkpoint"));
        let path = saving.checkpoint.as_ref().unwrap_or(&default).join("checkpoint.safetensors");
        let is_regular =
            saving.checkpoint.is_some() || saving.checkpoint_every.is_some() || saving.resume;
        if path.exists() && !saving.resume {
            let message = format!(
                "'{}' holds an earlier run; add --resume to go on with it, or remove it",
                path.display()
            );
            ensure!(!is_regular, Options, "{message}");
            output::warn([message]);
        }
        let resumes = saving.resume && path.exists();
        Ok(Self { path, is_regular, every: saving.checkpoint_every.map(usize::from), resumes })
    }

    fn make_folder(&self) -> Result<()> {
        let folder = folder_of(&self.path);
        std::fs::create_dir_all(folder)
            .map_err(|why| error!(Io, "cannot make the folder '{}': {why}", folder.display()))
    }

    /// The steps between regular ones, once it is sure that they can be written.
    pub fn prepare(&self, trainer: &Trainer, steps_in_epoch: usize) -> Result<Option<usize>> {
        if self.is_regular {
            self.make_folder().and_then(|()| output::check_destination(&self.path, &[]))?;
            // The old one stays until the new one is whole.
            check_room(&self.path, trainer.checkpoint_size() * if self.resumes { 1 } else { 2 })?;
        }
        Ok(self.is_regular.then(|| self.every.unwrap_or(steps_in_epoch.min(LONGEST_INTERVAL))))
    }

    pub fn save(&self, trainer: &Trainer) -> Result<()> {
        self.make_folder().and_then(|()| trainer.save_checkpoint(&self.path))
    }
}
