//! Where and how often a run saves its checkpoint, so that it overwrites no other run's.

use std::path::{Path, PathBuf};

use whaam_data::destination::{check_destination, check_room, folder_of};
use whaam_ir::{ensure, error};

use crate::{JobOptions, Result, Trainer};

const FILE_NAME: &str = "checkpoint.safetensors";
/// The most steps between regular checkpoints, unless the user says.
const LONGEST_INTERVAL: usize = 500;

pub(super) struct Checkpoints {
    pub path: PathBuf,
    /// Whether one is saved all along, and not only when the run is stopped.
    are_regular: bool,
    interval: Option<usize>,
    /// Whether the run goes on from the one at `path`.
    pub resumes: bool,
}

impl Checkpoints {
    /// For a run that writes its model to `out`.
    pub fn new(out: &Path, options: &JobOptions) -> Result<Self> {
        let folder = options.checkpoint.clone();
        let path = folder.unwrap_or_else(|| out.with_added_extension("checkpoint")).join(FILE_NAME);
        let are_regular =
            options.checkpoint.is_some() || options.checkpoint_every.is_some() || options.resume;

        if path.exists() && !options.resume {
            let message = format!(
                "'{}' holds an earlier run; add --resume to go on with it, or remove it",
                path.display()
            );
            // Without regular checkpoints, this run will most likely never write there.
            ensure!(!are_regular, Options, "{message}");
            options.listener.warn([message]);
        }
        let resumes = options.resume && path.exists();
        Ok(Self { path, are_regular, interval: options.checkpoint_every, resumes })
    }

    /// The steps between regular checkpoints, if there are any, once it is sure that they can be written.
    pub fn prepare(&self, trainer: &Trainer, steps_per_epoch: usize) -> Result<Option<usize>> {
        if !self.are_regular {
            return Ok(None);
        }
        self.make_folder()?;
        check_destination(&self.path, &[])?;
        // The old file stays until the new one is whole, so there will be two at a time.
        let files_to_add = if self.resumes { 1 } else { 2 };
        check_room(&self.path, files_to_add * trainer.store().checkpoint_size())?;
        Ok(Some(self.interval.unwrap_or(steps_per_epoch.min(LONGEST_INTERVAL))))
    }

    pub fn save(&self, trainer: &Trainer) -> Result<()> {
        self.make_folder()?;
        trainer.save_checkpoint(&self.path)
    }

    fn make_folder(&self) -> Result<()> {
        let folder = folder_of(&self.path);
        std::fs::create_dir_all(folder)
            .map_err(|why| error!(Io, "cannot make the folder '{}': {why}", folder.display()))
    }
}
