//! Where and how often a run saves its checkpoint, so that it overwrites and resumes no other run's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use whaam_data::destination::{check_destination, check_room, folder_of, is_same_destination};
use whaam_ir::{ensure, error};

use crate::model::metadata::Key;
use crate::trainer::checkpoint::{StoredRun, digest_of, hash_of_stored};
use crate::trainer::fit::fit_loop::{EPOCHS_SETTING, FIRST_WEIGHTS_SETTING, Resumption};
use crate::{Data, JobOptions, Model, Result, Trainer};

const FILE_NAME: &str = "checkpoint.safetensors";
/// The most steps between regular checkpoints, unless the user says.
const LONGEST_INTERVAL: usize = 500;

/// The first release did not record this setting. Checkpoints store its name.
const PREPROCESSING_SETTING: &str = "preprocessing";

pub(super) struct Checkpoints {
    pub path: PathBuf,
    /// Whether one is saved all along, and not only when the run is stopped.
    are_regular: bool,
    interval: Option<usize>,
    /// Whether the run goes on from the one at `path`.
    pub resumes: bool,
    /// A hash of the model's weights. A checkpoint replaces those that train, and so would fit any model
    /// of the same architecture.
    first_weights: String,
    /// Whether the run writes its result over the model, which then has other weights than at first.
    overwrites_model: bool,
}

/// What a stored run began with, which later defaults must not change.
#[derive(Default)]
pub(super) struct EarlierStart {
    pub epochs: Option<usize>,
    pub is_first_release: bool,
}

impl Checkpoints {
    /// For a run that trains `model`, and writes the result to `out`.
    pub fn new(model: &Model, out: &Path, options: &JobOptions) -> Result<Self> {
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
        if options.resume && !resumes {
            options
                .listener
                .note(format_args!("There is no '{}', so starting afresh", path.display()));
        }
        let written_file = match model.folder_to_write(out) {
            Some(folder) => out.join(&folder.model_file),
            None => out.into(),
        };
        Ok(Self {
            path,
            are_regular,
            interval: options.checkpoint_every,
            resumes,
            first_weights: hash_of_stored(&model.document, 0),
            overwrites_model: model
                .path
                .as_ref()
                .is_some_and(|path| is_same_destination(path, &written_file)),
        })
    }

    /// Makes `model` read `data` as an export of the first release would, if that began the run
    /// which goes on. The same files and options may now give other pixels, tokens or losses.
    pub fn keep_first_reading(&self, model: &mut Model, data: &mut Data, options: &JobOptions) {
        if !self.resumes {
            return;
        }
        let Some(StoredRun { metadata, settings }) = StoredRun::read(&self.path) else { return };
        // A run keeps the settings that it began with, and only a job's have the loss.
        if settings.contains_key(FIRST_WEIGHTS_SETTING) || !settings.contains_key("loss") {
            return;
        }
        for key in [Key::Classes, Key::Columns, Key::Tokenizer, Key::Preprocess, Key::Loss] {
            if let Some(value) = metadata.get(key.name()) {
                model.document.set_metadata(key.name(), Some(value.clone()));
            }
        }
        data.defer_to_checkpoint(model);
        options.listener.note(
            "Release 0.1 began this run, so it keeps the loss, columns, tokenizer and \
             preprocessing that its checkpoint records",
        );
    }

    /// What the run that goes on began with, if there is one.
    pub fn earlier_start(&self) -> EarlierStart {
        let stored = if self.resumes { StoredRun::read(&self.path) } else { None };
        let Some(StoredRun { settings, .. }) = stored else { return EarlierStart::default() };
        EarlierStart {
            epochs: settings.get(EPOCHS_SETTING).and_then(|epochs| epochs.parse().ok()),
            is_first_release: !settings.contains_key(FIRST_WEIGHTS_SETTING),
        }
    }

    /// What the run records in its checkpoints, and demands of one that `trainer` has loaded.
    pub fn resumption(
        &self,
        trainer: &Trainer,
        mut settings: BTreeMap<String, String>,
    ) -> Resumption {
        let is_known = |name| !self.resumes || trainer.resumes_with_setting(name);
        if is_known(FIRST_WEIGHTS_SETTING) && !(self.resumes && self.overwrites_model) {
            settings.insert(FIRST_WEIGHTS_SETTING.into(), self.first_weights.clone());
        }
        // The hash of the data is that of the pictures' files, and not of their pixels.
        if is_known(PREPROCESSING_SETTING)
            && let Some(steps) = trainer.model().document.metadata(Key::Preprocess.name())
        {
            settings.insert(PREPROCESSING_SETTING.into(), digest_of(steps.as_bytes()));
        }
        Resumption::Required(settings)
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
