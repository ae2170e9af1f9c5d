//! Feeds a model from arrays that are named after its inputs, in memory or in an `.npz` archive.

use std::sync::Arc;

use whaam_data::{Array, npz};
use whaam_ir::{ensure, error};

use crate::data::examples::Examples;
use crate::data::labels::LABELS;
use crate::data::source::{ModelInputs, Targets};
use crate::tensor::NamedTensor;
use crate::{Data, Result};

pub(super) enum Arrays<'a> {
    InMemory(&'a [NamedTensor]),
    Archive(Box<npz::Archive>),
}

impl Arrays<'_> {
    fn names(&self) -> Vec<String> {
        match self {
            Self::InMemory(tensors) => tensors.iter().map(|named| named.name.clone()).collect(),
            Self::Archive(archive) => archive.names(),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.names().iter().any(|found| found == name)
    }

    pub fn read(&mut self, name: &str) -> Result<Array> {
        match self {
            Self::Archive(archive) => archive.read(name),
            Self::InMemory(tensors) => match tensors.iter().find(|named| named.name == name) {
                Some(named) => Ok(Arc::new(named.tensor.clone())),
                None => Err(error!(Data, "there is no array '{name}'; found {:?}", self.names())),
            },
        }
    }

    pub fn are_unlabelled_tokens(&self, data: &Data) -> bool {
        data.labels.is_empty() && !self.has(LABELS) && self.has("input_ids")
    }

    pub fn encode(
        mut self,
        data: &Data,
        inputs: &ModelInputs<'_>,
        targets: Targets<'_>,
    ) -> Result<Examples> {
        ensure!(
            data.columns.is_none() && data.labels.len() <= 1,
            Options,
            "only a table has columns to choose"
        );
        ensure!(
            data.tokenizer.is_none() && data.preprocess.is_none() && !data.flip && !data.crop,
            Options,
            "arrays are used as they are, with no tokenizer or preprocessing"
        );

        let mut examples = Examples { holds_users_numbers: true, ..Examples::default() };
        if data.max_length.is_some() {
            examples.warnings.push("arrays are used whole, whatever the largest length".into());
        }
        for port in inputs.fed_by(|name| self.has(name)) {
            examples.add_input(port, self.read(&port.name)?, None)?;
        }

        let Some(label_input) = targets.input() else { return Ok(examples) };
        // A trainer makes a language model's labels from the tokens of each batch.
        let needs_no_labels = matches!(targets, Targets::Tokens { .. })
            && !self.has(label_input)
            && self.are_unlabelled_tokens(data);
        if !needs_no_labels {
            let usual = if self.has(label_input) { label_input } else { LABELS };
            ensure!(
                !data.labels.is_empty() || self.has(usual),
                Data,
                "there is no array '{usual}'; found {:?}. Name the array with the labels with --label",
                self.names()
            );
            examples.labels = Some(self.read(data.labels.first().map_or(usual, String::as_str))?);
        }
        Ok(examples)
    }
}
