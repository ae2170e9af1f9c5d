//! Gives a pretrained model a new output, for a new task.
//!
//! The graph is cut off after a tensor of features, which are pooled into one vector for each
//! example. That vector is the output `embedding`, or goes into a new linear layer that gives `logits`.
//! A model that scores pixels or boxes keeps its graph, and its last convolutions get other channels.
//! A head for each token is such a layer without the pooling.

pub(crate) mod channels;
pub(crate) mod detector;
pub(crate) mod last_layer;
pub(crate) mod layout;
pub(crate) mod nodes;
pub(crate) mod pool;
pub(crate) mod scikit_learn;
pub(crate) mod tail;

use std::collections::HashSet;

use whaam_ir::{Dim, Result, Tensor, TensorType, bail, ensure};
use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Attribute, Document, needed_nodes};

use crate::lora::random_weight;
use crate::{Editor, Pool};

/// The name of a new layer's weight, to which a number is added if the model has one already.
const NEW_WEIGHT: &str = "head.weight";

/// What to put on a tensor of features.
pub struct Head<'a> {
    /// The tensor's name.
    pub features: &'a str,
    /// Its type. The batch comes first, and a sequence or an image has further axes of positions.
    pub ty: &'a TensorType,
    /// The axis of the features of one position.
    pub channel_axis: usize,
    /// The number of outputs of the new layer, if there is one.
    pub classes: Option<usize>,
    /// How the features are pooled. Without that, each token of a sequence gets its own classes.
    pub pool: Option<Pool>,
    /// The tensor of `[batch, sequence]` that is 0 for padding.
    pub mask: Option<&'a str>,
}

impl Head<'_> {
    /// The length of a pooled vector.
    fn width(&self) -> Dim {
        self.ty.shape[self.channel_axis]
    }
}

/// A model with a new head.
pub struct WithHead {
    /// The model, whose one output is `logits` or else `embedding`.
    pub document: Document,
    /// The names of the new layer's initializers.
    pub new_weights: Vec<String>,
}

/// Replaces the outputs of `document` with that of `head`.
pub fn with_head(document: &Document, head: &Head<'_>) -> Result<WithHead> {
    let Head { features, ty, .. } = *head;
    ensure!(ty.dtype.is_float(), Options, "a head needs floats, and '{features}' is {ty}");
    // Before opset 7, ops did not broadcast as NumPy does.
    let broadcasts = document.opset().is_none_or(|opset| opset >= 7);
    ensure!(broadcasts, Unsupported, "a head needs opset 7 or later");

    let mut wanted = vec![features];
    wanted.extend(head.mask);
    let mut editor = Editor::new(cut_off_after(document, &wanted)?);
    let mut pooled = match head.pool {
        Some(pool) => editor.pool(head, pool)?,
        None => {
            ensure!(
                ty.rank() == 3 && head.channel_axis == 2,
                Options,
                "'{features}' is {ty}, and a head for each token needs [batch, sequence, width]"
            );
            features.into()
        }
    };

    // A tensor that is left may have the name of the new output, and must give it up.
    let output = if head.classes.is_some() { "logits" } else { "embedding" };
    ensure!(!document.has_input(output), Options, "the model has an input '{output}'");
    let replacement = editor.unique(output);
    let rename = |name: &mut String| {
        if name == output {
            name.clone_from(&replacement);
        }
    };
    editor.document.graph_mut().rename(rename);
    rename(&mut pooled);

    let mut new_weights = Vec::new();
    let mut width = head.width();
    if let Some(classes) = head.classes {
        let [weight, bias] = editor.store_new_layer(head, classes)?;
        if head.pool.is_some() {
            let layer = NodeProto::new("Gemm", &[&pooled, &weight, &bias], &[output]);
            editor.push(layer.with("transB", Attribute::Int(1)));
        } else {
            // Gemm takes only matrices.
            let transposed = editor.op("Transpose", &[&weight], Vec::new());
            let product = editor.op("MatMul", &[&pooled, &transposed], Vec::new());
            editor.push(NodeProto::new("Add", &[&product, &bias], &[output]));
        }
        new_weights = vec![weight, bias];
        width = classes.into();
    } else {
        editor.push(NodeProto::new("Identity", &[&pooled], &[output]));
    }
    let leading_axes = if head.pool.is_some() { &ty.shape[..1] } else { &ty.shape[..2] };
    editor.output(output, &ty.with_shape([leading_axes, &[width]].concat()));
    Ok(WithHead { document: editor.document, new_weights })
}

/// Whether the output of `document` is one that [`with_head`] made. What other files say of the
/// model's classes is then about the head that it replaced.
pub fn has_new_head(document: &Document) -> bool {
    let is_embedding = |node: &NodeProto| node.result() == "embedding" && node.is("Identity");
    new_head_weights(document).is_some() || last_added_node(document).is_some_and(is_embedding)
}

/// The weight and the bias of the layer that [`with_head`] added to `document`, if it did.
pub fn new_head_weights(document: &Document) -> Option<[&str; 2]> {
    let last = last_added_node(document).filter(|node| node.result() == "logits")?;
    let weights = if last.is("Gemm") {
        [last.operand(1), last.operand(2)]
    } else {
        let product = producer(document, last.operand(0)).filter(|node| node.is("MatMul"))?;
        [producer(document, product.operand(1))?.operand(0), last.operand(1)]
    };
    weights[0].starts_with(NEW_WEIGHT).then_some(weights)
}

/// The node that gives the only output, if it may be a new head's.
fn last_added_node(document: &Document) -> Option<&NodeProto> {
    let [output] = document.graph().output_names()[..] else { return None };
    // Exporters name their nodes. timm's own last layer has a weight of the same name as ours.
    producer(document, output).filter(|node| text(&node.name).is_empty())
}

fn producer<'d>(document: &'d Document, name: &str) -> Option<&'d NodeProto> {
    document.graph().node.iter().find(|node| node.result() == name)
}

impl Editor {
    /// Stores the weight and the bias of a new layer, and returns their names.
    fn store_new_layer(&mut self, head: &Head<'_>, classes: usize) -> Result<[String; 2]> {
        let Head { features, ty, .. } = *head;
        let Some(width) = head.width().size() else {
            bail!(Options, "'{features}' is {ty}, whose width is not fixed");
        };
        ensure!(classes > 0, Options, "a head needs at least one class");

        let weight = if head.pool.is_some() {
            // With a fixed seed, the same model and head always give the same file.
            random_weight(classes, width, &mut fastrand::Rng::with_seed(0))?
        } else {
            // A short run cannot outgrow a random start on rare tags, and so finds fewer names.
            Tensor::zeros(ty.dtype, &[classes, width])?
        };
        let weight = self.store_new(NEW_WEIGHT, weight.view().cast(ty.dtype)?);
        let bias = self.store_new("head.bias", Tensor::zeros(ty.dtype, &[classes])?);
        Ok([weight, bias])
    }
}

/// `document` without its outputs, and without all that `wanted` do not need. The inputs stay, so
/// that callers can feed what they fed before.
fn cut_off_after(document: &Document, wanted: &[&str]) -> Result<Document> {
    let nodes = needed_nodes(&document.graph().node, wanted)?;
    let mut kept: HashSet<&str> = wanted.iter().copied().collect();
    kept.extend(document.input_protos().map(|input| text(&input.name)));
    for node in &nodes {
        kept.extend(node.reads());
        kept.extend(node.output.iter().map(String::as_str));
    }

    let mut initializers = Vec::new();
    let mut weights = Vec::new();
    for (proto, weight) in document.graph().initializer.iter().zip(&document.weights) {
        if kept.contains(text(&proto.name)) {
            initializers.push(proto.clone());
            weights.push(weight.clone());
        }
    }

    let mut result = document.clone();
    result.weights = weights;
    let graph = result.graph_mut();
    graph.node = nodes.into_iter().cloned().collect();
    graph.initializer = initializers;
    graph.output.clear();
    graph.input.retain(|info| kept.contains(text(&info.name)));
    graph.value_info.retain(|info| kept.contains(text(&info.name)));
    Ok(result)
}
