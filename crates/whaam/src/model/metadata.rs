//! What a model's metadata says of how it was trained, so that it can be fed in the same way.

use serde::Serialize;
use serde::de::DeserializeOwned;
use whaam_ir::error;

use crate::{Model, Result};

/// An entry of the metadata. Each holds JSON.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    /// The names of the classes, in the order of the output.
    Classes,
    /// The columns that feed the model.
    Columns,
    /// The columns that hold the labels.
    Labels,
    /// The tokenizer with its settings.
    Tokenizer,
    /// How images become numbers.
    Preprocess,
    /// The loss that the command trained with, and the tensor that it judged.
    Loss,
    /// The weights of a new head, until they have been trained.
    Untrained,
}

impl Key {
    /// Those that training writes.
    pub(crate) const TRAINED: [Self; 6] =
        [Self::Classes, Self::Columns, Self::Labels, Self::Tokenizer, Self::Preprocess, Self::Loss];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Classes => "whaam.classes",
            Self::Columns => "whaam.columns",
            Self::Labels => "whaam.labels",
            Self::Tokenizer => "whaam.tokenizer",
            Self::Preprocess => "whaam.preprocess",
            Self::Loss => "whaam.loss",
            Self::Untrained => "whaam.untrained",
        }
    }
}

pub(crate) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("these types have only string keys")
}

#[doc(hidden)]
impl Model {
    pub fn recorded<T: DeserializeOwned>(&self, key: Key) -> Result<Option<T>> {
        let parsed = self.document.metadata(key.name()).map(serde_json::from_str).transpose();
        parsed.map_err(|why| {
            error!(Model, "the model's metadata '{}' is malformed: {why}", key.name())
        })
    }

    pub fn record(&mut self, key: Key, value: &impl Serialize) {
        self.document.set_metadata(key.name(), Some(json(value)));
    }

    pub(crate) fn forget(&mut self, key: Key) {
        self.document.set_metadata(key.name(), None);
    }
}
