//! New heads.

use whaam_ir::{ensure, error};

use crate::model::metadata::Key;
use crate::{Model, Pool, Result};

/// What [`Model::with_head`] adds.
#[derive(Clone, Debug)]
#[must_use]
pub struct Head {
    tensor: String,
    count: Option<usize>,
    names: Option<Vec<String>>,
    pool: Pool,
    mask: Option<String>,
}

impl Head {
    /// Pools the tensor of this name into the output `embedding`. `"auto"` stands for the input of
    /// the final linear layer, or else for the first output.
    pub fn new(tensor: impl Into<String>) -> Self {
        Self { tensor: tensor.into(), count: None, names: None, pool: Pool::Mean, mask: None }
    }

    /// Adds a linear layer of this width, which gives the output `logits` instead.
    pub fn classes(self, count: usize) -> Self {
        Self { count: Some(count), names: None, ..self }
    }

    /// Like [`classes`](Self::classes), with a name for each.
    pub fn class_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names: Vec<_> = names.into_iter().map(Into::into).collect();
        Self { count: Some(names.len()), names: Some(names), ..self }
    }

    /// How a sequence becomes one vector.
    pub fn pool(self, pool: Pool) -> Self {
        Self { pool, ..self }
    }

    /// The tensor that is 0 for padding, by default the input `attention_mask` if there is one.
    pub fn mask(self, name: impl Into<String>) -> Self {
        Self { mask: Some(name.into()), ..self }
    }
}

impl Model {
    /// This model with `head` in place of its outputs, in its own opset. All of it still trains.
    pub fn with_head(&self, head: &Head) -> Result<Self> {
        let outputs = self.output_names();
        let first = outputs.iter().find(|name| *name == "logits").or(outputs.first());
        let features = match head.tensor.as_str() {
            "auto" => {
                let first = first.ok_or_else(|| error!(Model, "the model has no output"))?;
                whaam_edit::features_of(&self.document, first).unwrap_or_else(|| first.clone())
            }
            name => name.into(),
        };
        let mut inputs = self.inputs().into_iter().map(|input| input.name);
        let mask = head.mask.clone().or_else(|| inputs.find(|name| name == "attention_mask"));
        let program =
            self.import(&Vec::from_iter([features.clone()].into_iter().chain(mask.clone())))?;
        let types: Vec<_> =
            program.entries[0].outputs.iter().map(|&value| program.graph.ty(value)).collect();
        let mask = mask.as_deref().filter(|_| types[0].rank() == 3);
        ensure!(
            mask.is_none() || types[1].rank() == 2,
            Options,
            "expected a mask of [batch, sequence], found {}",
            types[1]
        );
        let is_distinct = |names: &Vec<String>| {
            names.iter().collect::<std::collections::HashSet<_>>().len() == names.len()
        };
        ensure!(head.names.iter().all(is_distinct), Options, "two classes have the same name");

        let (features, ty) = (features.as_str(), types[0]);
        let (document, weights) = whaam_edit::with_head(
            &self.document,
            &whaam_edit::Head { features, ty, classes: head.count, pool: head.pool, mask },
        )?;
        let table = whaam_edit::find_parameters(&document);
        let mut model = self.derived(document, table);
        [Key::Classes, Key::Labels, Key::Loss, Key::Untrained]
            .into_iter()
            .for_each(|key| model.forget(key));
        head.names.iter().for_each(|names| model.record(Key::Classes, names));
        if !weights.is_empty() {
            model.record(Key::Untrained, &weights);
        }
        Ok(model)
    }
}
