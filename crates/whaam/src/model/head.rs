//! New heads: a pooling and a linear layer that replace a model's outputs.

use std::collections::HashSet;

use whaam_ir::{Port, TensorType, ensure, error};

use crate::model::metadata::Key;
use crate::{Model, Pool, Result};

/// What [`Model::with_head`] adds.
#[derive(Clone, Debug)]
#[must_use]
pub struct Head {
    tensor: String,
    class_count: Option<usize>,
    class_names: Option<Vec<String>>,
    pool: Pool,
    mask: Option<String>,
}

impl Head {
    /// Pools the tensor of this name into the output `embedding`. `"auto"` stands for the input of
    /// the final linear layer, or else for the first output.
    pub fn new(tensor: impl Into<String>) -> Self {
        Self {
            tensor: tensor.into(),
            class_count: None,
            class_names: None,
            pool: Pool::Mean,
            mask: None,
        }
    }

    /// Adds a linear layer of this width, which gives the output `logits` instead.
    pub fn classes(self, count: usize) -> Self {
        Self { class_count: Some(count), class_names: None, ..self }
    }

    /// Like [`classes`](Self::classes), with a name for each.
    pub fn class_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names: Vec<String> = names.into_iter().map(Into::into).collect();
        Self { class_count: Some(names.len()), class_names: Some(names), ..self }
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

/// The part of a model that a new head sits on.
///
/// It does not depend on the head's classes, so the data can be read before those are known.
pub(crate) struct Backbone {
    /// The model, without its records of what the old head predicted.
    model: Model,
    pub inputs: Vec<Port>,
    /// The tensor that the head reads.
    features: String,
    features_type: TensorType,
    /// The mask to pool over, if the features are a sequence.
    mask: Option<String>,
}

impl Backbone {
    /// Imports `model` up to where `head` goes, since files seldom declare inner tensors' shapes.
    pub fn new(model: &Model, head: &Head) -> Result<Self> {
        let features =
            if head.tensor == "auto" { default_features(model)? } else { head.tensor.clone() };
        let mut mask = head.mask.clone().or_else(|| {
            model.inputs().into_iter().map(|input| input.name).find(|name| name == "attention_mask")
        });

        let mut wanted = vec![features.clone()];
        wanted.extend(mask.clone());
        let program = model.import(&wanted)?;
        let type_of = |position: usize| program.graph.ty(program.entries[0].outputs[position]);
        let features_type = type_of(0).clone();

        let is_sequence = features_type.rank() == 3;
        if !is_sequence {
            mask = None;
        }
        if mask.is_some() {
            let found = type_of(1);
            ensure!(
                found.rank() == 2,
                Options,
                "expected a mask of [batch, sequence], found {found}"
            );
        }

        let mut model = model.clone();
        for key in [Key::Classes, Key::Labels, Key::Loss, Key::Untrained] {
            model.forget(key);
        }
        Ok(Self { model, inputs: program.feeds, features, features_type, mask })
    }

    /// The model with `head` in place of its outputs.
    pub fn with_head(&self, head: &Head) -> Result<Model> {
        if let Some(names) = &head.class_names {
            let distinct: HashSet<_> = names.iter().collect();
            ensure!(distinct.len() == names.len(), Options, "two classes have the same name");
        }
        let edit = whaam_edit::Head {
            features: &self.features,
            ty: &self.features_type,
            classes: head.class_count,
            pool: head.pool,
            mask: self.mask.as_deref(),
        };
        let whaam_edit::WithHead { document, new_weights } =
            whaam_edit::with_head(&self.model.document, &edit)?;
        let table = whaam_edit::find_parameters(&document);

        let mut model = self.model.derived(document, table);
        if let Some(names) = &head.class_names {
            model.record(Key::Classes, names);
        }
        if !new_weights.is_empty() {
            model.record(Key::Untrained, &new_weights);
        }
        Ok(model)
    }
}

/// The input of the linear layer that gives the main output, or else that output itself.
fn default_features(model: &Model) -> Result<String> {
    let outputs = model.output_names();
    let main_output = outputs.iter().find(|name| *name == "logits").or(outputs.first());
    let main_output = main_output.ok_or_else(|| error!(Model, "the model has no output"))?;
    Ok(whaam_edit::features_of(&model.document, main_output).unwrap_or_else(|| main_output.clone()))
}

impl Model {
    /// This model with `head` in place of its outputs, in its own opset. All of it still trains.
    pub fn with_head(&self, head: &Head) -> Result<Self> {
        Backbone::new(self, head)?.with_head(head)
    }
}
