//! New heads: a pooling and a linear layer that replace a model's outputs.

use std::collections::HashSet;
use std::sync::Arc;

use whaam_edit::{Editor, Ending, LastLayer, Tail};
use whaam_ir::{Dim, Port, Program, TensorType, ensure, error};

use crate::model::classes::ULTRALYTICS_NAMES;
use crate::model::earlier_head::HeadPlace;
use crate::model::metadata::Key;
use crate::model::output::USUAL_OUTPUTS;
use crate::{Model, Pool, Result};

/// What exporters call the input that is 0 for padding.
const MASKS: [&str; 2] = ["attention_mask", "input_mask"];

/// What [`Model::with_head`] adds.
#[derive(Clone, Debug)]
#[must_use]
pub struct Head {
    tensor: String,
    class_count: Option<usize>,
    class_names: Option<Vec<String>>,
    /// A head for each token has none.
    pool: Option<Pool>,
    mask: Option<String>,
}

impl Head {
    /// Pools the tensor of this name into the output `embedding`. `"auto"` stands for the input of
    /// the last layer, or else for the first output.
    pub fn new(tensor: impl Into<String>) -> Self {
        Self {
            tensor: tensor.into(),
            class_count: None,
            class_names: None,
            pool: Some(Pool::Mean),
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
        Self { pool: Some(pool), ..self }
    }

    /// Gives each token of a sequence its own classes, and pools nothing.
    #[cfg(feature = "text")]
    pub(crate) fn for_each_token(self) -> Self {
        Self { pool: None, ..self }
    }

    /// The tensor that is 0 for padding, by default the input `attention_mask` or `input_mask`.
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
    features: Features,
    features_type: TensorType,
    channel_axis: usize,
    /// Why the channels are taken to be on that axis.
    axis_reason: String,
    /// The mask to pool over, if the features are a sequence.
    mask: Option<String>,
}

/// The tensor that a head reads.
struct Features {
    name: String,
    /// Why it was chosen, unless the user named it.
    reason: Option<String>,
    /// Whether it holds the old head's probabilities, for want of anything better.
    is_last_resort: bool,
}

impl Backbone {
    /// Imports `model` up to where `head` goes, since files seldom declare inner tensors' shapes.
    pub fn new(model: &Model, head: &Head) -> Result<Self> {
        let mut model = model.clone();
        let features = if head.tensor == "auto" {
            default_features(&mut model)?
        } else {
            Features { name: head.tensor.clone(), reason: None, is_last_resort: false }
        };
        let mut mask = head.mask.clone().or(model.mask_input().map(String::from));

        let mut wanted = vec![features.name.clone()];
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

        for key in [Key::Classes, Key::Labels, Key::Loss, Key::Outputs, Key::Task, Key::Untrained] {
            model.forget(key);
        }
        if model.ultralytics_names().is_some() {
            model.document.set_metadata(ULTRALYTICS_NAMES, None);
        }
        let ChannelAxis { axis: channel_axis, reason: axis_reason } = ChannelAxis::of(&program);
        let inputs = program.feeds;
        Ok(Self { model, inputs, features, features_type, channel_axis, axis_reason, mask })
    }

    /// What the head reads, and why.
    pub fn describe_features(&self) -> String {
        let Self { features, features_type, .. } = self;
        let reason =
            features.reason.as_ref().map(|reason| format!(", {reason}")).unwrap_or_default();
        format!("The head reads '{}', {features_type}{reason}", features.name)
    }

    /// What the head reads, and how it is pooled, with the reasons. `pool` is the user's choice.
    pub fn notes(&self, pool: Option<Pool>) -> Vec<String> {
        let Self { features_type, channel_axis, axis_reason, mask, .. } = self;
        let mut notes = vec![self.describe_features()];
        if features_type.rank() <= 2 {
            if pool.is_some() {
                notes.push(
                    "That is one vector for each example already, so nothing is pooled".into(),
                );
            }
            return notes;
        }

        let how = match pool {
            None => "the mean of all positions (the default of --pool)",
            Some(Pool::First) => "the first position",
            Some(Pool::Last) => "the last position",
            Some(_) => "the mean of all positions",
        };
        let padding = match mask {
            Some(mask) => format!(", without the padding that '{mask}' marks"),
            None if features_type.rank() == 3 => ", with any padding, as there is no mask".into(),
            None => String::new(),
        };
        notes.push(format!("It takes {how}{padding}"));
        notes.push(format!("Its channels are on axis {channel_axis}, since {axis_reason}"));
        notes
    }

    /// What is likely to keep the head from learning well.
    pub fn warning(&self) -> Option<String> {
        let Features { name, is_last_resort, .. } = &self.features;
        is_last_resort.then(|| {
            format!("'{name}' holds probabilities, but no last layer was found before it; name the features with --head TENSOR")
        })
    }

    /// The model with `head` in place of its outputs.
    pub fn with_head(&self, head: &Head) -> Result<Model> {
        if let Some(names) = &head.class_names {
            let distinct: HashSet<_> = names.iter().collect();
            ensure!(distinct.len() == names.len(), Options, "two classes have the same name");
        }
        let place = HeadPlace {
            features: self.features.name.clone(),
            ty: self.features_type.clone(),
            channel_axis: self.channel_axis,
            mask: self.mask.clone(),
        };
        let mut model = self.with_head_at(&place, head)?;
        if let Some(earlier) =
            place.in_first_release(&self.model, &head.tensor, head.mask.as_deref())
        {
            // If it does not fit there, no file was ever stored with it.
            model.with_earlier_head = self.with_head_at(&earlier, head).ok().map(Arc::new);
        }
        Ok(model)
    }

    fn with_head_at(&self, place: &HeadPlace, head: &Head) -> Result<Model> {
        let edit = whaam_edit::Head {
            features: &place.features,
            ty: &place.ty,
            channel_axis: place.channel_axis,
            classes: head.class_count,
            pool: head.pool,
            mask: place.mask.as_deref(),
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

/// The axis of some features that pooling keeps.
struct ChannelAxis {
    axis: usize,
    reason: String,
}

impl ChannelAxis {
    /// For the first output of `program`.
    fn of(program: &Program) -> Self {
        let features = program.entries[0].outputs[0];
        let shape = &program.graph.ty(features).shape;
        let last = shape.len().saturating_sub(1);
        let is_fixed = |axis: usize| shape[axis].size().is_some();
        let on = |axis, reason: &str| Self { axis, reason: reason.into() };
        if shape.len() <= 2 {
            return on(last, "it has no other");
        }

        // A matmul may also mix the positions of a sequence, as in MLP-Mixer, and a softmax weigh them.
        let is_telling =
            |made_by| made_by == "convolution" || (made_by == "matmul" && shape.len() > 3);
        match whaam_edit::channels(&program.graph, features) {
            Some(found)
                if is_fixed(found.axis) && (is_telling(found.made_by) || found.axis == last) =>
            {
                on(found.axis, &format!("a {} puts them there", found.made_by))
            }
            _ if shape.len() == 3 => on(last, "a sequence usually has them last"),
            _ if !is_fixed(1) && is_fixed(last) => on(last, "axis 1 has no fixed length"),
            _ => on(1, "an image usually has them first"),
        }
    }
}

/// The input of the last layer before the main output, or else that output itself. If that input is
/// quantised, `model` gets a node that makes floats of it.
fn default_features(model: &mut Model) -> Result<Features> {
    let output = main_output(model)?;
    if let Some(layer) = LastLayer::of(&model.document, &output)
        && gives_scores(model, &layer)?
    {
        let mut editor = Editor::new(model.document.clone());
        let name = editor.features_of(&layer);
        model.document = editor.document;
        let reason = format!("the input of the {} that gives '{output}'", layer.op_type);
        return Ok(Features { name, reason: Some(reason), is_last_resort: false });
    }
    let Tail { scores, ending, .. } = Tail::read(&model.document, &output);
    Ok(Features {
        name: scores,
        reason: Some("since the model has no classifier to replace".into()),
        is_last_resort: ending != Ending::Logits,
    })
}

/// The output `logits`, or else the first. A first one that holds labels gives way to the scores.
fn main_output(model: &Model) -> Result<String> {
    let outputs = model.outputs();
    let named =
        |names: &[&str]| outputs.iter().find(|output| names.contains(&output.name.as_str()));
    let first = outputs.first().ok_or_else(|| error!(Model, "the model has no output"))?;
    let holds_labels = first.dtype.is_some_and(|dtype| !dtype.is_float());
    let preferred = if holds_labels { named(&USUAL_OUTPUTS) } else { named(&["logits"]) };
    Ok(preferred.unwrap_or(first).name.clone())
}

/// A convolution that gives a single pixel is a linear layer. One that gives more may be a backbone's.
fn gives_scores(model: &Model, layer: &LastLayer) -> Result<bool> {
    let Some(result) = &layer.doubtful_result else { return Ok(true) };
    Ok(model.type_of(result)?.shape.iter().skip(2).all(|&len| len == Dim::ONE))
}

impl Model {
    /// This model with `head` in place of its outputs, in its own opset. All of it still trains.
    pub fn with_head(&self, head: &Head) -> Result<Self> {
        Backbone::new(self, head)?.with_head(head)
    }

    /// The name of the input that is 0 for padding.
    pub(crate) fn mask_input(&self) -> Option<&'static str> {
        MASKS.into_iter().find(|name| self.document.has_input(name))
    }
}
