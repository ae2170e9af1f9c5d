//! What a model's metadata says of how it was trained, so that it can be fed in the same way.
//!
//! Exports and checkpoints store these entries, so their names and contents must stay readable.

use serde::Serialize;
use serde::de::DeserializeOwned;
use whaam_ir::error;

use crate::{Model, Result};

/// An entry of the metadata. Each holds JSON.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Key {
    /// The names of the classes, in the order of the output.
    Classes,
    /// The columns that feed the model.
    Columns,
    /// The columns that hold the labels.
    Labels,
    /// The columns of prompts and pairs of answers, if the last training was on preferences.
    Pairs,
    /// The columns of texts and scores that embeddings were trained on.
    ComparedColumns,
    /// The columns of words and of their tags.
    TaggedColumns,
    /// How a text's embedding is made from an output.
    Pooling,
    /// The tokenizer with its settings.
    Tokenizer,
    /// How images become numbers.
    Preprocess,
    /// Which values in masks stand for which classes.
    Masks,
    /// The layout and the scale of the pictures that the model gives.
    OutputPictures,
    /// How clips become numbers.
    Audio,
    /// The characters of a CTC model, and how many frames it makes of a clip.
    Alphabet,
    /// How a generated text starts and ends.
    Generation,
    /// The loss that `train` used, and the tensor that it was applied to.
    Loss,
    /// The labels, the classes and the loss of each output, if several were trained.
    Outputs,
    /// The name of the task that `train` taught it.
    Task,
    /// The weights of a new head, until they have been trained.
    Untrained,
}

impl Key {
    /// The entries that training writes.
    pub const WRITTEN_BY_TRAINING: &[Self] = &[
        Self::Classes,
        Self::Columns,
        Self::Labels,
        Self::Pairs,
        Self::ComparedColumns,
        Self::TaggedColumns,
        Self::Pooling,
        Self::Tokenizer,
        Self::Preprocess,
        Self::Masks,
        Self::OutputPictures,
        Self::Audio,
        Self::Alphabet,
        Self::Generation,
        Self::Loss,
        Self::Outputs,
        Self::Task,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Classes => "whaam.classes",
            Self::Columns => "whaam.columns",
            Self::Labels => "whaam.labels",
            Self::Pairs => "whaam.pairs",
            Self::ComparedColumns => "whaam.compared_columns",
            Self::TaggedColumns => "whaam.tagged_columns",
            Self::Pooling => "whaam.pooling",
            Self::Tokenizer => "whaam.tokenizer",
            Self::Preprocess => "whaam.preprocess",
            Self::Masks => "whaam.masks",
            Self::OutputPictures => "whaam.output_pictures",
            Self::Audio => "whaam.audio",
            Self::Alphabet => "whaam.alphabet",
            Self::Generation => "whaam.generation",
            Self::Loss => "whaam.loss",
            Self::Outputs => "whaam.outputs",
            Self::Task => "whaam.task",
            Self::Untrained => "whaam.untrained",
        }
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("these types have only string keys")
}

impl Model {
    pub(crate) fn has_recorded(&self, key: Key) -> bool {
        self.document.metadata(key.name()).is_some()
    }

    pub(crate) fn recorded<T: DeserializeOwned>(&self, key: Key) -> Result<Option<T>> {
        let name = key.name();
        let Some(text) = self.document.metadata(name) else { return Ok(None) };
        serde_json::from_str(text)
            .map(Some)
            .map_err(|why| error!(Model, "the model's metadata '{name}' is malformed: {why}"))
    }

    pub(crate) fn record(&mut self, key: Key, value: &impl Serialize) {
        self.document.set_metadata(key.name(), Some(to_json(value)));
    }

    pub(crate) fn forget(&mut self, key: Key) {
        self.document.set_metadata(key.name(), None);
    }
}
