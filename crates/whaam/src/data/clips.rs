//! Feeds a model from a column of sound clips or of their paths.

use std::path::Path;
use std::sync::Arc;

use whaam_data::audio::{AUDIO_COLUMN, Clips, Features, SampleMask, is_named_like_a_clip};
use whaam_data::{Array, Table};
use whaam_ir::{Port, bail, error};

use crate::data::examples::Examples;
use crate::model::metadata::{Key, to_json};
use crate::{Data, Model, Result, TensorInfo};

pub(crate) const SAMPLE_MASK: &str = "attention_mask";

/// A column of clips.
pub(crate) struct ClipColumn<'a> {
    pub table: &'a Arc<Table>,
    pub column: usize,
    /// Where the paths start from.
    pub folder: &'a Path,
    pub features: Features,
}

/// The column of `table` that holds or names clips for `model`, if there is one.
pub(crate) fn find_clips(table: &Table, data: &Data, model: &Model) -> Result<Option<usize>> {
    let takes_sound = |input: &TensorInfo| {
        let rank = input.shape.as_ref().map(Vec::len);
        input.dtype.is_some_and(crate::DType::is_float) && matches!(rank, Some(2 | 3))
    };
    let inputs = model.inputs();
    let Some(input) = inputs.iter().find(|input| takes_sound(input)) else { return Ok(None) };
    if table.count() == 0 || input.name.starts_with("past") {
        return Ok(None);
    }

    let mut recorded: Option<Vec<String>> = model.recorded(Key::Columns)?;
    recorded.take_if(|names| !table.has_all(names));
    let columns = match data.columns.as_ref().or(recorded.as_ref()) {
        Some(names) => Vec::from_iter(names.first().and_then(|name| table.column(name).ok())),
        None => match table.first_of([input.name.as_str(), AUDIO_COLUMN])? {
            Some(column) => vec![column],
            None => table.named_columns(),
        },
    };
    for column in columns {
        let names_clips = table
            .with_row(0, |_, cells| Ok(is_named_like_a_clip(Path::new(cells[column].trim()))))?;
        let is_usual = table.name(column).eq_ignore_ascii_case(AUDIO_COLUMN);
        let is_recorded = recorded.is_some() && model.has_recorded(Key::Audio);
        if names_clips
            || table.holds_files(column)
            || ((is_usual || is_recorded) && !table.is_numeric(column)?)
        {
            return Ok(Some(column));
        }
    }
    Ok(None)
}

/// The features that the user names, or those that `model` was trained with, or its folder's.
pub(crate) fn features_for(data: &Data, model: &Model) -> Result<Features> {
    if let Some(path) = &data.preprocess {
        let not_for_sound =
            || error!(Data, "{}: it has no feature extractor for audio", path.display());
        return Features::open(path)?.ok_or_else(not_for_sound);
    }
    if let Some(recorded) = model.recorded(Key::Audio)? {
        return Ok(recorded);
    }
    let root = model.folder.as_ref().map(|folder| &folder.root);
    for folder in root.into_iter().chain(&data.tokenizer).filter(|path| path.is_dir()) {
        if let Some(features) = Features::open(folder)? {
            return Ok(features);
        }
    }
    bail!(
        Options,
        "audio needs the model's preprocessor_config.json; give the model as its folder, or name that file with --preprocess"
    )
}

impl ClipColumn<'_> {
    /// Makes the clips feed all `ports`.
    pub fn feed(&self, ports: &[&Port], examples: &mut Examples) -> Result<Arc<Clips>> {
        let clips =
            Arc::new(Clips::new(self.table.clone(), self.column, self.folder, &self.features)?);
        let is_waveform = self.features.most_samples().is_none();
        for port in ports {
            let array: Array = if port.name == SAMPLE_MASK && is_waveform {
                Arc::new(SampleMask(clips.clone()))
            } else if port.ty.dtype.is_float() {
                clips.clone()
            } else {
                bail!(Data, "a clip cannot feed the input '{}' of {}", port.name, port.ty);
            };
            examples.add_input(port, array, None)?;
        }
        examples.add_metadata(Key::Audio, to_json(&self.features));
        Ok(clips)
    }

    /// The rows whose clips are longer than the features cover.
    pub fn overlong_rows(&self, clips: &Clips) -> impl Iterator<Item = usize> {
        let most = self.features.most_samples().unwrap_or(usize::MAX);
        (0..self.table.count()).filter(move |&row| clips.sample_count(row) > most)
    }

    /// How long the features are at most, if they have a limit.
    pub fn most_seconds(&self) -> f64 {
        self.features.most_samples().map_or(f64::INFINITY, |count| self.seconds(count))
    }

    pub fn seconds(&self, sample_count: usize) -> f64 {
        sample_count as f64 / self.features.sampling_rate as f64
    }
}
